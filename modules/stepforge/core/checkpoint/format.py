"""The checkpoint format: torch's state dict, with labels in each group.

Labels live in the groups because hosts that re-map a checkpoint keep only groups and per-parameter state.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from stepforge import interop
from stepforge.core import sharding
from stepforge.core.checkpoint import foreign, newer_keys
from stepforge.core.checkpoint.newer_keys import CONFIGURED
from stepforge.core.checkpoint.pairing import in_own_order, is_named
from stepforge.core.config_edits import ConfigEdits
from stepforge.core.group_reader import Group, detached
from stepforge.core.groups import Groups
from stepforge.core.trackers.averages import SET_ASIDE, average_to_remember, checked_set_aside, holds_average
from stepforge.core.trackers.base_rate import BASE_RATE, DECAY_RATE
from stepforge.engine.batch import State
from stepforge.engine.freed import is_cut_short
from stepforge.engine.plans import DTYPES, GroupPlan
from stepforge.engine.state import conformed
from stepforge.engine.state_keys import eight_bit_keys, own_keys
from stepforge.errors import ConfigError, StateError
from stepforge.interop.checkpoint_format import CheckpointFormat
from stepforge.notices import note, note_once
from stepforge.options.defaults import ADDITION_DEFAULTS, DIAGNOSTICS_DEFAULTS
from stepforge.registry.declaration import Declaration
from stepforge.stages.additions import WEIGHT_AVERAGE

_LABELS = ("stepforge_format", "stepforge_algorithm", "stepforge_shapes", "stepforge_keys")
# torch.distributed.checkpoint needs each of today's keys in an earlier release's folder. So "compile_backend" is not
# saved, newer options only when they are on, Prodigy's shares are part of a label, and the base rate is saved under
# this name unless the host uses it.
_SAVED_BASE_RATE = "base_lr"
_NEVER_SAVED = ("params", "compile_backend", "ema_offload", "is_paged", *DIAGNOSTICS_DEFAULTS)
_NEWER_SWITCHES = "polar_express scaled_wd spectral_scaling k_gradual_warmup adam_k_gradual_warmup factor_matrices_only"
_SAVED_WHEN_ON = {**ADDITION_DEFAULTS, **dict.fromkeys(_NEWER_SWITCHES.split(), False)}
# How a run is executed belongs to the machine that it runs on, so a checkpoint does not bring these along.
_LOCAL = (
    "compiled_optimizer",
    "compile_backend",
    "offload_state",
    "ema_offload",
    "is_paged",
    "offload_budget_mb",
    "fused_back_pass",
    "on_nonfinite",
    *DIAGNOSTICS_DEFAULTS,
)
_EIGHT_BIT_FORMAT = 3  # a release that reads only the earlier ones would not see this state, and start afresh


@dataclass
class Loaded:
    groups: list[Group]
    state: dict[Any, Any]
    tracked: list[dict[Tensor, Any]]  # for each tracker, what it read
    shared: list[tuple[Tensor, State, str]] = field(default_factory=list)  # state that is the checkpoint's own tensors
    edits: ConfigEdits = field(default_factory=ConfigEdits)


def write(groups: Groups) -> dict[str, Any]:
    """This rank's checkpoint. The state of a parameter that has left its group is left out."""
    optimizer, index, state = groups.optimizer, groups.index, {}
    for key, value in optimizer.state.items():
        if not isinstance(key, Tensor):
            state[key] = value
        elif index.holds(key):
            state[index.member_of(key).index] = dict(value) if isinstance(value, dict) else value
    for tracker in groups.trackers:
        for place, entries in tracker.saved_entries().items():
            state.setdefault(place, {}).update(entries)
    saved_groups, coded = [], eight_bit_keys()
    is_coded = any(isinstance(each, dict) and not coded.isdisjoint(each) for each in state.values())
    for group in groups:
        keys = [index.member_of(param).index for param in group["params"]]
        saved = {key: detached(value) for key, value in group.items() if _is_saved(key, value)}
        if BASE_RATE in saved and _SAVED_BASE_RATE not in saved:
            saved[_SAVED_BASE_RATE] = saved.pop(BASE_RATE)
        saved["params"] = keys
        saved["stepforge_format"] = max(optimizer.format_version, _EIGHT_BIT_FORMAT * is_coded)
        saved["stepforge_algorithm"] = optimizer.algorithm
        saved["stepforge_shapes"] = [_shape_text(param) for param in group["params"]]
        saved["stepforge_keys"] = [
            _keys_label(groups, param, state.get(key, ())) for key, param in zip(keys, group["params"], strict=True)
        ]
        saved_groups.append(newer_keys.packed(saved))
    return {"state": state, "param_groups": saved_groups}


