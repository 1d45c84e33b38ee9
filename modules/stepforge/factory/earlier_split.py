"""Lets a resumed run keep the split between Muon and AdamW that its adapters were saved with.

Release 0.1 split some adapters wrongly. Their saved state fits only the rule that made it, so such a run goes on so.
"""

import gc
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepforge.core.checkpoint.pairing import is_named
from stepforge.core.group_keys import CONFIGURED
from stepforge.core.group_reader import Group
from stepforge.core.optimizer import CoreOptimizer
from stepforge.model_map.roles import unwrapped
from stepforge.notices import note_once, silenced
from stepforge.wrappers import innermost
from stepforge.wrappers.given_groups import GivenGroup, GivenGroups

_Plan = list[tuple[int, Group]]  # each group to be, after the number of the present one that it comes from


def accept_earlier_split(optimizer: Optimizer, adapters: Collection[int]) -> None:
    """`adapters` has the ids of the tensors that may have been saved on the other side."""
    if adapters and isinstance(innermost(optimizer), CoreOptimizer):
        optimizer.register_load_state_dict_pre_hook(partial(_regroup, adapters))


def _regroup(adapters: Collection[int], optimizer: Any, state_dict: Any) -> None:
    groups = innermost(optimizer).param_groups
    if not (plan := _as_saved(groups, state_dict, adapters)):
        return
    given = [list(view["params"]) for view in optimizer.given] if isinstance(optimizer, GivenGroups) else []
    before, groups[:] = list(groups), [dict(group) for _, group in plan]
    try:
        with silenced():  # a trial, since a checkpoint that is refused must change nothing
            optimizer.load_state_dict(state_dict, keep_settings=True)
    except BaseException:
        groups[:] = before
        raise
    groups[:] = [group for _, group in plan]
    _regroup_schedulers(groups, plan, len(before))
    if isinstance(optimizer, GivenGroups):
        optimizer.given[:] = [GivenGroup(optimizer.optimizer, each, holds_rate=optimizer.holds_rate) for each in given]
    note_once("The run was saved with another split of its adapters between Muon and AdamW, and keeps it.")


def _as_saved(groups: list[Group], state_dict: Any, adapters: Collection[int]) -> _Plan:
    """Empty unless the checkpoint's groups differ from these, and only in which side some adapters are on."""
    saved_groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if not isinstance(saved_groups, list | tuple) or not all(map(_is_labelled, (*saved_groups, *groups))):
        return []
    homes: dict[str, deque[tuple[int, Tensor, str]]] = defaultdict(deque)  # two models may use the same names
    for number, group in enumerate(groups):
        for param, name in zip(group["params"], group["param_names"], strict=True):
            homes[unwrapped(name)].append((number, param, name))
    plan, moved = [], []
    for saved in saved_groups:
        rows = [homes[name].popleft() for name in map(unwrapped, saved["param_names"]) if homes[name]]
        stayed = {number for number, _, _ in rows if groups[number]["optim_type"] == saved["optim_type"]}
        if not rows or len(rows) != len(saved["params"]) or len(stayed) > 1:
            return []
        moved += [id(param) for number, param, _ in rows if number not in stayed]
        origin = min(stayed, default=rows[0][0])
        group = groups[origin] | {"params": [row[1] for row in rows], "param_names": [row[2] for row in rows]}
        if not stayed:  # the config has no rate for this group, so it keeps the saved one
            group |= {key: saved[key] for key in ("optim_type", "lr", "initial_lr") if key in saved}
            if group.get(CONFIGURED):
                rate = (saved.get(CONFIGURED) or {}).get("lr", saved.get("initial_lr", saved["lr"]))
                group[CONFIGURED] = group[CONFIGURED] | {"lr": rate}
        plan.append((origin, group))
    return plan if moved and set(moved) <= set(adapters) and not any(homes.values()) else []


def _is_labelled(group: Any) -> bool:
    is_listed = isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple)
    return is_listed and is_named(group, len(group["params"])) and {"optim_type", "lr"} <= group.keys()


def _regroup_schedulers(groups: list[Group], plan: _Plan, count: int) -> None:
    """A scheduler that was built before the load has lists with an entry for each group of that time."""
    for scheduler in (each for each in gc.get_objects() if issubclass(type(each), LRScheduler)):
        kept = vars(scheduler)
        if getattr(kept.get("optimizer"), "param_groups", None) is groups:
            for key, values in kept.items():
                if key.endswith(("_lrs", "_lr", "_lambdas", "_momentums")) and isinstance(values, list):
                    kept[key] = [values[origin] for origin, _ in plan] if len(values) == count else values
            if "base_lrs" in kept:
                kept["base_lrs"] = [group.get("initial_lr", group["lr"]) for group in groups]
