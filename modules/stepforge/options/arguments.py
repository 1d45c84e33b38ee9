"""Constructor arguments and parameter-group keys, in terms of the declared options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stepforge.errors import ConfigError
from stepforge.options.catalog import OPTIONS
from stepforge.options.option import UP_TO_ONE, Option

AUXILIARY = "adam_"
ARGUMENT_NAMES = {"learning_rate": "lr", "compile": "compiled_optimizer"}
_OPTION_NAMES = {argument: name for name, argument in ARGUMENT_NAMES.items()}
_PAIRS = {"betas": ("beta1", "beta2"), "adam_betas": ("adam_beta1", "adam_beta2"), "betas_1d": ("beta1_1d", "beta2_1d")}

# Rules that divide by no 1 - beta can hold a beta at 1.
_CLOSED_BETAS = {name: replace(OPTIONS[name], range=UP_TO_ONE) for name in ("beta1", "beta2")}
_USE_MUON = Option("Use Muon", "Sends a group's matrices to Muon or to AdamW.", type=bool, optional=True)


def option_for(argument: str, *, closed_betas: bool = False) -> Option | None:
    name = _OPTION_NAMES.get(argument, argument.removeprefix(AUXILIARY))
    if closed_betas and name in _CLOSED_BETAS:
        return _CLOSED_BETAS[name]
    return _USE_MUON if name == "use_muon" else OPTIONS.get(name)


def is_argument(name: str) -> bool:
    return name in _PAIRS or option_for(name) is not None


def check_argument(name: str, value: Any, *, closed_betas: bool) -> dict[str, Any]:
    """The argument's checked value by name. A pair of betas gives two, and a key that is no option stays as it is."""
    if name in _PAIRS:
        if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != 2:
            raise ConfigError(f"{name} must be a pair of numbers, not {value!r}.")
        first, second = (
            check_argument(part, each, closed_betas=closed_betas)
            for part, each in zip(_PAIRS[name], value, strict=True)
        )
        return first | second
    option = option_for(name, closed_betas=closed_betas)
    if option is None:
        return {name: value}
    if hasattr(value, "item") and getattr(value, "size", None) is not None:  # a tensor or an array of one number
        value = value.item()
    if value is None and option.type is bool and not option.optional:
        value = False
    return {name: option.check(value, name)}


def as_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Join betas into the pairs that constructors take."""
    arguments = dict(settings)
    for pair, (first, second) in _PAIRS.items():
        if first in arguments and second in arguments:
            arguments[pair] = (arguments.pop(first), arguments.pop(second))
    return arguments
