"""`stepforge.Optimizer`: one class for any trainer that builds its optimizer from a class path."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stepforge.config import OptimizerConfig
from stepforge.config.resolving import Resolution
from stepforge.core.param_index import UNNAMED
from stepforge.errors import ConfigError
from stepforge.factory import build
from stepforge.factory.earlier_split import accept_earlier_split
from stepforge.factory.following import follow_config
from stepforge.factory.parameters import Inventory, Parameters, take_inventory
from stepforge.notices import building, note, silenced, warn
from stepforge.options.auxiliary import has_auxiliary
from stepforge.presets.formats import read_named
from stepforge.trainer_files.common.own_names import PRESET, OwnClass, selected
from stepforge.trainer_files.common.trainer_file import RATE
from stepforge.trainer_files.trainers import TRAINERS
from stepforge.utils.commands import own_command
from stepforge.utils.models import models_of
from stepforge.wrappers import innermost
from stepforge.wrappers.given_groups import GivenGroups


@dataclass
class TrainerContext:
    """What a plugin tells `Optimizer` about the run, which the trainer's own call does not pass."""

    fused_switch: str = "a switch of its own"  # how the user asks this trainer for a fused back pass
    steps_in_backward: bool = False
    splits_model: bool = False  # the trainer builds an optimizer for each block or tensor
    optimizers_built: int = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        """Apply this context to every `Optimizer` that is built inside the block."""
        token = _CONTEXT.set(self)
        try:
            yield
        finally:
            _CONTEXT.reset(token)


_CONTEXT = ContextVar[TrainerContext | None]("trainer_context", default=None)


if TYPE_CHECKING:  # type checkers take a call's result for an instance, so give it the methods of a core entry
    from stepforge.core.optimizer import CoreOptimizer as _Base
else:
    _Base = torch.optim.Optimizer


class Optimizer(_Base):
    """Builds the optimizer of a preset or an entry, and returns that in place of an instance of this class.

    `preset` is a shipped preset's name or a file. Without one, `optimizer` names an entry, such as "PRODIGY_ADV".
    Further arguments override settings, by their names in a config, as `betas`, or as `adam_eps` and the like for
    Muon's auxiliary AdamW. `lr` replaces the preset's rate.

    The result has the groups that were given, in their order. Where a setting needs the parameters' names, they are
    looked up in the modules that hold them. A resumed run takes up the settings and rates that have been edited.
    """

    def __new__(  # type: ignore[misc]
        cls, params: Parameters, lr: float | None = None, preset: str | os.PathLike[str] | None = None, **overrides: Any
    ) -> torch.optim.Optimizer:
        context = _CONTEXT.get() or TrainerContext()
        with building():
            with silenced() if context.optimizers_built else nullcontext():
                config = configured({PRESET: preset, **overrides}, lr)
                inventory = take_inventory(_listed_params(params))
                resolution = _resolve_with_group_rates(config, inventory)
                _refuse_unsaved_average(resolution)
                for sentence in (*resolution.advice, *_advice(resolution, context)):
                    warn(sentence)
            context.optimizers_built += 1
            with silenced() if context.splits_model else nullcontext():  # notes on one part would mislead
                return _build(inventory, resolution)

    def __init__(
        self,
        params: Parameters,
        lr: float | None = None,
        preset: str | os.PathLike[str] | None = None,
        **overrides: Any,
    ) -> None:
        """Never runs. Trainers read its signature."""


def configured(arguments: Mapping[str, Any], rate: float | None) -> OptimizerConfig:
    base = selected(arguments, _preset_config)
    config = OwnClass.of(base).configured({**arguments, **({} if rate is None else {"lr": rate})})
    if RATE in base.to_dict() and base.learning_rate != config.learning_rate:
        note(f"The rate is the trainer's {config.learning_rate:g}, and not the preset's {base.learning_rate:g}.")
    return config


def _preset_config(source: str) -> OptimizerConfig:
    preset = read_named(source)
    if preset.training:
        note(f"The trainer has its own settings for these, so the preset's are not used: {', '.join(preset.training)}.")
    return preset.optimizer


def _listed_params(params: Any) -> Any:
    """Turn each group's iterator into a list in place, as torch does. Trainers go on to use those lists."""
    for group in params if isinstance(params, list | tuple) else ():
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return params


def _resolve_with_group_rates(config: OptimizerConfig, inventory: Inventory) -> Resolution:
    """Resolve the config. A base rate that is too low for Prodigy gives way to the groups' own rates."""
    resolution = config.resolution()
    rates = [group.get("lr", resolution.settings[RATE]) for group in inventory.groups if group["params"]]
    resolution.entry.refuse_idle_rates(rates, resolution.settings)
    if resolution.settings[RATE] < config.entry.plausible_rates[0] <= max(rates) and config.entry.learning_rate_free:
        return replace(config, learning_rate=float(max(rates))).resolution()
    return resolution


def _advice(resolution: Resolution, context: TrainerContext) -> Iterator[str]:
    entry, settings = resolution.entry, resolution.settings
    if settings.get("fused_back_pass") and not context.steps_in_backward:
        switch = context.fused_switch
        yield f"fused_back_pass saves no memory here: the trainer must step during backward, with {switch}."
    if entry.learning_rate_free and context.splits_model and not entry.on_core:  # the core warns itself
        yield f"The model is split among several optimizers, and they do not share the d of {entry.name}."


def _refuse_unsaved_average(resolution: Resolution) -> None:
    # sd-scripts is known by its files, since the module that builds its optimizer differs between releases.
    folders = getattr(sys.modules.get("library"), "__path__", ()) if _CONTEXT.get() is None else ()
    is_unattached_kohya = any(TRAINERS["sd-scripts"].is_in(Path(folder).parent) for folder in folders)
    if is_unattached_kohya and resolution.entry.keeps_average(resolution.settings):
        cure = own_command("attach", "sd-scripts")
        raise ConfigError(f"sd-scripts would sample and save without the averaged weights. Run `{cure}`.")


def _build(inventory: Inventory, resolution: Resolution) -> torch.optim.Optimizer:
    settings, given = resolution.settings, [group["params"] for group in inventory.groups]
    uses_names = settings.get("MuonWithAuxAdam") or settings["wd_ban_list"] or settings.get("loraplus_ratio", 1) != 1
    for model in models_of(inventory.params) if uses_names and not inventory.is_named else ():
        inventory.learn_names(model)
    for param in inventory.params if inventory.owners else ():
        inventory.names[id(param)] = inventory.names[id(param)] or [UNNAMED]  # or one unowned tensor voids all names
    for group in inventory.groups if has_auxiliary(settings) else ():
        if group.get("weight_decay") == 0:  # the trainer's 0 is meant for the auxiliary AdamW too
            group.setdefault("adam_weight_decay", 0.0)
    optimizer = build(inventory, resolution)
    follow_config(innermost(optimizer), resolution, inventory.following)
    holds_rate = settings["no_schedule"] and not resolution.entry.holds_rate
    is_split = [len(group["params"]) for group in optimizer.param_groups] != list(map(len, given))
    # A checkpoint may split adapters that are now all Muon's, and the trainer must not see that either.
    may_load_split = any("lora" not in name for key in inventory.adapters for name in inventory.names[key])
    if holds_rate or is_split or may_load_split:
        optimizer = GivenGroups(optimizer, given, holds_rate=holds_rate)
        accept_earlier_split(optimizer, inventory.adapters)
    return optimizer
