"""Constructor arguments and parameter-group keys, in terms of the declared options."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from stepforge.errors import ConfigError
from stepforge.options.auxiliary import AUXILIARY
from stepforge.options.catalog import OPTIONS
from stepforge.options.option import AUTO, UP_TO_ONE, Option

ARGUMENT_NAMES = {"learning_rate": "lr", "compile": "compiled_optimizer"}
OPTION_NAMES = {argument: name for name, argument in ARGUMENT_NAMES.items()}
PAIRS = {"betas": ("beta1", "beta2"), "adam_betas": ("adam_beta1", "adam_beta2"), "betas_1d": ("beta1_1d", "beta2_1d")}

# The arguments that take a function, which no config can hold. Each has the valid values in words, and its help.
FUNCTIONS = {
    "layer_key_fn": ("a function of a parameter", "Tensors with the same key are one layer to Kourkoutas-beta."),
    "clip_lambda": ("a function of the step or None", "Bounds each element of the normalised gradient."),
}

# A beta may be 1 in an algorithm that never divides by 1 - beta.
_CLOSED_BETAS = {name: replace(OPTIONS[name], range=UP_TO_ONE) for name in ("beta1", "beta2")}
_USE_MUON = Option("Use Muon", "Sends a group's matrices to Muon or to AdamW.", type=bool, optional=True)


def option_for(argument: str, *, closed_betas: bool = False) -> Option | None:
    """The catalog's option for a constructor argument, or None if it has none."""
    name = OPTION_NAMES.get(argument, argument.removeprefix(AUXILIARY))
    if closed_betas and name in _CLOSED_BETAS:
        return _CLOSED_BETAS[name]
    return _USE_MUON if name == "use_muon" else OPTIONS.get(name)


def is_argument(name: str) -> bool:
    """Whether the catalog knows this name as a constructor argument."""
    return name in PAIRS or option_for(name) is not None


def check_argument(name: str, value: Any, find_option: Callable[[str], Option | None]) -> dict[str, Any]:
    """Check an argument, and return its value by name. A pair of betas gives two, and a non-option is not checked."""
    if name in PAIRS:
        if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != 2:
            raise ConfigError(f"{name} must be a pair of numbers, not {value!r}.")
        first, second = (check_argument(part, each, find_option) for part, each in zip(PAIRS[name], value, strict=True))
        return first | second
    option = find_option(name)
    if option is None:
        return {name: value}
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:  # a tensor or an array of one number
        value = value.item()
    if value is None and option.type is bool and not option.optional:
        value = option.aliases.get(AUTO, False)
    return {name: option.check(value, name)}


def as_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments under their options' names, without those that no config holds."""
    settings: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in PAIRS:
            settings |= zip(PAIRS[name], value, strict=True)
        elif name not in (*FUNCTIONS, "use_muon"):
            option = option_for(name)
            settings[OPTION_NAMES.get(name, name)] = option.aliases.get(value, value) if option else value
    return settings


def as_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Join betas into the pairs that constructors take."""
    arguments = dict(settings)
    for pair, (first, second) in PAIRS.items():
        if first in arguments and second in arguments:
            arguments[pair] = (arguments.pop(first), arguments.pop(second))
    return arguments
