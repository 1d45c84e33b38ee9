"""The settings of the AdamW that a Muon optimizer runs on its vectors.

Inside stepforge they are ordinary settings with a prefix, such as `adam_beta1`, as they are in a class's signature.
Config files keep them in a mapping called `muon_adam_config`, so readers call `flattened` and writers call `nested`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from stepforge.errors import nearest
from stepforge.options.catalog import OPTIONS

AUXILIARY = "adam_"
NESTED = "muon_adam_config"

# Messages spell each option as users do in an override, such as "muon_adam_config.beta1".
AUXILIARY_OPTIONS = {
    AUXILIARY + name: replace(
        option,
        name=AUXILIARY + name,
        shown_as=f"{NESTED}.{name}",
        section="The auxiliary AdamW's settings",
        needs=option.needs and re.sub(r"\b(?!not |or )(?=\w)", AUXILIARY, option.needs),
    )
    for name, option in OPTIONS.items()
}


def has_auxiliary(settings: Mapping[str, Any]) -> bool:
    """Whether these are the settings of an optimizer that has an auxiliary AdamW."""
    return f"{AUXILIARY}weight_decay" in settings


def auxiliary_part(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The auxiliary settings alone, without their prefix."""
    return {name.removeprefix(AUXILIARY): value for name, value in settings.items() if name in AUXILIARY_OPTIONS}


def as_written(name: str) -> str:
    """A setting's name as users write it."""
    return AUXILIARY_OPTIONS[name].shown_as if name in AUXILIARY_OPTIONS else name


def nearest_as_written(name: object, valid: Iterable[str]) -> str:
    """A hint for an unknown name in a config. A flat auxiliary name is pointed to its place in `muon_adam_config`."""
    if name in AUXILIARY_OPTIONS:
        return f"In a Muon's config it is {as_written(str(name))!r}."
    return nearest(name, map(as_written, valid))


def flat_name(written: str) -> str:
    """A setting's name inside stepforge, given the name that users write."""
    outer, dot, inner = written.partition(".")
    return AUXILIARY + inner if dot and outer == NESTED else written


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with the settings in its `muon_adam_config` under names of their own."""
    outer = {name: value for name, value in values.items() if name != NESTED}
    return outer | {AUXILIARY + str(name): value for name, value in (values.get(NESTED) or {}).items()}


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flattened`."""
    outer = {name: value for name, value in settings.items() if name not in AUXILIARY_OPTIONS}
    return outer | ({NESTED: inner} if (inner := auxiliary_part(settings)) else {})
