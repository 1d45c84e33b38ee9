"""Converts a backup's optimizer state to the form that OneTrainer continues without stepforge."""

from pathlib import Path
from typing import Any

from stepforge import registry
from stepforge.errors import StateError, naming
from stepforge.interop.checkpoint_format import FROM_SCHEDULERS, Export, Values
from stepforge.options.auxiliary import AUXILIARY
from stepforge.plugins.leaving.exporting import decoded, does_without, exported
from stepforge.plugins.leaving.finding import is_ours
from stepforge.plugins.leaving.places import ONETRAINER_STATE
from stepforge.plugins.onetrainer.run import Backup
from stepforge.plugins.onetrainer.stock_state import FORMATS, stock_arguments
from stepforge.registry.declaration import CoreFactory
from stepforge.trainer_files import documents
from stepforge.trainer_files.common.tables import table_at
from stepforge.trainer_files.onetrainer.block import is_newer
from stepforge.trainer_files.onetrainer.keys import (
    KEEP_FP32,
    LABELS,
    OWNERS,
    REPLACED,
    ROUND_TO_NEAREST,
    ROUNDING,
    needs_plain_kernels,
    plugin_settings,
    takeover_settings,
)

_CONFIG = Path("onetrainer_config/args.json")
_TRAINERS_KEYS = ("params", "name", "lr", "optim_type", *FROM_SCHEDULERS)
# Settings whose loss is not reported: they change no update, or OneTrainer sets them itself.
_UNREMARKABLE = ("compile", "compile_backend", "noise_seed", "offload_budget_mb", "k_logging", "k_warmup_steps")


def convert_backup(backup: Backup, folder: Path) -> list[str]:
    """Convert in place the state that was read from a backup's folder. Returns a sentence for each thing lost."""
    if len(backup.get(OWNERS, ())) != len(backup["param_groups"]):
        raise StateError("It does not say which of OneTrainer's optimizers it is from.")
    with naming(folder / _CONFIG):
        config = documents.read_document(folder / _CONFIG).data if (folder / _CONFIG).is_file() else {}
        block = table_at(config, "optimizer")
    converted, lost = to_stock(backup, block)
    backup.update(converted)
    return lost


def to_stock(backup: Backup, block: Values, only: str | None = None) -> tuple[Backup, list[str]]:
    """Convert each of our groups, or `only` one entry's. Returns a new backup, and what was lost."""
    groups, states, lost = list(backup["param_groups"]), dict(backup["state"]), list[str]()
    labels = list(backup.get(LABELS, ()))
    for number, (name, group) in enumerate(zip(backup.get(OWNERS) or [only] * len(groups), groups, strict=False)):
        if is_ours(group) and only in (None, name):
            try:
                groups[number] = _rewritten(str(name), group, states, block, lost)
            except KeyError as error:
                raise StateError(f"Group {number} of the backup is damaged: it has no {error}.") from None
            except (TypeError, AttributeError) as error:
                raise StateError(f"Group {number} of the backup, or its config, is damaged: {error}.") from None
            if labels and not block.get("MuonWithAuxAdam", True):  # OneTrainer saves this ending, but loads without
                labels[number] = labels[number].removesuffix("_muon")
    has_kernels = block.get("optimizer") in ("ADAM", "ADAMW") and (block.get("fused") or block.get("foreach"))
    if has_kernels and needs_plain_kernels(block):
        lost.append(f"OneTrainer's own {block.get('optimizer')} refuses this config until fused and foreach are off.")
    relabelled = {LABELS: labels} if labels else {}
    return {**backup, **relabelled, "state": states, "param_groups": groups}, list(dict.fromkeys(lost))


def _rewritten(name: str, group: Values, states: dict[Any, Any], block: Values, lost: list[str]) -> dict[str, Any]:
    afresh = f"Delete {ONETRAINER_STATE.as_posix()} in a copy of the backup to go on from its weights with fresh state."
    if name not in FORMATS:
        raise StateError(f"The state of {name} cannot be carried over: only stepforge reads it. {afresh}")
    if name in REPLACED and is_newer(block):
        raise StateError(f"The state of {name} cannot be carried over to a OneTrainer with adv_optm 2.5. {afresh}")
    entry = registry.get(name)
    assert isinstance(entry.factory, CoreFactory)
    declaration, dropped = entry.factory.declaration, _own_settings_in_use(entry, group)
    kept = {**group, **{key: declaration.defaults[key] for key in dropped if key in declaration.positional}}
    export, stepped = Export(kept, stock_arguments(name, declaration, block)), decoded(declaration.name, group, states)
    settings, restarted, shares_count = exported(FORMATS[name], export, stepped, states)
    if dropped := [key for key in dropped if key not in settings or settings[key] != group[key]]:
        lost.append(does_without(f"OneTrainer's own {name}", dropped))
    rounds_there = settings.get("stochastic_rounding", block.get("stochastic_rounding"))
    if name in ROUND_TO_NEAREST and group.get("stochastic_rounding") and not rounds_there:
        lost.append(f"OneTrainer's own {name} rounds bf16 weights to nearest until you switch stochastic_rounding on.")
    if restarted:
        lost.append(f"Tensors of one row or column in {group.get('name')} go from AdamW to Muon, and start afresh.")
    if shares_count:
        lost.append(f"Its {name} counts steps by group, so all of {group.get('name')} takes the highest count.")
    return {**{key: group[key] for key in _TRAINERS_KEYS if key in group}, **settings}


def _own_settings_in_use(entry: registry.Entry, group: Values) -> list[str]:
    assert isinstance(entry.factory, CoreFactory)
    gained = [name for key, name in takeover_settings(entry).items() if key != ROUNDING]
    names = [name for name in (*plugin_settings(entry), *gained) if name not in _UNREMARKABLE]
    usual = {name: entry.defaults[name] for name in names} | dict(entry.factory.declaration.keywords)
    usual = {
        key: value
        for key, value in usual.items()
        if key in names or (key.startswith(AUXILIARY) and entry.name in REPLACED)
    }
    if entry.name in KEEP_FP32:
        usual["state_precision"] = "fp32"
    elif "state_precision" in usual:
        usual["state_precision"] = entry.defaults["state_precision"]
    found = [key for key, value in usual.items() if group.get(key, value) != value]
    return found + ["iterative_orthograd"] * (group.get("orthogonal_gradient") == "iterative")