def distributed(groups: Groups, packed: dict[str, Any]) -> dict[str, Any]:
    """This rank's checkpoint, with the state of shards turned into DTensors."""
    keys = [key for group in packed["param_groups"] for key in group["params"]]
    for key, member in zip(keys, groups.index.members, strict=True):
        if member.shard is not None and key in packed["state"]:
            stride = groups.index.group_of(member.owner).get("slice_p", 1)
            packed["state"][key] = sharding.distributed_state(packed["state"][key], member, stride)
    return packed


def read(groups: Groups, state_dict: Any, *, keep_settings: bool) -> Loaded:
    """Check and convert all of a checkpoint. The optimizer is not touched."""
    saved_groups, saved_state = _sections(groups, in_own_order(state_dict, list(groups)))
    indexed = {key for saved in saved_groups for key in saved["params"]}
    hosts_own = {key: value for key, value in saved_state.items() if key not in indexed}
    loaded = Loaded([], hosts_own, [{} for _ in groups.trackers])
    for number, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        saved = newer_keys.unpacked(saved, group)
        as_saved, origin = saved, _check_origin(groups, saved, saved_state)
        saved = foreign.completed(saved, saved_state, group) if origin is None else _ours(groups, origin, saved, group)
        try:
            merged = _merged_group(groups, group, saved, loaded.edits, keep_settings=keep_settings)
            plan = groups.plan_of_saved(merged)
        except ConfigError as error:
            raise StateError(f"Group {number} of the checkpoint cannot be used: {error}") from None
        loaded.groups.append(merged)
        for place, (param, key) in enumerate(zip(group["params"], saved["params"], strict=True)):
            try:
                state, remark = _checked_against_labels(param, saved_state.get(key), saved, place)
                state = state if origin is None else origin.state(state, as_saved, tuple(param.shape))
                is_adv_optms = not (origin or "stepforge_format" in saved)
                state, shared = _fitted(groups, param, state, plan, is_adv_optms=is_adv_optms)
                for tracker, found in zip(groups.trackers, loaded.tracked, strict=True):
                    found[param] = tracker.read(state, remark)
            except StateError as error:
                label = groups.index.member_of(param).label
                raise StateError(f"The saved state of {label} does not fit: {error}.") from None
            if state:
                loaded.state[param] = state
                loaded.shared += [(param, state, name) for name in shared if name in state]
    loaded.edits.tell()
    _report_replaced(groups, loaded.groups, keep_settings=keep_settings)
    return loaded


def install(groups: Groups, loaded: Loaded) -> None:
    groups.averages.give_way_to(groups, loaded.state)
    for group, settings in zip(groups, loaded.groups, strict=True):
        group.update(settings)  # in place, because hooks hold on to the group dicts
    groups.drop_unread_keys()
    groups.optimizer.state.clear()
    groups.optimizer.state.update(loaded.state)
    for tracker, found in zip(groups.trackers, loaded.tracked, strict=True):
        tracker.load(groups, found)


def unpickle(groups: Groups, attributes: Mapping[str, Any]) -> None:
    """Take up the groups and the trackers' state of an optimizer that this or an earlier release pickled."""
    groups.index.list_again(list(groups))
    groups.drop_unread_keys()
    for group in groups:
        _rename_base_rate(groups, group)
    for tracker in groups.trackers:
        tracker.unpickle(groups, attributes)


def is_numerical(declaration: Declaration, key: str) -> bool:
    return _is_setting(declaration, key) and key not in (*_LOCAL, "k_logging")


def _is_saved(key: Any, value: Any) -> bool:
    return key not in _NEVER_SAVED and not (key in _SAVED_WHEN_ON and value == _SAVED_WHEN_ON[key])


def _keys_label(groups: Groups, param: Tensor, state: Any) -> str:
    remark = "".join(tracker.saved_remark(groups, param) for tracker in groups.trackers)
    return f"{','.join(sorted(own_keys().intersection(state)))} {remark}".rstrip()


