"""Converts a sharded parameter's state to DTensors for saving, and back to this rank's part for loading.

A saved tensor has the shape that it would have in one process, so any number of ranks can load it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepforge.core.sharding import gathered, is_dtensor
from stepforge.engine.batch import Member, State
from stepforge.engine.recipe import Recipe
from stepforge.engine.shards import Collectives, Shard, carrier
from stepforge.engine.state_keys import compact_keys, own_keys, sampled_keys


def distributed_state(state: State, member: Member, recipe: Recipe) -> State:
    """Local state as DTensors, which torch.distributed.checkpoint can reshard. Every rank must call it."""
    shard, exported = member.shard, dict(state)
    assert shard is not None
    for key in sorted(own_keys().intersection(state)):
        values = state[key]
        if (cut := _cut_of(key, values.shape, shard, recipe)) is not None:
            exported[key] = _as_dtensor(values, *cut, member)
        elif not shard.rows_of(shard.world - 1):  # an empty shard's copy came from eager code, and may differ in a bit
            exported[key] = values.to(carrier(shard.group, values.device, member.param.device), copy=True)
            dist.broadcast(exported[key], dist.get_global_rank(shard.group, 0), group=shard.group)
            exported[key] = exported[key].to(values.device)
    return exported


def whole_state(state: State) -> State:
    """Saved state with its DTensors joined."""
    return {key: gathered(state[key]) if is_dtensor(state[key]) else state[key] for key in sorted(state, key=str)}


def needs_whole_tensors(state: State, recipe: Recipe) -> bool:
    """Whether a shard's saved state must be converted to or from a compact format, whose values mix several rows."""
    assert recipe.division is not None
    compact, sizes = compact_keys(), (recipe.stored, recipe.division.whole.stored)
    keys = compact.intersection(state)
    if "step" not in state or keys != compact.intersection(recipe.stored):
        return "step" in state
    return any(getattr(state[key], "shape", None) not in [each[key].shape for each in sizes] for key in keys)


def local_state(state: State, member: Member, recipe: Recipe) -> State:
    """This rank's part of saved state, which may be DTensors, whole tensors, or already local."""
    shard, local = member.shard, dict(state)
    if shard is None:
        return whole_state(state) if any(map(is_dtensor, state.values())) else state
    for key in sorted(own_keys().intersection(state)):
        if not isinstance(values := state[key], Tensor):
            continue
        shape, sizes = _cut_of(key, values.shape, shard, recipe) or (None, ())
        is_cut_alike = shape == values.shape and sizes == _chunks(values.shape, shard)
        if is_dtensor(values) and is_cut_alike and values.placements == member.owner.placements:  # type: ignore[attr-defined]
            local[key] = values.to_local()  # type: ignore[attr-defined]
            continue
        local[key] = values = gathered(values) if is_dtensor(values) else values
        if shape == values.shape:
            start, width = sum(sizes[: shard.rank]), math.prod(shape[1:])
            local[key] = values[start // width : (start + sizes[shard.rank]) // width].clone()
    return local


def _cut_of(key: str, found: Sequence[int], shard: Shard, recipe: Recipe) -> tuple[Sequence[int], Sequence[int]] | None:
    """The whole shape of a state's tensor, and each rank's elements of it. None if every rank has it whole."""
    division = recipe.division
    assert division is not None
    if key in recipe.stored:
        return (division.whole.stored[key].shape, division.parts[key]) if key in division.parts else None
    if key in sampled_keys():  # of a Prodigy that has frozen d since
        stride, weights = recipe.storage.stride, division.parts["weight"]
        ends = [-(-sum(weights[:rank]) // stride) for rank in range(shard.world + 1)]
        return (ends[-1],), tuple(ends[rank + 1] - ends[rank] for rank in range(shard.world))
    if found and found[0] in (shard.shape[0], shard.local_shape[0]):  # such as the weights that eval() has set aside
        return (shape := (shard.shape[0], *found[1:])), _chunks(shape, shard)
    return None


def _chunks(shape: Sequence[int], shard: Shard) -> tuple[int, ...]:
    """Each rank's elements of a DTensor of this shape."""
    return tuple(replace(shard, shape=tuple(shape), rank=rank).elements for rank in range(shard.world))


def _as_dtensor(values: Tensor, shape: Sequence[int], sizes: Sequence[int], member: Member) -> Tensor:
    from torch.distributed.tensor import DTensor

    owner: Any = member.owner
    assert member.shard is not None
    if sizes != _chunks(shape, member.shard):  # ours follow the weights' rows, and a DTensor must be split evenly
        (whole,) = Collectives().join([values.reshape(1, values.numel())], [sizes], member.shard)
        rows = replace(member.shard, shape=tuple(shape)).rows_of(member.shard.rank)
        values = whole.view(shape)[rows.start : rows.stop].clone()
    strides = torch.empty(shape, device="meta").stride()
    # from_local would copy state that is kept on the host to the mesh's device, all of it at once.
    layout = DTensor.from_local(
        values.to("meta"), owner.device_mesh, owner.placements, shape=torch.Size(shape), stride=strides
    )
    return DTensor(values.detach(), layout._spec, requires_grad=False)
