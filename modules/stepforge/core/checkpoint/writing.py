"""Writes an optimizer's checkpoint."""

from typing import Any

from torch import Tensor

from stepforge.core.checkpoint import newer_keys, shards
from stepforge.core.checkpoint.format import EIGHT_BIT_FORMAT, SAVED_BASE_RATE, is_saved, shape_text
from stepforge.core.group_reader import detached
from stepforge.core.groups import Groups
from stepforge.core.trackers.base_rate import BASE_RATE
from stepforge.core.trackers.collection import Trackers
from stepforge.engine.batch import State
from stepforge.engine.recipe import Recipe
from stepforge.engine.state_keys import eight_bit_keys, own_keys


def write(groups: Groups, trackers: Trackers) -> dict[str, Any]:
    """This rank's checkpoint. The state of a parameter that has left its group is left out."""
    algorithm, index, state = groups.algorithm, groups.index, {}
    for key, value in groups.optimizer.state.items():
        if not isinstance(key, Tensor):
            state[key] = value
        elif index.holds(key):
            state[index.member_of(key).index] = dict(value) if isinstance(value, dict) else value
    started = {key for key, own in state.items() if isinstance(own, dict) and own}
    for tracker in trackers.all:
        for number, entries in tracker.saved_entries(started).items():
            state.setdefault(number, {}).update(entries)
    saved_groups, coded = [], eight_bit_keys()
    is_coded = any(isinstance(each, dict) and not coded.isdisjoint(each) for each in state.values())
    for group in groups:
        keys = [index.member_of(param).index for param in group["params"]]
        saved = {key: detached(value) for key, value in group.items() if is_saved(key, value)}
        if BASE_RATE in saved and SAVED_BASE_RATE not in saved:
            saved[SAVED_BASE_RATE] = saved.pop(BASE_RATE)
        saved["params"] = keys
        saved["stepforge_format"] = max(algorithm.format_version, EIGHT_BIT_FORMAT * is_coded)
        saved["stepforge_algorithm"] = algorithm.name
        if not groups.saves_one_ranks_groups:
            saved["stepforge_shapes"] = [shape_text(param) for param in group["params"]]
            saved["stepforge_keys"] = [
                _keys_label(groups, trackers, param, state.get(key, ()))
                for key, param in zip(keys, group["params"], strict=True)
            ]
        saved_groups.append(newer_keys.packed(saved))
    return {"state": state, "param_groups": saved_groups}


def distributed(groups: Groups, trackers: Trackers, packed: dict[str, Any]) -> dict[str, Any]:
    """This rank's checkpoint, with the state of shards turned into DTensors."""
    keys = [key for group in packed["param_groups"] for key in group["params"]]
    at_first = {key: value for tracker in trackers.all for key, value in tracker.keeps_all_state.items()}
    plans = {
        id(group): groups.plan_of_saved(group | at_first) for group in groups if at_first and groups.sharding.group
    }
    for key, member in zip(keys, groups.index.members, strict=True):
        if member.shard is not None and key in packed["state"]:
            recipe = groups.recipe_of(member, plans.get(id(groups.index.group_of(member.owner))))
            state = _with_freed_state(packed["state"][key], recipe) if at_first else packed["state"][key]
            packed["state"][key] = shards.distributed_state(state, member, recipe)
    return packed


def _with_freed_state(state: State, recipe: Recipe) -> State:
    """torch.distributed.checkpoint refuses a folder that lacks any state of a first step, so zeros stand in for it.

    The labels do not list them, so a load drops them.
    """
    freed = recipe.stored.keys() - state.keys() if "step" in state else ()
    return state | {
        key: state["step"].new_zeros(recipe.stored[key].shape, dtype=recipe.stored[key].spec.dtype) for key in freed
    }


def _keys_label(groups: Groups, trackers: Trackers, param: Tensor, state: Any) -> str:
    remark = "".join(tracker.saved_remark(groups, param) for tracker in trackers.all)
    return f"{','.join(sorted(own_keys().intersection(state)))} {remark}".rstrip()
