"""Reads and writes the optimizer in a OneTrainer config."""

import copy
from collections.abc import Mapping
from typing import Any

from stepforge import registry
from stepforge.config import OLD_NAMES, OptimizerConfig
from stepforge.errors import ConfigError, nearest
from stepforge.notices import note, warn
from stepforge.options import OPTIONS
from stepforge.options.library import LIBRARY_OPTIONS
from stepforge.presets.onetrainer_keys import (
    ADDED,
    BLANKS,
    CONFIG_VERSION,
    ITERATIVE,
    WORD_BLANKS,
    plugin_settings,
    stock_settings,
    their_name,
)
from stepforge.registry import Entry

_FLAT = "optimizer_"
_KNOWN = {*BLANKS, *OPTIONS, *LIBRARY_OPTIONS, *OLD_NAMES, "use_focus", "use_muon_pp"}  # the last two are gone
_DEFAULT_OPTIMIZER = "ADAMW"


def read(data: Mapping[str, Any]) -> OptimizerConfig:
    block = _block(data)
    entry = registry.get(block.pop("optimizer", _DEFAULT_OPTIMIZER))
    remembered = _mapping(data.get("optimizer_defaults"), "optimizer_defaults")
    saved = _mapping(remembered.get(_key_for(entry, remembered)), f"optimizer_defaults.{entry.name}")
    values = {**_renamed(saved), **_renamed(block)}
    if data.get("learning_rate") is not None:
        if values.get("learning_rate") not in (None, data["learning_rate"]):
            note(f"The rate is the file's top-level learning_rate, and not the optimizer's {values['learning_rate']}.")
        values["learning_rate"] = data["learning_rate"]
    settings = settings_from(entry, values)
    _add_warm_up(entry, settings, data)
    return OptimizerConfig.from_dict({"optimizer": entry.name, **settings})


def settings_from(entry: Entry, values: Mapping[str, Any]) -> dict[str, Any]:
    """The entry's settings among all that OneTrainer stores."""
    values = _without_switch_for_iterative(values)
    read_there = {"learning_rate", *stock_settings(entry), *plugin_settings(entry)}
    # Only in a block that OneTrainer has filled up is a blank value nobody's choice.
    filled = any(key in BLANKS and entry.aliases.get(key, key) not in entry.options for key in values)
    settings, idle, backends = dict[str, Any](), list[str](), list[str]()
    for key, value in values.items():
        name = entry.aliases.get(key, key)
        if name in entry.options:
            is_filler = filled and name not in read_there and _is_blank(key, value)
            # The plugin's keys stand in every block that it has saved, beside the stock name for the same thing.
            shadowed = key == name and their_name(entry, name) != name and their_name(entry, name) in values
            if not (is_filler or shadowed or (value is None and key not in BLANKS)):
                settings[name] = value
        elif key not in _KNOWN:
            warn(f"{key!r} is not a setting that stepforge knows, so it is left out. {nearest(key, entry.options)}")
        elif not _is_blank(key, value):
            (backends if key in entry.backend_keys else idle).append(key)
    if settings.get("muon_adam_config"):
        auxiliary = _without_switch_for_iterative(_mapping(settings["muon_adam_config"], "muon_adam_config"))
        window = registry.get("ADAMW_ADV").defaults  # which its window fills this block from
        own = entry.defaults["muon_adam_config"]
        settings["muon_adam_config"] = {key: value for key, value in auxiliary.items() if key in own}
        for key in auxiliary.keys() - own.keys() - {"optimizer", "__version"}:
            if key not in _KNOWN:
                warn(f"muon_adam_config has no setting {key!r}, so it is left out. {nearest(key, own)}")
            elif not _is_blank(key, auxiliary[key]) and auxiliary[key] != window.get(key):
                idle.append(f"muon_adam_config.{key}")
    if idle or backends:
        keys = sorted(idle) + [f"{key} (another library's back end)" for key in sorted(backends)]
        note(f"These are set, but do not apply to {entry.name}: {', '.join(keys)}.")
    return settings


def _is_blank(key: str, value: Any) -> bool:
    blank = BLANKS.get(key, WORD_BLANKS.get(key, False))
    return value is None or value in ({}, "") or str(value).casefold() == str(blank).casefold()


def with_switch_for_iterative(block: dict[str, Any]) -> dict[str, Any]:
    return (
        {**block, "orthogonal_gradient": True, ITERATIVE: True}
        if block.get("orthogonal_gradient") == "iterative"
        else block
    )


