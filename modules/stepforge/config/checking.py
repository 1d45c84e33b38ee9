"""The second pass: checks each value against its option, apart from the other values."""

from collections.abc import Mapping
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError, Problem, nearest
from stepforge.options import OPTIONS
from stepforge.options.auxiliary import (
    AUXILIARY,
    AUXILIARY_OPTIONS,
    NESTED,
    auxiliary_part,
    has_auxiliary,
    nearest_as_written,
)
from stepforge.options.defaults import ABILITIES
from stepforge.options.option import AUTO


def check(entry: registry.Entry, fields: Mapping[str, Any], extra: Any) -> dict[str, Any]:
    """Convert each given value to its option's type, or raise `ConfigError`. None is left for `resolve` to read."""
    options = entry.options
    if not isinstance(extra, Mapping):
        raise ConfigError(f"extra must be a mapping, not {extra!r}.")
    for name in extra:
        if name not in entry.extra_options:
            hint = nearest_as_written(name, options)
            raise ConfigError(Problem(None, f"{entry.name} has no extra setting {name!r}.", hint))
    chosen = {**fields, **extra}
    for name in ABILITIES:
        if name in chosen and name not in options and OPTIONS[name].check(chosen[name] or False) in (False, AUTO):
            del chosen[name]
    for name, value in chosen.items():
        if not _offers(entry, name):
            raise ConfigError(_not_offered(entry, name))
        chosen[name] = None if value is None else (options.get(name) or OPTIONS[name]).check(value)
    if chosen.get(NESTED):
        chosen[NESTED] = _checked_auxiliary(chosen[NESTED], auxiliary_part(entry.defaults))
    return chosen


def _offers(entry: registry.Entry, name: str) -> bool:
    return has_auxiliary(entry.defaults) if name == NESTED else name in entry.defaults


def _not_offered(entry: registry.Entry, name: str) -> Problem:
    having = [other.name for other in registry.entries() if _offers(other, name)]
    others = ", ".join(having[:4]) + (" and others" if len(having) > 4 else "")
    cure = "Switch it off" if name in ABILITIES else "Remove it"
    message = f"{entry.name} has no setting {name!r}, which belongs to {others}."
    return Problem(name, message, f"{cure}, or change the optimizer.")


def _checked_auxiliary(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    for name in values:
        if name not in defaults:
            raise ConfigError(Problem(None, f"{NESTED} has no setting {name!r}.", nearest(name, defaults)))
    return {
        name: None if value is None else AUXILIARY_OPTIONS[AUXILIARY + name].check(value)
        for name, value in values.items()
    }
