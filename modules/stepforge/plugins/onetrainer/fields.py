"""Our settings as fields of OneTrainer's config."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.options import OPTIONS, Option
from stepforge.plugins.onetrainer.attachment import Plugin
from stepforge.registry import Entry
from stepforge.trainer_files.onetrainer.block import (
    block_of,
    is_blank,
    with_switch_for_iterative,
    with_word_for_orthograd,
)
from stepforge.trainer_files.onetrainer.keys import (
    BLANKS,
    COMPILE,
    ITERATIVE,
    REPLACED,
    ROUNDING,
    SWITCH,
    SWITCH_BLANKS,
    UNSWITCHED,
    WORD_BLANKS,
    can_take_over,
)
from stepforge.trainer_files.onetrainer.takeover import switched


def as_switch(option: Option) -> Option:
    return replace(option, aliases={})


_ITERATIVE = replace(
    as_switch(OPTIONS["orthogonal_gradient"]),
    name=ITERATIVE,
    label="Iterative OrthoGrad",
    help="Has OrthoGrad work by rows and columns.",
    needs="orthogonal_gradient",
)


def option_of(entry: Entry, name: str) -> Option:
    return _ITERATIVE if name == ITERATIVE else entry.options.get(name) or OPTIONS[name]


def added(plugin: Plugin) -> dict[str, tuple[type, Any]]:
    """Each key that OneTrainer's config lacks, with its type and its value while nobody has set it."""
    fields: dict[str, tuple[type, Any]] = {SWITCH: (str, UNSWITCHED)}
    for entry in plugin.entries():
        for key, name in plugin.known_keys(entry).items():
            kind = option_of(entry, name).type
            blank = BLANKS.get(key, SWITCH_BLANKS.get(key, False) if kind is bool else None)
            fields[key] = (str, WORD_BLANKS.get(key, blank)) if key in (*WORD_BLANKS, ROUNDING) else (kind, blank)
    return {key: field for key, field in fields.items() if key not in plugin.blanks}


def window_of(plugin: Plugin, entry: Entry) -> dict[str, Any]:
    """The defaults of an entry that the plugin adds."""
    block = _spelled(plugin, block_of(OptimizerConfig(entry.name)))
    return {key: value for key, value in block.items() if key != "optimizer"}


def chosen(plugin: Plugin, entry: Entry, block: Mapping[str, Any]) -> list[str]:
    """The keys that only we read, and that somebody has changed."""
    keys = []
    for key, name in plugin.our_keys(entry).items():
        if is_blank(key, value := block.get(key)) or value == plugin.blanks.get(key):
            continue
        with suppress(ConfigError):
            value = option_of(entry, name).check(value)
        if entry.name in REPLACED and (key, value) == ("compile_backend", "generated"):  # as an export spells "auto"
            continue
        if key in (COMPILE, "state_precision") or value != entry.defaults.get(name):
            keys.append(key)
    return keys


def with_both_blocks(
    plugin: Plugin, data: Mapping[str, Any], entry: Entry, current: Mapping[str, Any], remembered: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Its GUI reads `optimizer_defaults` and its CLI `optimizer`, so give both what either says.

    `current` and `remembered` are what the data is loaded over. Of an entry that we only build on request, or are told
    not to build, this moves just our own keys, so that the others keep their meaning.
    """
    name, block, blanks = entry.name, data["optimizer"], {key: blank for key, (_, blank) in added(plugin).items()}
    remembered = data.get("optimizer_defaults", remembered) or {}
    saved, window = remembered.get(name, {}), plugin.windows.get(name) or window_of(plugin, entry)
    said = {**saved, **block, "optimizer": name}
    is_off = False
    with suppress(ConfigError):  # which the run will raise
        is_off = entry.name not in plugin.added and switched({**current, **said}) is False
    if can_take_over(entry) or is_off:
        ours = {key: value for key, value in said.items() if key in blanks}
        if all(is_blank(key, each.get(key)) for key in ours for each in (saved, block)):
            return data
        for_window = {**(saved or window), **ours, "optimizer": name}
        return {**data, "optimizer": {**block, **ours}, "optimizer_defaults": {**remembered, name: for_window}}
    whole = {**(current if current["optimizer"] == name else blanks | window), **_spelled(plugin, said)}
    return {**data, "optimizer": whole, "optimizer_defaults": {**remembered, name: whole}}


def _spelled(plugin: Plugin, block: dict[str, Any]) -> dict[str, Any]:
    """With OrthoGrad as this OneTrainer holds it: a word, or a switch with a second one of ours."""
    if plugin.has_worded_orthograd:
        return with_word_for_orthograd(block)
    if (mode := block.get("orthogonal_gradient")) in ("disabled", "flattened"):  # any text would be on
        return {**block, "orthogonal_gradient": mode == "flattened"}
    return with_switch_for_iterative(block)
