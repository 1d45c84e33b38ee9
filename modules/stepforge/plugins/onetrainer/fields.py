"""The keys that the plugin adds to OneTrainer's optimizer config, with their types and defaults."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.options import OPTIONS, Option
from stepforge.options.best import BEST_DEFAULTS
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
    """The option as a plain switch, without its words."""
    return replace(option, aliases={})


_ITERATIVE = replace(
    as_switch(OPTIONS["orthogonal_gradient"]),
    name=ITERATIVE,
    label="Iterative OrthoGrad",
    help="Has OrthoGrad work by rows and columns.",
    needs="orthogonal_gradient",
)


def option_of(entry: Entry, name: str) -> Option:
    """The option of one of the entry's settings, or of a key that only OneTrainer's block has."""
    return _ITERATIVE if name == ITERATIVE else entry.options.get(name) or OPTIONS[name]


def added(plugin: Plugin) -> dict[str, tuple[type, Any]]:
    """Each key that OneTrainer's config lacks, with its type and its value while nobody has set it."""
    fields: dict[str, tuple[type, Any]] = {SWITCH: (str, UNSWITCHED)}
    fields |= {key: (OPTIONS[key].type, False if OPTIONS[key].type is bool else None) for key in BEST_DEFAULTS}
    for entry in plugin.entries():
        for key, name in plugin.known_keys(entry).items():
            kind = option_of(entry, name).type
            blank = BLANKS.get(key, SWITCH_BLANKS.get(key, False) if kind is bool else None)
            fields[key] = (str, WORD_BLANKS.get(key, blank)) if key in (*WORD_BLANKS, ROUNDING) else (kind, blank)
    return {key: field for key, field in fields.items() if key not in plugin.blanks}


def window_of(plugin: Plugin, entry: Entry) -> dict[str, Any]:
    """The row of OneTrainer's table of window defaults, for an entry that the plugin adds."""
    block = _spelled(plugin, block_of(OptimizerConfig(entry.name)))
    return {key: value for key, value in block.items() if key != "optimizer"}


def chosen(plugin: Plugin, entry: Entry, block: Mapping[str, Any]) -> list[str]:
    """The keys of the block that the user has changed, and that OneTrainer's own build would not read."""
    keys = []
    for key, name in plugin.our_keys(entry).items():
        if is_blank(key, value := block.get(key)) or value == plugin.blanks.get(key):
            continue
        with suppress(ConfigError):
            value = option_of(entry, name).check(value)
        if entry.name in REPLACED and (key, value) == ("compile_backend", "generated"):  # an export's "auto"
            continue
        if key in (COMPILE, "state_precision") or value != entry.defaults.get(name):
            keys.append(key)
    return keys


def with_both_blocks(
    plugin: Plugin, data: Mapping[str, Any], name: str, current: Mapping[str, Any], remembered: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Merge the entry's two blocks in `data`: OneTrainer's GUI reads `optimizer_defaults`, and its CLI `optimizer`.

    `current` and `remembered` are those two as they were before `data` is loaded. For an entry that we build only on
    request, or are told not to build, only our own keys are merged, so that OneTrainer's keep their meaning. For one
    that we never build, those are the keys of keep_best.
    """
    entry, block, blanks = (
        plugin.entry(name),
        data["optimizer"],
        {key: blank for key, (_, blank) in added(plugin).items()},
    )
    remembered = data.get("optimizer_defaults", remembered) or {}
    saved, window = remembered.get(name, {}), plugin.windows.get(name) or (window_of(plugin, entry) if entry else {})
    said = {**saved, **block, "optimizer": name}
    is_off = False
    with suppress(ConfigError):  # an invalid switch is reported when the run starts
        is_off = name not in plugin.added and switched({**current, **said}) is False
    if entry is None or can_take_over(entry) or is_off:
        ours = {key: value for key, value in said.items() if key in (blanks if entry else BEST_DEFAULTS)}
        if all(is_blank(key, each.get(key)) for key in ours for each in (saved, block)):
            return data
        for_window = {**(saved or window), **ours, "optimizer": name}
        return {**data, "optimizer": {**block, **ours}, "optimizer_defaults": {**remembered, name: for_window}}
    whole = {**(current if current["optimizer"] == name else blanks | window), **_spelled(plugin, said)}
    return {**data, "optimizer": whole, "optimizer_defaults": {**remembered, name: whole}}


def _spelled(plugin: Plugin, block: dict[str, Any]) -> dict[str, Any]:
    """Spell OrthoGrad as this OneTrainer stores it: as a word, or as its switch and our switch for "iterative"."""
    if plugin.has_worded_orthograd:
        return with_word_for_orthograd(block)
    if (mode := block.get("orthogonal_gradient")) in ("disabled", "flattened"):  # a switch reads any text as on
        return {**block, "orthogonal_gradient": mode == "flattened"}
    return with_switch_for_iterative(block)
