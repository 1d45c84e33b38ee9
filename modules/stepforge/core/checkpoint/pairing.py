"""Pairs a checkpoint's parameters with an optimizer's by name, where torch would go by position alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from stepforge.errors import StateError
from stepforge.model_map.roles import unwrapped

_PER_PARAMETER = ("params", "param_names", "stepforge_shapes", "stepforge_keys")

_Names = list[list[str]]  # by group


def in_own_order(state_dict: Any, param_groups: Sequence[Mapping[str, Any]]) -> Any:
    """The checkpoint, with each group's per-parameter lists in the order of `param_groups`. It is not edited.

    Without names, or with names that are all new, the order stays. Whatever is malformed is left for the caller to
    refuse. Raises `StateError` if the names show that the order is wrong, but not which order is right.
    """
    groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if not isinstance(groups, list | tuple) or len(groups) != len(param_groups):
        return state_dict
    sizes = [len(own["params"]) for own in param_groups]
    named = [n for n, size in enumerate(sizes) if is_named(groups[n], size) and is_named(param_groups[n], size)]
    spellings = zip(_spellings([groups[n] for n in named]), _spellings([param_groups[n] for n in named]), strict=True)
    saved_names, own_names = max(spellings, key=lambda both: (_counted(both[0]) & _counted(both[1])).total())
    left = _counted([_beyond(saved, own) for saved, own in zip(saved_names, own_names, strict=True)])
    reordered = list(groups)
    for number, before, now in zip(named, saved_names, own_names, strict=True):
        saved, own = groups[number], param_groups[number]
        for name in _beyond(now, before):
            if name in left:
                raise _refusal(own["param_names"][now.index(name)], "was saved in another group")
        order = _order(before, now, saved["params"], own["param_names"])
        if order != sorted(order):
            lists = {key: [saved[key][position] for position in order] for key in _PER_PARAMETER if key in saved}
            if _is_keyed_by_name(saved) and list(saved["params"]) != list(saved["param_names"]):
                del lists["params"]  # set_optimizer_state_dict has put these in order, and not their labels
            reordered[number] = {**saved, **lists}
    if all(new is old for new, old in zip(reordered, groups, strict=True)):
        return state_dict
    return {**state_dict, "param_groups": reordered}


def _order(before: list[str], now: list[str], keys: Sequence[Any], labels: Sequence[str]) -> list[int]:
    """The saved position of each of one group's parameters."""
    (short_before,), (short_now,) = _without_prefix([before]), _without_prefix([now])
    if Counter(short_before) == Counter(short_now):  # each group may be a model with a prefix of its own
        before, now = short_before, short_now
    is_complete = Counter(before) == Counter(now)
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(before):
        positions.setdefault(name, []).append(position)
    moved = [position for position, name in enumerate(now) if name != before[position] and name in positions]
    order = list(range(len(now)))
    for position in moved:
        first, *others = positions[now[position]]
        if not is_complete:
            raise _refusal(labels[position], "was saved in another place, and not all of the names match")
        if any(keys[other] != keys[first] for other in others):  # a tied weight has one key
            raise _refusal(labels[position], "was saved in another place, and several parameters have that name")
        order[position] = first
    return order


def _is_keyed_by_name(group: Mapping[str, Any]) -> bool:
    return all(isinstance(key, str) for key in group["params"])


def is_named(group: Any, size: int) -> bool:
    """Whether the group is well formed, with a name for each of its `size` parameters."""
    return (
        isinstance(group, Mapping)
        and "params" in group
        and "param_names" in group
        and all(isinstance(group[k], list | tuple) and len(group[k]) == size for k in _PER_PARAMETER if k in group)
        and all(isinstance(name, str) for name in group["param_names"])
    )


def _spellings(groups: Sequence[Mapping[str, Any]]) -> list[_Names]:
    """The names as they are, and without the common prefix or the parts that wrappers of the model add."""
    names = [list(group["param_names"]) for group in groups]
    bare = [list(map(unwrapped, row)) for row in names]
    return [names, _without_prefix(names), bare, _without_prefix(bare)]


def _without_prefix(names: _Names) -> _Names:
    paths = [name.split(".")[:-1] for row in names for name in row]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    length = sum(len(parts[0]) + 1 for parts in shared)
    return [[name[length:] for name in row] for row in names]


def _counted(names: _Names) -> Counter[str]:
    return Counter(name for row in names for name in row)


def _beyond(names: list[str], others: list[str]) -> list[str]:
    return list(Counter(names) - Counter(others))


def _refusal(name: str, fault: str) -> StateError:
    return StateError(
        f"Parameter {name!r} {fault}, so state would go to the wrong parameter. Build the groups as they were. "
        "If the order is right and only the names changed, delete 'param_names' from the checkpoint's groups."
    )
