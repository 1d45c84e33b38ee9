"""Builds a preset in place of a script's optimizer, at the script's rate."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.plugins.optimizer import Optimizer, TrainerContext, configured
from stepforge.plugins.scripts.averages import save_averages
from stepforge.trainer_files.common.own_names import ENTRY, PRESET
from stepforge.trainer_files.common.trainer_file import RATE

Groups = list[dict[str, Any]]
DECAY = "weight_decay"


def for_trainer(
    arguments: Any, preset: str | os.PathLike[str] | None = None, **overrides: Any
) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The `optimizer_cls_and_kwargs` for transformers' Trainer, whose `TrainingArguments` give the rate.

    `preset` and `overrides` are those of `stepforge.Optimizer`. The Trainer's saves hold the average, if there is one.
    """
    if not hasattr(arguments, "learning_rate"):
        raise ConfigError(f"for_trainer takes the TrainingArguments first, and not {arguments!r}.")
    if given := {"lr", RATE} & overrides.keys():
        raise ConfigError(f"The rate is TrainingArguments.learning_rate, so for_trainer takes no {min(given)}.")
    if preset is None and ENTRY not in overrides:
        raise ConfigError("for_trainer needs a preset or an entry after the TrainingArguments, such as 'lora-adamw'.")
    config = configured({PRESET: preset, **overrides}, None)

    def __new__(cls: type, groups: Groups) -> torch.optim.Optimizer:
        rate = float(arguments.learning_rate)
        optimizer = built(config, with_decay(groups, config), rate)
        note(f"The Trainer's optimizer is replaced by {described(str(preset or config.optimizer), config, rate)}.")
        return optimizer

    return type("Optimizer", (torch.optim.Optimizer,), {"__new__": __new__}), {}


def built(config: OptimizerConfig, groups: Groups, rate: float | None) -> torch.optim.Optimizer:
    settings = {name: value for name, value in config.named_settings().items() if name != RATE}
    with TrainerContext("hooks of its own").active():
        return save_averages(Optimizer(groups, rate, **{ENTRY: config.optimizer}, **settings))


def described(name: str, config: OptimizerConfig, rate: float) -> str:
    """The end of the line that says what was built."""
    entry, settings = config.optimizer, config.settings()
    decay = f" and a weight decay of {settings[DECAY]:g}" if settings.get(DECAY) is not None else ""
    return f"{entry if name.casefold() == entry.casefold() else f'{name} ({entry})'}, at a rate of {rate:g}{decay}"


def with_decay(groups: Sequence[Mapping[str, Any]], config: OptimizerConfig, default: Any = 0.0) -> Groups:
    """Copies of the groups that take the config's weight decay, except those that the script has exempted.

    If no group decays, as in the Trainer by default, a 0 marks an exemption only on a group of biases and norms.
    """
    any_decays, has_decay = any(group.get(DECAY, default) for group in groups), DECAY in config.settings()

    def is_exempt(group: Mapping[str, Any]) -> bool:
        has_matrix = any(param.dim() > 1 for param in tensors_in([group]))
        return has_decay and group.get(DECAY) == 0 and (any_decays or not has_matrix)

    return [dict(group) if is_exempt(group) else without(group, [DECAY]) for group in groups]


def without(group: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in keys}


def tensors_in(groups: Sequence[Mapping[str, Any]]) -> list[torch.Tensor]:
    return [each[1] if isinstance(each, tuple) else each for group in groups for each in group["params"]]
