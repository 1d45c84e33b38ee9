"""Builds our optimizers from OneTrainer's config, and continues them from its backups."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from stepforge import factory, interop
from stepforge.core.checkpoint import format as checkpoint
from stepforge.diagnostics.journal import DEFAULT_FOLDER
from stepforge.errors import ConfigError, StateError
from stepforge.notices import building, note, warn
from stepforge.optimizers import CoreOptimizer
from stepforge.optimizers.muon import following_share, is_matrix
from stepforge.options.auxiliary import NESTED
from stepforge.options.option import AUTO
from stepforge.plugins.leaving.finding import is_ours
from stepforge.plugins.onetrainer.run import Backup, Run
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.trainer_files.onetrainer.keys import (
    AUXILIARY_RATE,
    LABELS,
    OTHER_DEFAULTS,
    OWNERS,
    ROUNDING,
    can_take_over,
)
from stepforge.utils.tables import amount

_BACK_ENDS = {"generated": "compiled to generated kernels", "inductor": "compiled by torch.compile", "eager": "eager"}
_MOST_APART = 10  # the largest accepted ratio between the steps of Muon and of its AdamW


@building()
def build(run: Run, groups: list[dict[str, Any]], unique_names: Sequence[str], backup: Backup | None) -> CoreOptimizer:
    """Build the run's optimizer, and resume it from the backup. A Muon's groups are already split."""
    rounds = (run.block.get(NESTED) or {}).get("stochastic_rounding")
    for group in groups:
        if group.get("optim_type") == "adam" and rounds is not None and not can_take_over(run.entry):
            group["stochastic_rounding"] = rounds
    config = run.config(backup)
    settings, trained = config.settings(), [each for each in groups if any(p.requires_grad for p in each["params"])]
    config.entry.refuse_idle_rates((group["lr"] for group in trained), settings)
    if AUXILIARY_RATE in settings:
        _check_auxiliary_rate(run, settings, trained, backup)
    optimizer = factory.create_optimizer(groups, config)
    assert isinstance(optimizer, CoreOptimizer)
    if backup is not None:
        _resume(optimizer, run, backup, unique_names)
    if settings["diagnostics"] and not settings["diagnostics_dir"] and (workspace := run.data.get("workspace_dir")):
        for group in optimizer.param_groups:  # backups never hold this key
            group["diagnostics_dir"] = str(Path(workspace, DEFAULT_FOLDER).absolute())
    is_narrow = any(param.dtype in DROPPED_BITS for group in trained for param in group["params"])
    if is_narrow and run.keeps_nearest(backup) and run.entry.options["stochastic_rounding"].is_active(settings):
        note(
            "This run goes on rounding to nearest, as its backup did, which loses most small updates. To round "
            f'stochastically, set {ROUNDING} to "on", or in the window switch Stochastic rounding off and on again.'
        )
    size = sum(optimizer.planned_state_bytes(param) for group in groups for param in group["params"])
    where = " in RAM" if settings["offload_state"] else ""
    back_end = _BACK_ENDS[optimizer.backend_on(run.data.get("train_device") or groups[0]["params"][0].device)]
    note(f"{run.name} was built by stepforge, {back_end}, with {amount(size)} of state{where}.")
    if can_take_over(run.entry) and settings["fused_back_pass"] and "fused_back_pass" in run.plugin.our_keys(run.entry):
        note(f"fused_back_pass is on. OneTrainer's own {run.name} has none, and would ignore that.")
    return optimizer


def _check_auxiliary_rate(
    run: Run, settings: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], backup: Backup | None
) -> None:
    """Refuse or note an auxiliary rate that is still OneTrainer's fixed default, and far from what suits Muon's."""
    rate = OTHER_DEFAULTS[run.name][AUXILIARY_RATE]
    muons = [group for group in groups if group["optim_type"] == "muon" and group["lr"]]
    shapes = [param.shape for group in muons for param in group["params"] if is_matrix(param.shape)]
    is_used = any(group["optim_type"] == "adam" and group["lr"] == rate for group in groups)
    if not (settings[AUXILIARY_RATE] == rate and is_used and shapes):
        return
    fitting = max(group["lr"] for group in muons) * following_share(settings, shapes)
    message = (
        f"At OneTrainer's default of {rate:g}, the auxiliary AdamW's steps are {rate / fitting:.3g} times Muon's. "
        f"Set {AUXILIARY_RATE}, the window's Auxiliary Adam LR, to about {fitting:.2g}."
    )
    if rate > fitting * _MOST_APART and not run.saved_groups(backup):
        raise ConfigError(message)
    if not 1 / _MOST_APART <= rate / fitting <= _MOST_APART:
        note(message)


def _resume(optimizer: CoreOptimizer, run: Run, backup: Backup, unique_names: Sequence[str]) -> None:
    """Continue each group from the saved one of its name, with the present config's settings and rates."""
    _clear_card(backup["state"])
    name, groups, state = run.name, optimizer.state_dict()["param_groups"], dict[int, Any]()
    labels = (
        [f"{group['name']}_{group['optim_type']}" for group in groups] if "optim_type" in groups[0] else unique_names
    )
    saved_labels = backup.get(LABELS, labels)
    owners = backup.get(OWNERS, [name] * len(saved_labels))
    saved_groups = {
        label: group
        for label, owner, group in zip(saved_labels, owners, backup["param_groups"], strict=False)
        if owner == name
    }
    edits = set()
    for number, (label, group) in enumerate(zip(labels, groups, strict=True)):
        saved = saved_groups.get(label) or saved_groups.get(label.removesuffix("_muon"))  # as `convert` may leave it
        if saved is None:
            warn(f"The backup has no {name} state for {label}, so its optimizer starts afresh.")
            continue
        if len(saved["params"]) != len(group["params"]):
            raise ConfigError(
                f"{label} has {len(group['params'])} tensors, and had {len(saved['params'])} in the backup."
            )
        pairs = zip(group["params"], saved["params"], strict=True)
        state |= {new: backup["state"][old] for new, old in pairs if old in backup["state"]}
        groups[number] = {**saved, **{key: group[key] for key in ("params", "name", "lr", "initial_lr")}}
        edits |= _edits(optimizer, run, saved, backup["state"], optimizer.param_groups[number])
    try:
        optimizer.load_state_dict({"state": state, "param_groups": groups}, keep_settings=True)
    except StateError as error:
        raise StateError(f"stepforge cannot continue this backup's {name}. {error}") from None
    if edits:
        note(f"These settings differ from the backup's, and now apply: {', '.join(sorted(edits))}.")


def _clear_card(states: dict[Any, Any]) -> None:
    """Move a backup's state to the CPU. OneTrainer loads it onto the card, where it would stay beside our copy."""
    for key in states:
        states[key] = tree_map_only(Tensor, Tensor.cpu, states[key])


def _edits(
    optimizer: CoreOptimizer, run: Run, saved: dict[str, Any], states: Mapping[Any, Any], now: dict[str, Any]
) -> set[str]:
    """Describe each active setting that differs from the backup's."""
    is_foreign = not (is_ours(saved) or interop.algorithm_of(saved))
    if is_foreign and (origin := interop.format_of(saved, [states.get(key) for key in saved["params"]])):
        saved = origin.settings(dict(saved))
    declaration = optimizer.declaration
    acting = {key: now[key] for key in now if (option := declaration.option_for(key)) is None or option.is_active(now)}
    if saved.get("compiled_optimizer") is True and acting.get("compiled_optimizer") == AUTO:
        del acting["compiled_optimizer"]  # earlier releases saved the same switch as True
    if run.follows_share:
        acting.pop("k_warmup_steps", None)  # it is known only once the schedule is built
    return checkpoint.differences(declaration, saved, acting)
