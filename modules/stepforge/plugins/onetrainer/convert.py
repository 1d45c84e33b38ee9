"""Converts a backup's optimizer state to the form that OneTrainer continues without stepforge."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepforge import optimizers, registry
from stepforge.core.checkpoint.files import load_checkpoint, save_checkpoint
from stepforge.errors import ConfigError, StateError, naming
from stepforge.interop.checkpoint_format import FROM_SCHEDULERS, Export, Values
from stepforge.notices import silenced
from stepforge.options.auxiliary import AUXILIARY
from stepforge.plugins.onetrainer.run import Backup, is_ours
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
from stepforge.utils.files import move

_STATE, _CONFIG = Path("optimizer/optimizer.pt"), Path("onetrainer_config/args.json")
_TRAINERS_KEYS = ("params", "name", "lr", "optim_type", *FROM_SCHEDULERS)
_PER_TENSOR = ("params", "stepforge_shapes", "stepforge_keys", "param_names")
_DENSE = {"state_precision": "fp32", "nnmf_factor": False, "factored_2nd": False, "centered_wd": 0.0}
# Settings whose loss is not reported: they change no update, or OneTrainer sets them itself.
_UNREMARKABLE = ("compile", "compile_backend", "noise_seed", "offload_budget_mb", "k_logging", "k_warmup_steps")
_CONSEQUENCES = {
    "master_weights": "the weights keep only their own precision",
    "kahan_sum": "the weights keep only their own precision",
    "offload_state": "the state must fit on the card",
    "state_precision": "the state takes its usual size",
    "factored_2nd": "the state takes its usual size",
}


def convert(backup: Path, output: Path | None = None) -> tuple[Path, list[str]]:
    """Write a converted copy of a backup. Returns its folder, and a sentence for each thing that was lost."""
    backup = Path(os.path.abspath(backup))  # noqa: PTH100  # a link's copy belongs beside the link
    if backup.name == _STATE.name:
        backup = backup.parents[1]
    if not (backup / _STATE).is_file():
        raise ConfigError(
            f"{backup} has no {_STATE.as_posix()}. Name one of the folders in a workspace's backup folder."
        )
    # OneTrainer takes the last name in order as its last backup.
    output = output or backup.with_name(f"{backup.name}-stock")
    if os.path.lexists(output):
        raise ConfigError(f"{output} exists. Name another folder with --output.")
    if output.resolve().is_relative_to(backup.resolve()):
        raise ConfigError(f"{output} lies inside the backup, which is to stay as it is.")
    if output.resolve().parent == backup.parent.resolve() and not output.name.startswith(backup.name):
        raise ConfigError(
            f"OneTrainer orders its backups by name, so it could take {output.name} for newer than all later ones, "
            f"and delete those. Begin the name with {backup.name}, or choose a folder elsewhere."
        )
    saved = _checked(load_checkpoint(backup / _STATE), backup / _STATE)
    with naming(backup / _CONFIG):
        config = documents.read_document(backup / _CONFIG).data if (backup / _CONFIG).is_file() else {}
        block = table_at(config, "optimizer")
    converted, lost = to_stock(saved, block)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=output.parent) as scratch:
        copy = Path(scratch) / "backup"
        skipped = backup / _STATE.parent
        shutil.copytree(backup, copy, ignore=lambda folder, _: [_STATE.name] if Path(folder) == skipped else [])
        save_checkpoint(converted, copy / _STATE)
        move(copy, output)
    return output, lost


def _checked(saved: Any, path: Path) -> Backup:
    groups = saved.get("param_groups") if isinstance(saved, dict) else None
    if not (isinstance(groups, list) and all(isinstance(each, dict) for each in groups) and "state" in saved):
        raise StateError(f"{path} is not an optimizer's state.")
    if not any(map(is_ours, groups)):
        raise StateError(f"{path} was not saved by stepforge, so OneTrainer continues it as it is.")
    if len(saved.get(OWNERS, ())) != len(groups):
        raise StateError(f"{path} does not say which of OneTrainer's optimizers it is from.")
    checked: Backup = saved
    return checked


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
            if labels and not block.get("MuonWithAuxAdam", True):  # OneTrainer saves this ending, but loads without
                labels[number] = labels[number].removesuffix("_muon")
    has_kernels = block.get("optimizer") in ("ADAM", "ADAMW") and (block.get("fused") or block.get("foreach"))
    if has_kernels and needs_plain_kernels(block):
        lost.append(f"OneTrainer's own {block.get('optimizer')} refuses this config until fused and foreach are off.")
    relabelled = {LABELS: labels} if labels else {}
    return {**backup, **relabelled, "state": states, "param_groups": groups}, list(dict.fromkeys(lost))


def _rewritten(name: str, group: Values, states: dict[Any, Any], block: Values, lost: list[str]) -> dict[str, Any]:
    afresh = f"Delete {_STATE.as_posix()} in a copy of the backup to go on from its weights with fresh state."
    if name not in FORMATS:
        raise StateError(f"The state of {name} cannot be carried over: only stepforge reads it. {afresh}")
    if name in REPLACED and is_newer(block):
        raise StateError(f"The state of {name} cannot be carried over to a OneTrainer with adv_optm 2.5. {afresh}")
    entry = registry.get(name)
    assert isinstance(entry.factory, CoreFactory)
    declaration, dropped = entry.factory.declaration, _own_settings_in_use(entry, group)
    kept = {**group, **{key: declaration.defaults[key] for key in dropped if key in declaration.positional}}
    stock, export = FORMATS[name], Export(kept, stock_arguments(name, declaration, block))
    scalars, restarted = [], 0
    for key, shape, values in _decoded(declaration.name, group, states):
        scalars.append({slot: float(each) for slot, each in values.items() if torch.is_tensor(each) and not each.dim()})
        scalars[-1]["step"] = values["step"]
        if (state := stock.export_state(export, values, shape)) is None:
            restarted += 1
            del states[key]
        else:
            states[key] = state
    if dropped:
        after = " and ".join(dict.fromkeys(filter(None, map(_CONSEQUENCES.get, dropped))))
        lost.append(f"OneTrainer's own {name} does without {', '.join(dropped)}{after and f', so {after}'}.")
    settings = stock.export_group(export, scalars)
    rounds_there = settings.get("stochastic_rounding", block.get("stochastic_rounding"))
    if name in ROUND_TO_NEAREST and group.get("stochastic_rounding") and not rounds_there:
        lost.append(f"OneTrainer's own {name} rounds bf16 weights to nearest until you switch stochastic_rounding on.")
    if restarted:
        lost.append(f"Tensors of one row or column in {group.get('name')} go from AdamW to Muon, and start afresh.")
    if stock.counts_by_group and len({each["step"] for each in scalars}) > 1:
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


def _decoded(
    class_name: str, group: Values, states: Mapping[Any, Any]
) -> Iterator[tuple[Any, tuple[int, ...], Values]]:
    """Yield each stepped tensor's dense state. All of them at once in fp32 might not fit in memory."""
    dense = {
        prefix + key: value for key, value in _DENSE.items() for prefix in ("", AUXILIARY) if prefix + key in group
    }
    for index, key in enumerate(group["params"]):
        if "step" not in (state := states.get(key) or {}):
            continue
        shape = tuple(int(size) for size in group["stepforge_shapes"][index].strip("()").split(",") if size.strip())
        param = torch.nn.Parameter(torch.empty(shape, dtype=torch.float32, device="cpu"))
        alone = {**group, **dense, **{label: [group[label][index]] for label in _PER_TENSOR if label in group}}
        with silenced():
            optimizer = getattr(optimizers, class_name)([param])
            optimizer.load_state_dict({"state": {key: state}, "param_groups": [alone]})
        values: dict[str, Any] = {**state, **optimizer.local_state(param)}
        for slot, held in state.items():
            if isinstance(held, Tensor) and held.is_floating_point():
                values[slot] = values[slot].to("cpu", held.dtype)
        yield key, shape, {**values, "step": int(values["step"])}
