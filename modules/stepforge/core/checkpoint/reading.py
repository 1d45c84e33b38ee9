"""Reads a checkpoint in two stages, so that one which does not fit leaves the optimizer unchanged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from stepforge import interop
from stepforge.core.checkpoint import foreign, newer_keys, shards
from stepforge.core.checkpoint.format import LABELS, restore_base_rate, shape_text, size_mismatch
from stepforge.core.checkpoint.merging import merged_group, report_replaced
from stepforge.core.checkpoint.pairing import in_own_order
from stepforge.core.config_edits import ConfigEdits
from stepforge.core.group_keys import BY_SAVER
from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.sharding import gathered
from stepforge.core.trackers.averages import (
    SET_ASIDE,
    average_to_remember,
    checked_set_aside,
    holds_average,
    without_average,
)
from stepforge.core.trackers.collection import Trackers
from stepforge.engine.batch import State
from stepforge.engine.freed import is_cut_short
from stepforge.engine.plans import DTYPES, GroupPlan
from stepforge.engine.recipe import Recipe
from stepforge.engine.state import Homes, conformed
from stepforge.engine.state_keys import own_keys
from stepforge.errors import ConfigError, StateError
from stepforge.interop.checkpoint_format import CheckpointFormat
from stepforge.interop.torch_optim import added_by_adam
from stepforge.stages.additions import WEIGHT_AVERAGE


@dataclass
class Loaded:
    """A checkpoint that has been checked and converted, and is ready to install."""

    groups: list[Group]
    state: dict[Any, Any]
    tracked: list[dict[Tensor, Any]]  # for each tracker, what it read
    shared: list[tuple[Tensor, State, str]] = field(default_factory=list)  # state that is the checkpoint's own tensors
    edits: ConfigEdits = field(default_factory=ConfigEdits)


def read(groups: Groups, trackers: Trackers, state_dict: Any, *, keep_settings: bool) -> Loaded:
    """Check and convert all of a checkpoint. The optimizer is not touched."""
    saved_groups, saved_state = _sections(groups, in_own_order(state_dict, list(groups)))
    indexed = {key for saved in saved_groups for key in saved["params"]}
    trainers_own = {key: value for key, value in saved_state.items() if key not in indexed}
    loaded = Loaded([], trainers_own, [{} for _ in trackers.all])
    for number, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        saved = newer_keys.unpacked(saved, group)
        if is_stale := added_by_adam(saved, group):  # torch has run on from our checkpoint, and kept what it ignores
            saved = {key: value for key, value in saved.items() if key not in (*is_stale, BY_SAVER)}
        if groups.saves_one_ranks_groups:
            saved = {key: value for key, value in saved.items() if key not in LABELS[2:]}
        as_saved, origin = saved, _check_origin(groups, saved, saved_state)
        saved = _translated(groups, origin, saved, group) if origin else foreign.completed(saved, saved_state, group)
        try:
            merged = merged_group(groups, group, saved, loaded.edits, keep_settings=keep_settings)
            plan = groups.plan_of_saved(merged)
        except ConfigError as error:
            raise StateError(f"Group {number} of the checkpoint cannot be used: {error}") from None
        loaded.groups.append(merged)
        for position, (param, key) in enumerate(zip(group["params"], saved["params"], strict=True)):
            try:
                state, remark = _checked_against_labels(param, saved_state.get(key), saved, position)
                state = without_average(state) if is_stale else state
                state = state if origin is None else origin.state(state, as_saved, tuple(param.shape))
                is_adv_optms = not (origin or "stepforge_format" in saved)
                state, shared = _fitted(groups, param, state, plan, is_adv_optms=is_adv_optms)
                for tracker, found in zip(trackers.all, loaded.tracked, strict=True):
                    found[param] = tracker.read(state, remark)
            except StateError as error:
                label = groups.index.member_of(param).label
                raise StateError(f"The saved state of {label} does not fit: {error}.") from None
            if state:
                loaded.state[param] = state
                loaded.shared += [(param, state, name) for name in shared if name in state]
    loaded.edits.tell()
    report_replaced(groups, loaded.groups, keep_settings=keep_settings)
    return loaded


def install(groups: Groups, trackers: Trackers, loaded: Loaded) -> None:
    """Replace the optimizer's settings and state."""
    trackers.averages.before_load(groups, loaded.state)
    for group, settings in zip(groups, loaded.groups, strict=True):
        group.update(settings)  # in place, because hooks hold on to the group dicts
    _drop_unread_keys(groups)
    groups.optimizer.state.clear()
    groups.optimizer.state.update(loaded.state)
    for tracker, found in zip(trackers.all, loaded.tracked, strict=True):
        tracker.load(groups, found)


def respell_loaded(groups: Groups) -> None:
    """Fix the keys of groups that torch's own `load_state_dict` has copied from a checkpoint as they were saved."""
    _drop_unread_keys(groups)
    for group in groups:
        restore_base_rate(groups, group)


def _drop_unread_keys(groups: Groups) -> None:
    """A checkpoint has another library's spelling only if its release ignored that key, so the run never used it."""
    for group in groups:
        for theirs in groups.declaration.spellings.in_groups:
            group.pop(theirs, None)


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