def _without_switch_for_iterative(block: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(block)
    if not _is_blank(ITERATIVE, values.pop(ITERATIVE, None)):
        if _is_blank("orthogonal_gradient", values.get("orthogonal_gradient")):
            warn(f"{ITERATIVE} has no effect while orthogonal_gradient is off.")
        else:
            values["orthogonal_gradient"] = "iterative"
    return values


def _block(data: Mapping[str, Any]) -> dict[str, Any]:
    named = data.get("optimizer")
    if isinstance(named, Mapping):
        return dict(named)
    flat = {key.removeprefix(_FLAT): value for key, value in data.items() if key.startswith(_FLAT)}
    flat.pop("defaults", None)
    return flat if "optimizer" not in data else {**flat, "optimizer": named}


def _mapping(value: Any, what: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"{what} must be a mapping, not {value!r}.")
    return value or {}


def _key_for(entry: Entry, remembered: Mapping[str, Any]) -> str:
    return next((key for key in remembered if key.strip().casefold() == entry.name.casefold()), entry.name)


def _renamed(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in ("optimizer", "__version")}
    return {OLD_NAMES.get(key, key): value for key, value in kept.items() if OLD_NAMES.get(key) not in kept or value}


def _add_warm_up(entry: Entry, settings: dict[str, Any], data: Mapping[str, Any]) -> None:
    """OneTrainer gives the schedule's warm-up to Kourkoutas-beta and to the schedule-free optimizers."""
    adapts = OPTIONS["kourkoutas_beta"].check(settings.get("kourkoutas_beta") or False)
    name = "k_warmup_steps" if adapts else "warmup_steps"
    if name not in entry.options or settings.get(name) is not None or not data.get("learning_rate_warmup_steps"):
        return
    steps = OPTIONS["k_warmup_steps"].check(data["learning_rate_warmup_steps"], "learning_rate_warmup_steps")
    if steps > 1:
        accumulation = OPTIONS["ns_steps"].check(
            data.get("gradient_accumulation_steps") or 1, "gradient_accumulation_steps"
        )
        settings[name] = steps / accumulation if adapts else int(steps)
    elif steps:
        note(f"The warm-up is a share of a run whose length is not in the file, so {name} stays 0.")


def block_of(config: OptimizerConfig) -> dict[str, Any]:
    """Every key that the entry reads there. Its GUI would take a missing one as null or off."""
    entry, settings, plugin = config.entry, config.settings(), plugin_settings(config.entry)
    block = {"optimizer": entry.name}
    for name in (*stock_settings(entry), *plugin):
        words = {value: word for word, value in entry.options[name].words.items()} if name in WORD_BLANKS else {}
        block[their_name(entry, name)] = words[settings[name]] if words else settings[name]
    extra: dict[str, Any] = {ITERATIVE: False} if plugin and "orthogonal_gradient" in block else {}
    if "k_warmup_steps" in block and "k_warmup_steps" not in config.to_dict():
        extra["k_warmup_steps"] = None  # follows the schedule's warm-up
    if "fused" in entry.backend_keys and (settings["stochastic_rounding"] or settings["fused_back_pass"]):
        extra |= {"fused": False, "foreach": False}  # it refuses to train otherwise
    if "muon_adam_config" in block:
        extra["muon_adam_config"] = with_switch_for_iterative(settings["muon_adam_config"])
    return with_switch_for_iterative(block | extra)


def write(config: OptimizerConfig, existing: Mapping[str, Any] | None) -> tuple[dict[str, Any], list[str]]:
    """The file's new content, and sentences about what it cannot carry."""
    entry, settings, usual = config.entry, config.settings(), OptimizerConfig(config.optimizer).settings()
    if not registry.is_built_in(entry):
        raise ConfigError(f"OneTrainer has no optimizer {entry.name}.")
    stock, plugin = stock_settings(entry), plugin_settings(entry)
    changed = [name for name in settings if name != "learning_rate" and settings[name] != usual[name]]
    block = block_of(config)

    def updated(old: Any) -> dict[str, Any]:
        kept = dict(_mapping(old, "optimizer"))
        # What is not written must not linger, as the last optimizer's value, under a name that this entry reads.
        for key in [
            key for key in kept if key not in block and entry.aliases.get(key, OLD_NAMES.get(key, key)) in settings
        ]:
            kept[key] = BLANKS.get(key)
        return kept | block

    data: dict[str, Any] = copy.deepcopy(dict(existing)) if existing else {"__version": CONFIG_VERSION}
    data["learning_rate"] = settings["learning_rate"]
    if isinstance(data.get("optimizer"), str):  # it upgrades the flat form by itself
        data |= {key if key == "optimizer" else _FLAT + key: value for key, value in updated(_block(data)).items()}
    else:
        remembered = data["optimizer_defaults"] = dict(_mapping(data.get("optimizer_defaults"), "optimizer_defaults"))
        data["optimizer"] = updated(data.get("optimizer"))
        remembered[entry.name] = updated(remembered.pop(_key_for(entry, remembered), None))

    lost = [name for name in changed if name not in (*stock, *plugin)]
    need_plugin = (
        [entry.name]
        if entry.name in ADDED
        else [name for name in changed if name in plugin or settings[name] == "iterative"]
    )
    auxiliary = settings.get("muon_adam_config", {})
    need_plugin += [
        f"muon_adam_config.{name}"
        for name, value in auxiliary.items()
        if plugin
        and value != usual["muon_adam_config"][name]
        and (name not in BLANKS or name in ("amsgrad", "nesterov"))
    ]
    lost += ["muon_adam_config.amsgrad"] if not plugin and auxiliary.get("amsgrad") else []
    sentences = [f"OneTrainer has no place for these, so they are left out: {', '.join(lost)}."] if lost else []
    if need_plugin:
        sentences.append(f"These work only after `stepforge onetrainer enable`: {', '.join(need_plugin)}.")
    if parts := _parts_with_own_rates(data):
        sentences.append(
            f"The file's rates for {', '.join(parts)} are kept, and OneTrainer puts them before the top one."
        )
    return data, sentences


def _parts_with_own_rates(data: Mapping[str, Any]) -> list[str]:
    rates = {key.removesuffix("_learning_rate"): rate for key, rate in data.items() if key.endswith("_learning_rate")}
    for key, part in data.items():
        if isinstance(part, Mapping) and key != "optimizer" and part.get("train", True):
            rates[key] = part.get("learning_rate")
    return [key for key, rate in rates.items() if rate not in (None, data["learning_rate"])]