def _rename_base_rate(groups: Groups, saved: Group) -> None:
    if BASE_RATE in groups.extra_keys and BASE_RATE not in saved and _SAVED_BASE_RATE in saved:
        saved[BASE_RATE] = saved.pop(_SAVED_BASE_RATE)


def _sections(groups: Groups, state_dict: Any) -> tuple[list[Group], Mapping[Any, Any]]:
    saved = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
    if not (
        isinstance(saved, list | tuple)
        and isinstance(state_dict.get("state"), Mapping)
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple) for group in saved)
    ):
        raise StateError("This is not an optimizer checkpoint: it needs 'state' and 'param_groups'.")
    if mismatch := size_mismatch(saved, groups):
        raise StateError(f"The checkpoint's {mismatch}")
    return list(saved), state_dict["state"]


def size_mismatch(saved: Iterable[Group], own: Iterable[Group]) -> str | None:
    saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved, own))
    if saved_sizes == sizes:
        return None
    return (
        f"groups hold {saved_sizes} parameters, and this optimizer's hold {sizes}. A run must keep its trained layers, "
        "its wd_ban_list and Muon's split."
    )


def _check_origin(groups: Groups, saved: Group, states: Mapping[Any, Any]) -> CheckpointFormat | None:
    """Returns the format of a library other than adv_optm and torch's Adam."""
    optimizer = groups.optimizer
    algorithm = str(saved.get("stepforge_algorithm", "")).partition(" ")[0] or interop.algorithm_of(saved)
    origin = None if algorithm else interop.format_of(saved, [states.get(key) for key in saved["params"]])
    algorithm = origin.name if origin else algorithm
    if algorithm not in (optimizer.algorithm, *(each.name for each in groups.declaration.continues)):
        raise StateError(
            f"The checkpoint is from {algorithm or 'an unknown algorithm'}, "
            f"and this optimizer is {optimizer.algorithm}."
        )
    version, newest = saved.get("stepforge_format", 1), max(optimizer.format_version, newer_keys.FORMAT)
    if not isinstance(version, int) or version > newest:
        raise StateError(
            f"The checkpoint has format {version!r}, which is newer than this release's {newest}. Upgrade stepforge."
        )
    for wrapper, mark in (("trac", "trac_scale"), ("lookahead", "lookahead_in_use")):
        if mark in saved:
            raise StateError(f"The checkpoint was saved with {wrapper} on, and would lose that state. Switch it on.")
    for label in _LABELS[2:]:
        if label in saved and len(saved[label]) != len(saved["params"]):
            raise StateError(f"The checkpoint's {label} does not cover its parameters.")
    return origin


def _ours(groups: Groups, origin: CheckpointFormat, saved: Group, group: Group) -> Group:
    hosts_keys = {key for key in group if key not in groups.defaults and key not in groups.extra_keys}
    saved = origin.group(saved, hosts_keys)
    if len(groups.optimizer.param_groups) == 1:  # prodigy-plus then switches it off by itself
        saved.pop("split_groups", None)
    return saved


def _merged_group(groups: Groups, group: Group, saved: Group, edits: ConfigEdits, *, keep_settings: bool) -> Group:
    if "stepforge_format" not in saved:
        saved = foreign.translate_group(saved, group, decoupled=groups.optimizer.algorithm != "Adam")
    else:
        _rename_base_rate(groups, saved := dict(saved))
    settings = [key for key in group if _is_setting(groups.declaration, key) and key not in _LOCAL]
    chosen = [key for key in settings if key not in groups.unchosen]
    stay = {*_LOCAL, *_LABELS, "params", "param_names", CONFIGURED}
    stay |= {BASE_RATE, DECAY_RATE, *chosen} if keep_settings else set()
    merged = group | {key: detached(value) for key, value in saved.items() if key not in stay}
    if "param_names" not in group and is_named(saved, len(group["params"])):
        merged["param_names"] = list(saved["param_names"])
    if not group.get(CONFIGURED) or keep_settings:
        return merged
    as_saved = {key: off for key, off in _SAVED_WHEN_ON.items() if key in settings and key not in saved}
    edited = edits.applied(group, {**merged, **as_saved, CONFIGURED: saved.get(CONFIGURED)}, settings)
    if edited["lr"] != merged["lr"]:  # what is relative to the rate follows it
        edited |= {key: group[key] for key in (BASE_RATE, DECAY_RATE) if key in group}
    return edited


