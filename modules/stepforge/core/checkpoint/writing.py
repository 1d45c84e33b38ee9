"""Writes an optimizer's checkpoint."""

from typing import Any

from torch import Tensor

from stepforge.core.checkpoint import newer_keys, shards
from stepforge.core.checkpoint.format import EIGHT_BIT_FORMAT, SAVED_BASE_RATE, is_saved, shape_text
from stepforge.core.group_reader import detached
from stepforge.core.groups import Groups
from stepforge.core.trackers.base_rate import BASE_RATE
from stepforge.core.trackers.collection import Trackers
from stepforge.engine.state_keys import eight_bit_keys, own_keys


def write(groups: Groups, trackers: Trackers) -> dict[str, Any]:
    """This rank's checkpoint. The state of a parameter that has left its group is left out."""
    algorithm, index, state = groups.algorithm, groups.index, {}
    for key, value in groups.optimizer.state.items():
        if not isinstance(key, Tensor):
            state[key] = value
        elif index.holds(key):
            state[index.member_of(key).index] = dict(value) if isinstance(value, dict) else value
    for tracker in trackers.all:
        for number, entries in tracker.saved_entries().items():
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


def distributed(groups: Groups, packed: dict[str, Any]) -> dict[str, Any]:
    """This rank's checkpoint, with the state of shards turned into DTensors."""
    keys = [key for group in packed["param_groups"] for key in group["params"]]
    for key, member in zip(keys, groups.index.members, strict=True):
        if member.shard is not None and key in packed["state"]:
            packed["state"][key] = shards.distributed_state(packed["state"][key], member, groups.recipe_of(member))
    return packed


def _keys_label(groups: Groups, trackers: Trackers, param: Tensor, state: Any) -> str:
    remark = "".join(tracker.saved_remark(groups, param) for tracker in trackers.all)
    return f"{','.join(sorted(own_keys().intersection(state)))} {remark}".rstrip()
