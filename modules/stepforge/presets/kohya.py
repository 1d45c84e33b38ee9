"""Reads and writes the optimizer in a config of kohya's scripts, their GUI, or musubi-tuner."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from stepforge.config import OLD_NAMES, OptimizerConfig
from stepforge.errors import ConfigError, nearest
from stepforge.notices import note, silenced, warn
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
_FUSED = "fused_backward_pass"  # their scripts allow it with their own Adafactor alone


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


def _class_named(data: Mapping[str, Any]) -> str:
    old = [name for switch, name in _OLD_SWITCHES.items() if _get(data, switch) is True]
    named = _get(data, "optimizer_type") or _get(data, "optimizer") or next(iter(old), "AdamW")
    if not isinstance(named, str):
        raise ConfigError(f"optimizer_type must be text, not {named!r}.")
    return named


def read(data: Mapping[str, Any]) -> OptimizerConfig:
    entry, implied = kohya_names.find(_class_named(data))
    settings = {**implied, **_settings(entry, optimizer_args.parse(_get(data, "optimizer_args")))}
    if _get(data, _FUSED) is True and "fused_back_pass" in entry.options:
        settings["fused_back_pass"] = True
    rates = {
        key: OPTIONS["learning_rate"].check(rate, key)
        for key in ("learning_rate", "unet_lr")
        if (rate := _get(data, key)) is not None
    }
    if rates:
        in_arguments, settings["learning_rate"] = settings.get("learning_rate"), next(filter(None, rates.values()), 0.0)
        if in_arguments not in (None, settings["learning_rate"]):
            note(f"The rate is the file's own, and not the {in_arguments} in optimizer_args.")
        if rates.get("unet_lr") and rates["unet_lr"] != settings["learning_rate"]:
            note(f"The rate is learning_rate. kohya would train the UNet at unet_lr, {rates['unet_lr']:g}.")
    omitted = {
        key: value for key, value in kohya_names.CLASS_DEFAULTS.get(entry.name, {}).items() if key not in settings
    }
    if omitted:
        theirs = " ".join(f"{key}={value}" for key, value in omitted.items())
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
    names = _names_in(data)
    before = {str(table[key]) for table, key in names if table[key]} - {values["optimizer_type"]}
    for table, key in names or [(data, "optimizer" if for_gui else "optimizer_type")]:
        table[key] = values["optimizer_type"]
    arguments = " ".join(values["optimizer_args"])
    rate_sentences = _write_rate(data, values["learning_rate"])
    _set(data, "optimizer_args", arguments if for_gui else values["optimizer_args"])
    for table in tables(data):
        table.update({switch: False for switch in _OLD_SWITCHES if table.get(switch)})  # they clash with a type
    if before:
        package = values["optimizer_type"].partition(".")[0]
        note(
            f"{values['optimizer_type']} replaces {' and '.join(sorted(before))}, with {arguments or 'no arguments'}. "
            f"kohya's environment needs {package}."
        )
    if _get(data, _FUSED) is True:
        sentences.append(f"Switch the file's {_FUSED} off: kohya refuses it with any class but its own Adafactor.")
    return sentences + rate_sentences


def write_edits(config: OptimizerConfig, data: MutableMapping[str, Any], *, for_gui: bool) -> list[str]:
    """As `write`, unless `config` is what the file reads as, but for the rate. Then its class and arguments stay."""
    try:
        with silenced():
            before = read(data)
    except ConfigError:
        return write(config, data, for_gui=for_gui)
    old, new = before.settings(), config.settings()
    old_rate, new_rate = old.pop("learning_rate"), new.pop("learning_rate")
    if (before.optimizer, old) == (config.optimizer, new):
        return [] if old_rate == new_rate else _write_rate(data, new_rate)
    return write(config, data, for_gui=for_gui)


def _names_in(data: Any) -> list[tuple[Any, str]]:
    keys = ("optimizer_type", "optimizer")
    return [(table, key) for table in tables(data) for key in keys if isinstance(table.get(key), str)]


def _set(data: Any, key: str, value: Any) -> None:
    home = next((table for table, _ in _names_in(data)), data)
    for table in [table for table in tables(data) if key in table] or [home]:
        table[key] = value


def _write_rate(data: Any, rate: float) -> list[str]:
    _set(data, "learning_rate", rate)
    own = [key for key in ("unet_lr", "text_encoder_lr") if _get(data, key) not in (None, rate)]
    return [f"The file's {' and '.join(own)} are kept, and kohya puts them before learning_rate."] if own else []
