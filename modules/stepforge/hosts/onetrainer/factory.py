"""Builds our optimizers from OneTrainer's config, and continues them from its backups."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from stepforge import factory
from stepforge.config.reading import NESTED
from stepforge.core.checkpoint import foreign, format as checkpoint, legacy
from stepforge.errors import ConfigError, StateError
from stepforge.hosts.onetrainer.keys import LABELS, OWNERS, can_take_over
from stepforge.hosts.onetrainer.run import Backup, Run, is_ours
from stepforge.notices import note, warn
from stepforge.optimizers import CoreOptimizer
from stepforge.utils.tables import amount

_BACK_ENDS = {"generated": "compiled to generated kernels", "inductor": "compiled by torch.compile", "eager": "eager"}


def build(run: Run, groups: list[dict[str, Any]], unique_names: Sequence[str], backup: Backup | None) -> CoreOptimizer:
    """A Muon's groups have been split already."""
    rounds = (run.block.get(NESTED) or {}).get("stochastic_rounding")
    for group in groups:
        if group.get("optim_type") == "adam" and rounds is not None and not can_take_over(run.entry):
            group["stochastic_rounding"] = rounds
    config = run.config()
    optimizer = factory.create_optimizer(groups, config)
    assert isinstance(optimizer, CoreOptimizer)
    if backup is not None:
        _resume(optimizer, run, backup, unique_names)
    settings = config.settings()
    size = sum(optimizer.planned_state_bytes(param) for group in groups for param in group["params"])
    place = " in host memory" if settings["offload_state"] or settings.get("is_paged") else ""
    back_end = _BACK_ENDS[optimizer.backend_on(run.data.get("train_device") or groups[0]["params"][0].device)]
    note(f"{run.name} was built by stepforge, {back_end}, with {amount(size)} of state{place}.")
    if can_take_over(run.entry) and settings["fused_back_pass"] and "fused_back_pass" in run.host.our_keys(run.entry):
        note(f"fused_back_pass is on. OneTrainer's own {run.name} has none, and would ignore that.")
    return optimizer


def _resume(optimizer: CoreOptimizer, run: Run, backup: Backup, unique_names: Sequence[str]) -> None:
    """A group continues from the saved one of its name. Settings and rates are those of the present config."""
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
        edits |= _edits(optimizer, saved, backup["state"], optimizer.param_groups[number])
    try:
        optimizer.load_state_dict({"state": state, "param_groups": groups}, keep_settings=True)
    except StateError as error:
        raise StateError(f"stepforge cannot continue this backup's {name}. {error}") from None
    if run.follows_share:  # which is not known yet
        edits = {edit for edit in edits if not edit.startswith("k_warmup_steps")}
    if edits:
        note(f"These settings differ from the backup's, and now apply: {', '.join(sorted(edits))}.")


def _clear_card(states: dict[Any, Any]) -> None:
    """OneTrainer loads a backup to the device that saved it, and keeps it there until we are done with our copy."""
    for key in states:
        states[key] = tree_map_only(Tensor, Tensor.cpu, states[key])


def _edits(optimizer: CoreOptimizer, saved: dict[str, Any], states: Mapping[Any, Any], now: dict[str, Any]) -> set[str]:
    is_foreign = not (is_ours(saved) or legacy.algorithm_of(saved))
    if is_foreign and (layout := foreign.layout_of(saved, [states.get(key) for key in saved["params"]])):
        saved = layout.settings(dict(saved))
    record = optimizer.algorithm_record
    acting = {key: now[key] for key in now if (option := record.option_for(key)) is None or option.is_active(now)}
    return checkpoint.differences(record, saved, acting)
