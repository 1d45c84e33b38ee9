"""DTensor parameters: their local stand-ins, their state in checkpoints, and failing together."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepforge.engine.batch import Member, State
from stepforge.engine.shards import HOST, Collectives, Shard, carrier
from stepforge.engine.state_keys import compact_keys, own_keys, sampled_keys
from stepforge.errors import ConfigError, NonFiniteGradientError, StateError, StepError

_FAILED, _BAD_GRADIENT = 1, 2


def is_dtensor(value: Any) -> bool:
    return hasattr(value, "device_mesh") and hasattr(value, "to_local")  # importing the class takes a second


def _shard_of(param: Any, label: str) -> Shard | None:
    split = [dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()]
    if not split:
        return None
    placement = param.placements[split[0]]
    if len(split) > 1 or type(placement).__name__ != "Shard" or placement.dim != 0:
        raise ConfigError(
            f"{label} is placed as {param.placements}. Only one Shard(0), with Replicate, can be trained."
        )
    mesh, dim = param.device_mesh, split[0]
    return Shard(tuple(param.shape), mesh.get_group(dim), mesh.get_local_rank(dim), mesh.size(dim))


class Sharding:
    """The engine steps plain tensors. For a DTensor it gets a stand-in, which points at the local rows."""

    def __init__(self) -> None:
        self.collectives = Collectives()
        self.mesh: Any = None
        self.group: Any = None  # the ranks that hold different rows
        self.owners: dict[int, Tensor] = {}  # by a stand-in's id
        self._members: dict[int, Member] = {}
        self._lent: list[Tensor] = []

    def member(self, param: Any, index: int, label: str) -> Member:
        if not is_dtensor(param):
            if param.requires_grad and type(param.data) is not Tensor:  # a quantised model's frozen weights may be
                raise ConfigError(f"{label} is a {type(param.data).__name__}, which is not supported.")
            return Member(param, param, None, index, label)
        if id(param) not in self._members:
            shard = _shard_of(param, label)
            if (
                shard is not None
                and self.group is not None
                and (shard.group, param.device_mesh) != (self.group, self.mesh)
            ):
                raise ConfigError(
                    f"{label} is sharded over other ranks than the rest. Give it an optimizer of its own."
                )
            if shard is not None or self.mesh is None:
                self.mesh, self.group = param.device_mesh, shard.group if shard else None
            stand_in = param.detach().to_local().detach()
            self.owners[id(stand_in)] = param
            self._members[id(param)] = Member(stand_in, param, shard, index, label)
        return replace(self._members[id(param)], index=index, label=label)

    def local(self, param: Any, *, with_grad: bool = True) -> Tensor:
        """The tensor to step. A stand-in holds the gradient until `release`."""
        member = self._members.get(id(param))
        if member is None:
            return param  # type: ignore[no-any-return]
        stand_in, grad = member.param, param.grad
        stand_in.grad = None
        stand_in.data = param._local_tensor.detach()
        if with_grad and grad is not None:
            if not is_dtensor(grad) or grad.placements != param.placements:
                raise StepError(f"The gradient of {member.label} is not placed as the parameter is.")
            stand_in.grad_dtype = None
            stand_in.grad = grad._local_tensor.detach()
            self._lent.append(stand_in)
        return stand_in

    def release(self) -> None:
        while self._lent:
            self._lent.pop().grad = None

    def states(self, state: Mapping[Tensor, State]) -> Mapping[Tensor, State]:
        """`optimizer.state`, for looking up by the tensors that are stepped."""
        return _ByStandIn(state, self.owners) if self.owners else state

    @contextmanager
    def together(self, device: torch.device, work: str = "") -> Iterator[None]:
        """If the block raises on one rank, it raises on all. Ranks that were given other `work` raise too.

        The ranks vote before each collective call and at the end. One that has failed joins the next vote.
        """
        if self.collectives.before is not None or not (dist.is_available() and dist.is_initialized()):
            yield
            return
        groups = self.mesh.get_all_groups() if self.mesh is not None else [None]
        digest, settled = zlib.crc32(work.encode()), False
        ballots = [torch.zeros(3, dtype=torch.int64, device=carrier(group, HOST, device)) for group in groups]

        def vote(outcome: int = 0) -> None:
            nonlocal settled
            settled = True
            count = torch.tensor([outcome, digest, -digest], device="cpu")
            for group, ballot in zip(groups, ballots, strict=True):
                count = ballot.copy_(count)
                dist.all_reduce(count, dist.ReduceOp.MAX, group=group)
            worst, highest, lowest = count.tolist()
            if outcome:
                return
            if worst == _BAD_GRADIENT:
                raise NonFiniteGradientError("Another rank has a bad gradient. No step was taken.")
            if worst or highest != -lowest:
                cause = "It failed on another rank" if worst else "The ranks have gradients for different parameters"
                raise StepError(f"{cause}, so no rank took the step.")
            settled = False

        self.collectives.before = vote
        try:
            yield
            vote()
        except BaseException as error:
            if not settled:
                vote(_BAD_GRADIENT if isinstance(error, NonFiniteGradientError) else _FAILED)
            raise
        finally:
            self.collectives.before = None


class _ByStandIn(Mapping[Tensor, State]):
    def __init__(self, state: Mapping[Tensor, State], owners: Mapping[int, Tensor]) -> None:
        self._state, self._owners = state, owners

    def __getitem__(self, param: Tensor) -> State:
        return self._state[self._owners.get(id(param), param)]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


def _sample_span(shard: Shard, stride: int) -> tuple[slice, int]:
    """This rank's part of the whole tensor's samples, and their number."""
    stop = shard.start + torch.Size(shard.local_shape).numel()
    return slice(-(-shard.start // stride), -(-stop // stride)), -(-torch.Size(shard.shape).numel() // stride)


def distributed_state(state: State, member: Member, stride: int) -> State:
    """Local state as DTensors, which torch.distributed.checkpoint can deal out again. Collective for Prodigy."""
    from torch.distributed.tensor import DTensor

    shard, exported, sampled = member.shard, dict(state), sampled_keys()
    owner: Any = member.owner
    assert shard is not None
    for key in sorted(own_keys().intersection(state)):
        values = state[key]
        if values.dim() == 0:
            continue
        shape = (shard.shape[0], *values.shape[1:])
        if key in sampled:  # these follow the weights' rows, and a DTensor must be dealt evenly
            span, count = _sample_span(shard, stride)
            whole = torch.zeros(count, dtype=values.dtype, device=carrier(shard.group, member.param.device))
            whole[span] = values
            dist.all_reduce(whole, group=shard.group)
            rows = replace(shard, shape=(count,)).rows_of(shard.rank)
            values, shape = whole[rows.start : rows.stop].to(values.device, copy=True), (count,)
        strides = torch.empty(shape, device="meta").stride()
        # from_local would copy state that is kept on the host to the mesh's device, all of it at once.
        layout = DTensor.from_local(
            values.to("meta"), owner.device_mesh, owner.placements, shape=torch.Size(shape), stride=strides
        )
        exported[key] = DTensor(values.detach(), layout._spec, requires_grad=False)
    return exported


def gathered(values: Any) -> Tensor:
    """The whole of a DTensor, where its shard is. Gloo's gather for DTensors has no path for CUDA tensors."""
    whole: Tensor = values.to(carrier(values.device_mesh.get_group(0), HOST, values.device)).full_tensor()
    return whole.to(values.device)


