"""Overrides that list several values, such as lr=1e-4,3e-4."""

import re
from collections.abc import Iterator, Sequence
from itertools import product

from stepforge import registry
from stepforge.config import OLD_NAMES
from stepforge.errors import ConfigError
from stepforge.options import OPTIONS
from stepforge.options.training import TRAIN_OPTIONS


def key_of(override: str) -> str:
    name = override.partition("=")[0].strip().rpartition(".")[2]
    return OLD_NAMES.get(name, name)


def values_of(override: str) -> list[str]:
    """An override for each value. A setting that is itself a text or a list keeps its commas."""
    key, _, text = override.partition("=")
    if "," not in text or text.lstrip().startswith(("[", "{")) or _holds_commas(key_of(override)):
        return [override]
    values = [value.strip() for value in text.split(",")]
    if not all(values) or any(re.match(r"0\d", value) for value in values):
        raise ConfigError(f"{override!r} is not a list of values. Commas separate values, and 0.001 has a point.")
    return [f"{key}={value}" for value in dict.fromkeys(values)]


def combinations(overrides: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return product(*map(values_of, overrides))


def _holds_commas(name: str) -> bool:
    tables = (TRAIN_OPTIONS, OPTIONS, *(entry.extra_options for entry in registry.entries()))
    option = next((table[name] for table in tables if name in table), None)
    if option is None:
        return name == "description"
    return option.type in (list, dict) or (option.type is str and not option.choices)
