"""Our settings as fields of OneTrainer's config and window."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from stepforge import registry
from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, nearest
from stepforge.hosts.onetrainer.block import block_of, with_switch_for_iterative
from stepforge.hosts.onetrainer.keys import (
    ADDED,
    BLANKS,
    ITERATIVE,
    REPLACED,
    WORD_BLANKS,
    plugin_settings,
    stock_settings,
)
from stepforge.options import Option
from stepforge.registry import Entry

_ITERATIVE = Option("Iterative OrthoGrad", "Has OrthoGrad work by rows and columns.", type=bool)


def _option(entry: Entry, key: str) -> Option:
    return _ITERATIVE if key == ITERATIVE else entry.options[key]


@cache
def _window(entry: Entry) -> dict[str, Any]:
    return block_of(OptimizerConfig(entry.name))


def added_defaults(entry: Entry) -> dict[str, Any]:
    """The keys that the plugin adds to an entry's window, in its order."""
    stock = {"optimizer", *stock_settings(entry)}
    return {key: value for key, value in _window(entry).items() if key not in stock}


@cache
def added() -> dict[str, tuple[type, Any]]:
    """Each key's type, and its value while nobody has set it."""
    fields: dict[str, tuple[type, Any]] = {ITERATIVE: (bool, False)}
    for entry in map(registry.get, (*REPLACED, *ADDED)):
        for key in plugin_settings(entry):
            kind = entry.options[key].type
            fields[key] = (str, WORD_BLANKS[key]) if key in WORD_BLANKS else (kind, False if kind is bool else None)
    return {key: field for key, field in fields.items() if key not in BLANKS}


def with_both_blocks(
    data: Mapping[str, Any], current: Mapping[str, Any], remembered: Mapping[str, Any], windows: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Its GUI reads `optimizer_defaults` and its CLI `optimizer`, so give both what either says.

    That is for the entries that we build. The data of any other is left exactly as it is.
    `current` and `remembered` are what the data is loaded over, and `windows` holds each entry's defaults.
    """
    block = data.get("optimizer")
    if not isinstance(block, Mapping) or not isinstance(block.get("optimizer"), str):
        return data
    name = next((name for name in windows if name.casefold() == block["optimizer"].casefold()), None)
    if name is None:  # it would go on with ADAMW
        raise ConfigError(f"OneTrainer has no optimizer {block['optimizer']!r}. {nearest(block['optimizer'], windows)}")
    if name not in (*REPLACED, *ADDED):
        return data
    remembered = data.get("optimizer_defaults", remembered) or {}
    said = with_switch_for_iterative({**remembered.get(name, {}), **block, "optimizer": name})
    whole = {**(current if current["optimizer"] == name else windows[name]), **said}
    return {**data, "optimizer": whole, "optimizer_defaults": {**remembered, name: whole}}


def draw(
    components: Any,
    master: Any,
    state: Any,
    entry: Entry,
    keys: Collection[str],
    used: int,
    changed: Callable[..., None] | None,
) -> None:
    """Two settings a row, below the `used` cells of its own. The components are of either toolkit."""
    top = 2 + (used + 1) // 2
    components.label(master, top - 1, 0, "stepforge", tooltip="stepforge adds the settings below.", underline=True)
    for place, key in enumerate(keys):
        option, row, column = _option(entry, key), top + place // 2, 3 * (place % 2)
        # Without our sections, a label such as "Warm-up steps" needs to say whose it is.
        label = f"Kourkoutas: {option.label}" if option.needs == "kourkoutas_beta" else option.label
        components.label(master, row, column, label, tooltip=option.help)
        if key in WORD_BLANKS:
            components.options(master, row, column + 1, list(option.words), state, key, command=changed)
        else:
            widget = components.switch if option.type is bool else components.entry
            widget(master, row, column + 1, state, key, command=changed)