def _check_origin(groups: Groups, saved: Group, states: Mapping[Any, Any]) -> CheckpointFormat | None:
    """Refuse a group that this optimizer cannot continue. Returns its format, unless ours, adv_optm's or Adam's."""
    own = groups.algorithm
    algorithm = str(saved.get("stepforge_algorithm", "")).partition(" ")[0] or interop.algorithm_of(saved)
    origin = None if algorithm else interop.format_of(saved, [states.get(key) for key in saved["params"]])
    algorithm = origin.name if origin else algorithm
    if algorithm not in (own.name, *(each.name for each in groups.declaration.continues)):
        raise StateError(
            f"The checkpoint is from {algorithm or 'an unknown algorithm'}, and this optimizer is {own.name}."
        )
    version, newest = saved.get("stepforge_format", 1), max(own.format_version, newer_keys.FORMAT)
    if not isinstance(version, int) or version > newest:
        raise StateError(
            f"The checkpoint has format {version!r}, which is newer than this release's {newest}. Upgrade stepforge."
        )
    for wrapper, mark in (("trac", "trac_scale"), ("lookahead", "lookahead_in_use")):
        if mark in saved:
            raise StateError(f"The checkpoint was saved with {wrapper} on, and would lose that state. Switch it on.")
    for label in LABELS[2:]:
        if label in saved and len(saved[label]) != len(saved["params"]):
            raise StateError(f"The checkpoint's {label} does not cover its parameters.")
    return origin


def _translated(groups: Groups, origin: CheckpointFormat, saved: Group, group: Group) -> Group:
    """Another library's group under our keys."""
    trainers_keys = {key for key in group if key not in groups.defaults and key not in groups.extra_keys}
    saved = origin.group(saved, trainers_keys)
    if len(groups.optimizer.param_groups) == 1:  # prodigy-plus then switches it off by itself
        saved.pop("split_groups", None)
    return saved


def _checked_against_labels(param: Tensor, state: Any, saved: Group, position: int) -> tuple[State, str]:
    """Check one parameter's shape and keys. Returns a copy of its state, and the trackers' remark."""
    if "stepforge_shapes" in saved and saved["stepforge_shapes"][position] != shape_text(param):
        raise StateError(f"it was saved for shape {saved['stepforge_shapes'][position]}")
    state = {} if state is None else state
    if not isinstance(state, Mapping):
        raise StateError(f"it is a {type(state).__name__}")
    promised, _, remark = (
        saved["stepforge_keys"][position].partition(" ") if "stepforge_keys" in saved else ("", "", "")
    )
    missing = [key for key in promised.split(",") if key and key not in state]
    is_dropped = not (state or param.requires_grad)  # by torch.distributed.checkpoint, for being frozen
    if missing and (not is_dropped or holds_average(missing)):
        eval_first = ", as it was saved after eval(). Call get_optimizer_state_dict and then eval(), before you load"
        cure = eval_first if missing == [SET_ASIDE] else ""
        cure = ", and with it its average. Let it require a gradient while you load" if is_dropped else cure
        raise StateError(f"its {missing[0]!r} is missing{cure}")
    unlisted = own_keys().difference(promised.split(",")) if promised else frozenset()
    return {key: value for key, value in state.items() if key not in unlisted}, remark


def _fitted(
    groups: Groups, param: Tensor, state: State, plan: GroupPlan, *, is_adv_optms: bool
) -> tuple[State, list[str]]:
    """The state in this optimizer's formats, and the keys whose tensors are still the checkpoint's."""
    if not param.numel() or param.dtype not in DTYPES:
        return {}, []
    member = groups.index.member_of(param)
    recipe, local = groups.recipe_of(member, plan), groups.sharding.local(param, with_grad=False)
    fit = partial(_conformed, homes=plan.execution.homes(local.device, param.numel()), is_adv_optms=is_adv_optms)
    if recipe.division and state and (is_adv_optms or shards.needs_whole_tensors(state, recipe)):
        whole, _ = fit(gathered(param.detach()), shards.whole_state(state), recipe.division.whole)
        state, fit = whole, partial(fit, is_adv_optms=False)
    return fit(local, shards.local_state(state, member, recipe), recipe)


def _conformed(
    param: Tensor, state: State, recipe: Recipe, *, homes: Homes, is_adv_optms: bool
) -> tuple[State, list[str]]:
    state = foreign.with_whole_start(foreign.translate_state(state, recipe) if is_adv_optms else state, recipe)
    if own_keys().isdisjoint(state):
        return state, []
    if any(isinstance(value, Tensor) and is_cut_short(value) for value in (param, *state.values())):
        raise StateError("its memory, or that of its weights, has been freed")
    aside = {SET_ASIDE: checked_set_aside(param, state[SET_ASIDE])} if SET_ASIDE in state else {}
    trained = aside[SET_ASIDE].to(param.dtype) if aside and aside[SET_ASIDE].is_floating_point() else param
    originals = {value.data_ptr() for value in state.values() if isinstance(value, Tensor)}
    fitted = conformed(trained, state, recipe, homes)
    if WEIGHT_AVERAGE.name not in state:  # it starts at the first step, when the model has surely been loaded too
        fitted.pop(WEIGHT_AVERAGE.name, None)
    trainers_own = {key: value for key, value in state.items() if key not in own_keys()}
    shared = [key for key, value in fitted.items() if value.data_ptr() in originals]
    return {**aside, **average_to_remember(state, fitted | aside), **trainers_own, **fitted}, shared