def _is_setting(declaration: Declaration, key: str) -> bool:
    """Whether the user chose it. The rate is a schedule's position, and d is progress."""
    return key != "lr" and declaration.has_setting(key)


def _checked_against_labels(param: Tensor, state: Any, saved: Group, place: int) -> tuple[State, str]:
    """A copy of the state, and the trackers' remark."""
    if "stepforge_shapes" in saved and saved["stepforge_shapes"][place] != _shape_text(param):
        raise StateError(f"it was saved for shape {saved['stepforge_shapes'][place]}")
    state = {} if state is None else state
    if not isinstance(state, Mapping):
        raise StateError(f"it is a {type(state).__name__}")
    promised, _, remark = saved["stepforge_keys"][place].partition(" ") if "stepforge_keys" in saved else ("", "", "")
    missing = [key for key in promised.split(",") if key and key not in state]
    is_dropped = not (state or param.requires_grad)  # by torch.distributed.checkpoint, for being frozen
    if missing and (not is_dropped or holds_average(missing)):
        cure = ", as it was saved after eval(). Call that before loading" if missing == [SET_ASIDE] else ""
        cure = ", and with it its average. Let it require a gradient while you load" if is_dropped else cure
        raise StateError(f"its {missing[0]!r} is missing{cure}")
    return dict(state), remark


def _fitted(
    groups: Groups, param: Tensor, state: State, plan: GroupPlan, *, is_adv_optms: bool
) -> tuple[State, list[str]]:
    """The state, and the keys whose tensors are still the checkpoint's."""
    if not param.numel() or param.dtype not in DTYPES:
        return {}, []
    member = groups.index.member_of(param)
    recipe, param = groups.recipe_of(member, plan), groups.sharding.local(param, with_grad=False)
    state = sharding.local_state(state, member, recipe.storage.stride)
    state = foreign.with_whole_start(foreign.translate_state(state, recipe) if is_adv_optms else state, recipe)
    if own_keys().isdisjoint(state):
        return state, []
    if any(isinstance(value, Tensor) and is_cut_short(value) for value in (param, *state.values())):
        raise StateError("its memory, or that of its weights, has been freed")
    aside = {SET_ASIDE: checked_set_aside(param, state[SET_ASIDE])} if SET_ASIDE in state else {}
    trained = aside[SET_ASIDE].to(param.dtype) if aside and aside[SET_ASIDE].is_floating_point() else param
    originals = {value.data_ptr() for value in state.values() if isinstance(value, Tensor)}
    fitted = conformed(trained, state, recipe, plan.execution.homes(param.device, member.owner.numel()))
    if WEIGHT_AVERAGE.name not in state:  # it starts at the first step, when the model has surely been loaded too
        fitted.pop(WEIGHT_AVERAGE.name, None)
    hosts_own = {key: value for key, value in state.items() if key not in own_keys()}
    shared = [key for key, value in fitted.items() if value.data_ptr() in originals]
    return {**aside, **average_to_remember(state, fitted | aside), **hosts_own, **fitted}, shared


def differences(declaration: Declaration, before: Group, after: Group) -> set[str]:
    """The settings that both groups have, with other values."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return plain(value.tolist()) if hasattr(value, "tolist") else value

    keys = [key for key in before.keys() & after.keys() if _is_setting(declaration, key) and key != "use_muon"]
    return {f"{key} {before[key]!r} -> {after[key]!r}" for key in keys if plain(before[key]) != plain(after[key])}


def _report_replaced(groups: Groups, loaded: list[Group], *, keep_settings: bool) -> None:
    pairs = list(zip(groups, loaded, strict=True))
    kept = {key for key in groups.unchosen for group, merged in pairs if group.get(key) and not merged.get(key)}
    for key in sorted(kept):
        cure = f"{key}=True" if keep_settings or groups.first.get(CONFIGURED) else f"{key}=True and keep_settings=True"
        note_once(f"The run was saved without {key}, and goes on so. To switch it on, give {cure}.")
    changes = {
        change
        for group, merged in pairs
        for change in differences(groups.declaration, group, {key: merged[key] for key in merged.keys() - kept})
    }
    if changes and not groups.first.get(CONFIGURED):
        note(
            f"The checkpoint's settings replace the optimizer's: {', '.join(sorted(changes))}. "
            "load_state_dict(..., keep_settings=True) keeps the optimizer's."
        )


def _shape_text(param: Tensor) -> str:
    return str(tuple(param.shape))