def own_part(whole: Tensor, mesh: Any, placements: Any) -> Tensor:
    """A DTensor of what every rank already has. In torch 2.6, `distribute_tensor` always sends rank 0's."""
    from torch.distributed.tensor import DTensor, Replicate

    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)


def local_state(state: State, member: Member, stride: int) -> State:
    """This rank's part of saved state, which may be DTensors, whole tensors, or already local."""
    if member.shard is None and not any(map(is_dtensor, state.values())):
        return state
    shard, local, sampled, compact = member.shard, dict(state), sampled_keys(), compact_keys()
    for key in sorted(own_keys().intersection(state)):
        values = state[key]
        if is_dtensor(values):
            if shard is not None and key not in sampled and values.placements == member.owner.placements:  # type: ignore[attr-defined]
                local[key] = values.to_local()
                continue
            local[key] = values = gathered(values)
        if shard is None or not isinstance(values, Tensor) or values.dim() == 0:
            continue
        rows = shard.rows_of(shard.rank)
        span, count = _sample_span(shard, stride) if key in sampled else (slice(rows.start, rows.stop), shard.shape[0])
        if key in compact:
            raise StateError(f"its {key!r} is of a compact format, which cannot be sharded")
        if len(values) == count:
            local[key] = values[span].clone()
    return local
