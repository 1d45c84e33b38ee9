"""Rank records: one rank's raw state, with a description of the run that must match for it to load."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stepforge.core.checkpoint import newer_keys
from stepforge.core.checkpoint.format import is_numerical
from stepforge.core.group_reader import detached
from stepforge.core.groups import Groups
from stepforge.core.trackers.averages import SET_ASIDE
from stepforge.engine.batch import Member
from stepforge.engine.state_keys import own_keys, sampled_keys
from stepforge.errors import StateError
from stepforge.stages.additions import WEIGHT_AVERAGE

FORMAT_VERSION = 1


def _configuration(groups: Groups) -> str:
    settings = [
        {key: detached(value) for key, value in group.items() if is_numerical(groups.declaration, key)}
        for group in groups
    ]
    return json.dumps(
        [{"algorithm": groups.algorithm.name, **group} for group in settings],
        sort_keys=True,
        default=Tensor.tolist,
    )


def _placement(groups: Groups) -> dict[str, int]:
    shard = next((member.shard for member in groups.index.members if member.shard), None)
    return {"rank": shard.rank if shard else 0, "ranks": shard.world if shard else 1}


def _described(groups: Groups, member: Member) -> dict[str, Any]:
    return {
        "shape": list(member.owner.shape),
        "local shape": list(member.param.shape),
        "dtype": str(member.owner.dtype),
        "role": groups.role_of(member.owner),
    }


def write(groups: Groups, local_state_dict: dict[str, Any]) -> dict[str, Any]:
    """Add the description of the run to this rank's checkpoint."""
    return {
        "stepforge_record": FORMAT_VERSION,
        "configuration": _configuration(groups),
        "placement": _placement(groups),
        "parameters": [_described(groups, member) for member in groups.index.members],
        **local_state_dict,
    }


def check(groups: Groups, record: Any) -> None:
    """Raise unless the rank record would continue exactly, with nothing converted."""
    if not isinstance(record, Mapping) or "stepforge_record" not in record:
        raise StateError("This is not a record from local_record().")
    if record["stepforge_record"] != FORMAT_VERSION:
        raise StateError(
            f"The record has format version {record['stepforge_record']!r}, and {FORMAT_VERSION} is needed."
        )
    try:
        _check_labels(groups, record)
        keys = [key for group in record["param_groups"] for key in group["params"]]
        saved_groups = [saved for saved in record["param_groups"] for _ in saved["params"]]
        for member, key, group in zip(groups.index.members, keys, saved_groups, strict=True):
            _check_payload(groups, member, record["state"].get(key, {}), group)
    except StateError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StateError(f"The record is incomplete or damaged: {type(error).__name__}: {error}") from None


def _check_labels(groups: Groups, record: Mapping[str, Any]) -> None:
    saved_groups, own_groups = json.loads(record["configuration"]), json.loads(_configuration(groups))
    _require_equal("number of groups", len(saved_groups), len(own_groups))
    for number, (saved, group) in enumerate(zip(saved_groups, own_groups, strict=True)):
        for key in ["algorithm", *saved]:  # settings that a later release added are not compared
            if key in groups.unchosen and not saved[key]:  # nor are defaults that it changed
                continue
            _require_equal(f"numerical configuration: {key} of group {number}", saved[key], group.get(key))
    _require_equal("placement", record["placement"], _placement(groups))
    _require_equal("number of parameters", len(record["parameters"]), len(groups.index.members))
    for saved, member in zip(record["parameters"], groups.index.members, strict=True):
        for name, value in _described(groups, member).items():
            _require_equal(f"{name} of {member.label}", saved[name], value)


def _check_payload(groups: Groups, member: Member, state: Mapping[str, Any], saved_group: Any) -> None:
    keys = own_keys().intersection(state) - {SET_ASIDE}
    if not keys:
        return
    own = groups.index.group_of(member.owner)
    group = {**own, **newer_keys.unpacked(saved_group, own)}
    stored = groups.recipe_of(member, groups.plan_of_saved(group)).stored
    role = groups.role_of(member.owner)
    for key in sorted(keys - stored.keys() - sampled_keys()):  # Prodigy drops these one step after it freezes
        raise StateError(f"The record's state of {member.label} has {key!r}, which its role ({role}) does not.")
    for key, each in stored.items():
        value = state.get(key)
        if value is None and key == WEIGHT_AVERAGE.name:  # switched on since the last step; the labels show a loss
            continue
        if not isinstance(value, Tensor):
            raise StateError(f"The record's state of {member.label} lacks {key!r}, which its role ({role}) needs.")
        _require_equal(f"length of {key!r} of {member.label}", tuple(value.shape), each.shape)
        _require_equal(f"dtype of {key!r} of {member.label}", value.dtype, each.spec.dtype)


def _require_equal(what: str, saved: Any, current: Any) -> None:
    if saved != current:
        raise StateError(f"The record differs in the {what}: it has {saved}, and this optimizer has {current}.")
