"""Gives the engine a plain tensor to step in place of each DTensor parameter."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from torch import Tensor

from stepforge.core.sharding.dtensors import is_dtensor
from stepforge.core.sharding.flattening import Flattening
from stepforge.engine.batch import Member, State
from stepforge.engine.shards import Collectives, Shard
from stepforge.errors import ConfigError, StepError
from stepforge.utils.models import instances_of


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
        self.flattening: Flattening | None = None
        self._members: dict[int, Member] = {}
        self._lent: list[Tensor] = []
        self._sharded_modules: WeakSet[Any] | None = None

    @property
    def flat_group(self) -> Any:
        """The ranks that step the other parts of flattened weights, or None."""
        return self.flattening and self.flattening.group

    def member(self, param: Any, index: int, label: str) -> Member:
        """Describe a parameter for the engine. Raises `ConfigError` for a kind of tensor that cannot be trained."""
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
        """Drop the gradients that the stand-ins hold."""
        while self._lent:
            self._lent.pop().grad = None

    def drop_gathered_weights(self) -> None:
        """Call it when shards are written between steps. After a lone forward pass, FSDP2 would reuse its copy."""
        if self.group is not None and (fsdp := sys.modules.get("torch.distributed.fsdp")):
            if self._sharded_modules is None:
                self._sharded_modules = WeakSet(instances_of(fsdp.FSDPModule))
            for module in self._sharded_modules:
                module.reshard()

    def states(self, state: Mapping[Tensor, State]) -> Mapping[Tensor, State]:
        """`optimizer.state`, for looking up by the tensors that are stepped."""
        return _ByStandIn(state, self.owners) if self.owners else state


class _ByStandIn(Mapping[Tensor, State]):
    def __init__(self, state: Mapping[Tensor, State], owners: Mapping[int, Tensor]) -> None:
        self._state, self._owners = state, owners

    def __getitem__(self, param: Tensor) -> State:
        return self._state[self._owners.get(id(param), param)]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)
