"""Follows OneTrainer as it loads a config, and remembers what it drops that a run of ours would need.

OneTrainer goes on with what it could read. Raising an error then would have its window drop the whole config, so the
config is marked instead, and its next run is refused.
"""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from stepforge.errors import ConfigError, nearest
from stepforge.notices import note
from stepforge.options import OPTIONS
from stepforge.options.best import split_best
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.onetrainer import fields
from stepforge.plugins.onetrainer.attachment import Plugin, Seam
from stepforge.plugins.onetrainer.run import Run
from stepforge.registry import Entry
from stepforge.trainer_files.onetrainer.block import is_blank
from stepforge.trainer_files.onetrainer.keys import STOCK, SWITCH

_MARK = "_stepforge_loss"


class Loss(NamedTuple):
    """The mark on a config that OneTrainer could not load whole."""

    loaded: str  # the optimizer that the config has instead
    message: str


class _Marked(dict[str, Any]):
    """A dict that carries the mark as an attribute, so it survives OneTrainer's copies but is never saved."""


def follow_loading(plugin: Plugin, module: Any) -> None:
    def from_dict(call: Call) -> Any:
        config, data = call["self"], call["data"]
        block = data.get("optimizer") if isinstance(data, Mapping) else None
        if not (isinstance(block, Mapping) and isinstance(block.get("optimizer"), str)):
            return call()
        names = {name.casefold(): name for name in (*plugin.names, *plugin.added)}
        name = names.get(block["optimizer"].casefold())
        try:
            if name is not None and Seam.DEFAULTS not in plugin.faults:
                remembered = {key: each.to_dict() for key, each in config.optimizer_defaults.items()}
                current = config.optimizer.to_dict()
                call.arguments["data"] = fields.with_both_blocks(plugin, data, name, current, remembered)
        except (AttributeError, KeyError, TypeError) as error:
            note(f"stepforge leaves this config's optimizer settings as OneTrainer reads them: {error!r}.")
        result = call()
        own = getattr(config, "optimizer", config)
        vars(own).pop(_MARK, None)
        loaded = getattr(getattr(own, "optimizer", None), "name", "")
        setattr(config, _MARK, getattr(data, _MARK, None) or _loss(plugin, call["data"]["optimizer"], loaded))
        return result

    def to_dict(call: Call) -> Any:
        data, loss = call(), getattr(call["self"], _MARK, None)
        if loss is not None:
            setattr(data := _Marked(data), _MARK, loss)
        return data

    def block_from_dict(call: Call) -> Any:
        """`--config-value optimizer.optimizer=NAME` passes the name alone."""
        own, data = call["self"], call["data"]
        if isinstance(data, Mapping) and list(data) == ["optimizer"] and isinstance(name := data["optimizer"], str):
            if name not in (*plugin.names, *plugin.added, *STOCK):
                setattr(own, _MARK, Loss(own.optimizer.name, " ".join(_causes(plugin, data, own.optimizer.name))))
            if name in plugin.added and (entry := plugin.entry(name)) and own.optimizer.name != name:
                window = fields.window_of(plugin, entry)
                blank = {key: value for key, value in window.items() if is_blank(key, getattr(own, key, None))}
                call.arguments["data"] = {**blank, **data}
        return call()

    wrap(module.TrainConfig, "from_dict", "self data", from_dict)
    wrap(module.TrainConfig, "to_dict", "self", to_dict)
    if hasattr(module, "TrainOptimizerConfig"):
        wrap(module.TrainOptimizerConfig, "from_dict", "self data", block_from_dict)


def refuse_loss(config: Any, name: str) -> None:
    """Refuse a marked config's run once. The user can then check the window and start again."""
    loss: Loss | None = vars(config).pop(_MARK, None) or vars(config.optimizer).pop(_MARK, None)
    if loss is not None and loss.loaded == name:
        raise ConfigError(
            f"{loss.message} This run is refused, as it would train with {name} as OneTrainer has read it. "
            "Mend the config. In the window, you can also check the settings and start again."
        )


def _loss(plugin: Plugin, block: Mapping[str, Any], loaded: str) -> Loss | None:
    causes = list(_causes(plugin, block, loaded))
    if not causes:
        return None
    message = " ".join(causes)
    if {Seam.RUN_START, Seam.MODEL_SETUP, Seam.FACTORY} <= plugin.faults.keys():  # nothing could refuse the run
        raise ConfigError(message)
    note(message)
    return Loss(loaded, message)


def _causes(plugin: Plugin, block: Mapping[str, Any], loaded: str) -> Iterator[str]:
    """A sentence for each thing that was lost in loading. A dropped optimizer counts only if we were to run it."""
    name, entry, is_switched = block["optimizer"], plugin.entry(loaded), not is_blank(SWITCH, block.get(SWITCH))
    if name != loaded and name in plugin.added:
        fault = plugin.faults.get(Seam.ENTRIES) or plugin.faults.get(Seam.DEFAULTS) or "OneTrainer did not take it"
        yield f"The config names {name}, which stepforge cannot add here: {fault}."
    elif name != loaded and (name not in STOCK or plugin.takes_all or is_switched):
        hint = nearest(name, [*plugin.names, *plugin.added])
        yield f"The config names {name!r}, which OneTrainer does not have. {hint}"
    elif entry is not None and Seam.SETTINGS in plugin.faults:
        keys = [key for key in fields.chosen(plugin, entry, block) if key not in plugin.blanks] + [SWITCH] * is_switched
        if keys:
            yield f"The config sets {', '.join(keys)}, which cannot be kept: {plugin.faults[Seam.SETTINGS]}."
    elif entry is not None and name == loaded:
        with suppress(ConfigError):  # a bad switch, which the run will name
            yield from _unreadable(plugin, entry, block) if Run(plugin, {"optimizer": block}).is_wanted else ()
    yield from _lost_of_best(plugin, split_best(block)[0])


def _lost_of_best(plugin: Plugin, given: Mapping[str, Any]) -> Iterator[str]:
    """OneTrainer would drop or round a number that it cannot read."""
    if is_blank("keep_best", given.get("keep_best")):
        return
    if fault := plugin.faults.get(Seam.SETTINGS):
        yield f"The config sets keep_best, which cannot be kept: {fault}."
    for key, value in given.items():
        try:
            if value is not None:
                OPTIONS[key].check(value)
        except ConfigError as error:
            yield str(error)


def _unreadable(plugin: Plugin, entry: Entry, block: Mapping[str, Any]) -> Iterator[str]:
    """An error for each text in place of a number. A key that looks like a typo of one of ours gets a note."""
    known, stored = plugin.known_keys(entry), {*plugin.blanks, *fields.added(plugin)}
    for key, value in block.items():
        if key in known and (option := fields.option_of(entry, known[key])).type in (int, float):
            try:
                if isinstance(value, str | list | dict):
                    option.check(value, key)
            except ConfigError as error:
                yield str(error)
        elif key not in stored and (meant := difflib.get_close_matches(str(key), plugin.our_keys(entry), 1, 0.85)):
            note(f"{entry.name} has no setting {key!r}, so it has no effect. Did you mean {meant[0]!r}?")
