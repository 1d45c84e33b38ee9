"""Reads and writes the optimizer in a config of kohya's scripts, their GUI, or musubi-tuner."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from stepforge.config import OLD_NAMES, OptimizerConfig
from stepforge.errors import ConfigError, nearest
from stepforge.notices import note, warn
from stepforge.options import OPTIONS
from stepforge.options.arguments import AUXILIARY
from stepforge.options.defaults import UNIVERSAL_DEFAULTS
from stepforge.presets import kohya_names, optimizer_args
from stepforge.registry import Entry
from stepforge.registry.core import ROUTING

_TUPLES = {
    "betas": ("beta1", "beta2", "beta3"),
    "adam_betas": ("adam_beta1", "adam_beta2"),
    "betas_1d": ("beta1_1d", "beta2_1d"),
    "eps": ("eps", "eps2"),
}
_OLD_SWITCHES = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}


def tables(data: Any) -> Iterator[Any]:
    """Their scripts read a key from whichever table holds it."""
    yield data
    for value in data.values():
        if isinstance(value, Mapping):
            yield from tables(value)


def _get(data: Mapping[str, Any], key: str) -> Any:
    found = [
        table[key] for table in tables(data) if table.get(key) not in (None, "") and not isinstance(table[key], Mapping)
    ]
    if any(value != found[0] for value in found):
        raise ConfigError(f"{key} is given twice, as {found[0]!r} and as {next(v for v in found if v != found[0])!r}.")
    return found[0] if found else None


def read(data: Mapping[str, Any]) -> OptimizerConfig:
    old = [name for switch, name in _OLD_SWITCHES.items() if _get(data, switch) is True]
    named = _get(data, "optimizer_type") or _get(data, "optimizer") or next(iter(old), "AdamW")
    if not isinstance(named, str):
        raise ConfigError(f"optimizer_type must be text, not {named!r}.")
    entry, implied = kohya_names.find(named)
    settings = {**implied, **_settings(entry, optimizer_args.parse(_get(data, "optimizer_args")))}
    rates = {
        key: OPTIONS["learning_rate"].check(rate, key)
        for key in ("learning_rate", "unet_lr")
        if (rate := _get(data, key)) is not None
    }
    if rates:
        settings["learning_rate"] = next((rate for rate in rates.values() if rate), 0.0)
        if rates.get("unet_lr") and rates["unet_lr"] != settings["learning_rate"]:
            note(f"The rate is learning_rate. kohya would train the UNet at unet_lr, {rates['unet_lr']:g}.")
    unsaid = {
        key: value for key, value in kohya_names.CLASS_DEFAULTS.get(entry.name, {}).items() if key not in settings
    }
    if unsaid:
        theirs = " ".join(f"{key}={value}" for key, value in unsaid.items())
        note(f"What the file leaves out takes {entry.name}'s defaults. For those that kohya would get, add: {theirs}")
    return OptimizerConfig.from_dict({"optimizer": entry.name, **settings})


def _settings(entry: Entry, arguments: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in arguments.items():
        if key in _TUPLES and (isinstance(value, list) or key != "eps"):
            if not isinstance(value, list) or not 2 <= len(value) <= len(_TUPLES[key]):
                raise ConfigError(
                    f"{key} must be {'two or three' if key == 'betas' else 'two'} numbers, not {value!r}."
                )
            flat |= dict(zip(_TUPLES[key], value, strict=False))
        else:
            flat[entry.aliases.get(key) or OLD_NAMES.get(key, key)] = value
    settings: dict[str, Any] = {}
    for key, value in flat.items():
        if key in entry.options or key in entry.backend_keys:
            settings[key] = value
        elif key.startswith(AUXILIARY) and key.removeprefix(AUXILIARY) in entry.defaults.get("muon_adam_config", ()):
            settings.setdefault("muon_adam_config", {})[key.removeprefix(AUXILIARY)] = value
        else:
            warn(f"{entry.name} has no setting {key!r}, so it is left out. {nearest(key, entry.options)}")
    return settings


def arguments_for(config: OptimizerConfig) -> tuple[dict[str, Any], list[str]]:
    """The three keys that kohya reads, and sentences about what they cannot carry."""
    entry, settings, usual = config.entry, config.settings(), OptimizerConfig(config.optimizer).settings()
    factory: Any = entry.factory
    if kohya_names.path_of(entry) is None:
        raise ConfigError(f"{entry.name} is not built from a class that kohya could name.")
    elsewhere = {*UNIVERSAL_DEFAULTS, *ROUTING, "fused_back_pass"}
    lost = [name for name in settings if name in elsewhere and settings[name] != usual[name]]

    def as_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(factory.arguments({name: value for name, value in values.items() if name not in elsewhere}))

    # An argument is written unless the class and the entry would both take it for granted.
    granted = [as_arguments(usual), as_arguments({**usual, **kohya_names.CLASS_DEFAULTS.get(entry.name, {})})]
    chosen = {
        key: value
        for key, value in as_arguments(settings).items()
        if key != "lr" and any(each[key] != value for each in granted)
    }
    sentences = [f"kohya has no place for these, so they are left out: {', '.join(lost)}."] if lost else []
    if "MuonWithAuxAdam" in settings:
        sentences.append("In kohya every matrix goes to Muon, and the vectors' AdamW has the same rate.")
    keys = {"optimizer_type": factory.path, "learning_rate": settings["learning_rate"]}
    return {**keys, "optimizer_args": optimizer_args.render(chosen)}, sentences


def write(config: OptimizerConfig, data: MutableMapping[str, Any], *, for_gui: bool) -> list[str]:
    """Edit `data` in place: each key where it stands, and new ones beside the optimizer's name."""
    values, sentences = arguments_for(config)
    names = [
        (table, key)
        for table in tables(data)
        for key in ("optimizer_type", "optimizer")
        if isinstance(table.get(key), str)
    ]
    home, name_key = names[0] if names else (data, "optimizer" if for_gui else "optimizer_type")
    for table, key in names or [(home, name_key)]:
        table[key] = values["optimizer_type"]
    if for_gui:
        values["optimizer_args"] = " ".join(values["optimizer_args"])
    for key in ("learning_rate", "optimizer_args"):
        for table in [table for table in tables(data) if key in table] or [home]:
            table[key] = values[key]
    for table in tables(data):
        table.update({switch: False for switch in _OLD_SWITCHES if table.get(switch)})  # they clash with a type
    if own_rates := [
        key for key in ("unet_lr", "text_encoder_lr") if _get(data, key) not in (None, values["learning_rate"])
    ]:
        sentences.append(f"The file's {' and '.join(own_rates)} are kept, and kohya puts them before learning_rate.")
    return sentences
