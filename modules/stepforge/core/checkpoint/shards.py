"""Converts a sharded parameter's state to DTensors for saving, and back to this rank's rows for loading."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepforge.core.sharding import gathered, is_dtensor
from stepforge.engine.batch import Member, State
from stepforge.engine.shards import Shard, carrier
from stepforge.engine.state_keys import compact_keys, own_keys, sampled_keys
from stepforge.errors import StateError


def distributed_state(state: State, member: Member, stride: int) -> State:
    """Local state as DTensors, which torch.distributed.checkpoint can reshard. Sampled state needs all ranks."""
    from torch.distributed.tensor import DTensor

    shard, exported, sampled = member.shard, dict(state), sampled_keys()
    owner: Any = member.owner
    assert shard is not None
    for key in sorted(own_keys().intersection(state)):
        values = state[key]
        if values.dim() == 0:
            continue
        shape = (shard.shape[0], *values.shape[1:])
        if key in sampled:  # these follow the weights' rows, and a DTensor must be split evenly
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


def _sample_span(shard: Shard, stride: int) -> tuple[slice, int]:
    """This rank's part of the whole tensor's samples, and their number."""
    stop = shard.start + torch.Size(shard.local_shape).numel()
    return slice(-(-shard.start // stride), -(-stop // stride)), -(-torch.Size(shard.shape).numel() // stride)
