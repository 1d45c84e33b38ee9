"""The names and arguments by which a trainer's config has `stepforge.Optimizer` build an entry or a preset."""

from collections.abc import Iterable, Mapping
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.options.auxiliary import NESTED, flattened
from stepforge.registry import Entry
from stepforge.trainer_files.common.optimizer_class import Given, LooksOff, OptimizerClass
from stepforge.trainer_files.common.trainer_file import RATE, LoadPreset, defaults_of
from stepforge.utils.commands import own_command

CLASS_PATH, PLAIN, PREFIX = "stepforge.Optimizer", "stepforge", "stepforge-"
PRESET, ENTRY = SELECTORS = ("preset", "optimizer")
FUSED = "fused_back_pass"  # only a trainer's own key can switch it on
_BETAS = ("beta1", "beta2")


def is_ours(name: str) -> bool:
    """Whether the name stands for `stepforge.Optimizer`."""
    return name.casefold() in (CLASS_PATH.casefold(), PLAIN) or name.casefold().startswith(PREFIX)


def name_of(entry: Entry) -> str:
    """The entry's name in a trainer's config. The prefix keeps trainers from matching it to one of their own."""
    return PREFIX + entry.name.casefold()


def with_selector(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for `stepforge.Optimizer`, with the preset that a name such as "stepforge-adamw" selects."""
    if not name.casefold().startswith(PREFIX):
        return dict(arguments)
    if given := [key for key in SELECTORS if key in arguments]:
        raise ConfigError(f"{name} already says what to build. To choose with {given[0]}, name {PLAIN} instead.")
    return {PRESET: name[len(PREFIX) :], **arguments}


def selected(arguments: Mapping[str, Any], load_preset: LoadPreset) -> OptimizerConfig:
    """The config that the `preset` or `optimizer` argument selects."""
    preset, entry = (arguments.get(key) for key in SELECTORS)
    if (preset is None) == (entry is None):
        raise ConfigError(
            f"{CLASS_PATH} needs either {PRESET}, such as 'lora-adamw', or {ENTRY}, such as 'PRODIGY_ADV', and not "
            f"both. `{own_command('list')}` has the names."
        )
    return OptimizerConfig(entry) if entry is not None else load_preset(str(preset))


class OwnClass(OptimizerClass):
    """`stepforge.Optimizer` as a class in a trainer's file. It takes every setting as an argument."""

    @classmethod
    def of(cls, config: OptimizerConfig) -> "OwnClass":
        """The class with a config's settings as its defaults."""
        return cls._with_defaults(config.optimizer, config.settings(), config.named_settings())

    @classmethod
    def of_entry(cls, entry: Entry) -> "OwnClass":
        return cls._with_defaults(entry.name, defaults_of(entry), ())

    @classmethod
    def _with_defaults(cls, entry_name: str, settings: Mapping[str, Any], named: Iterable[str]) -> "OwnClass":
        paired = _BETAS if settings.keys() >= {*_BETAS} else ()
        arguments: dict[str, str | tuple[str, ...]] = {"betas": paired} if paired else {}
        others = (RATE, *paired, FUSED)
        arguments |= {name: name for name in settings if name not in others}
        return cls(entry_name, arguments, {name: settings[name] for name in named}, rate=settings[RATE], is_ours=True)

    def interpret(self, arguments: Mapping[Any, Any], name: str) -> Given:
        self.configured(arguments)  # raises for an unknown argument, which would otherwise only get a warning
        return super().interpret(_settings_only(arguments), name)

    def configured(self, arguments: Mapping[Any, Any]) -> OptimizerConfig:
        """The config that the class builds for these arguments."""
        given: dict[str, Any] = {}
        for key, value in _settings_only(arguments).items():
            for setting, each in self._split(str(key), value).items():
                if given.setdefault(setting, each) != each:
                    raise ConfigError(f"{setting} is given twice, as {given[setting]!r} and as {each!r}.")
        return OptimizerConfig.from_settings(self.entry_name, {**self.defaults, **given})

    def _split(self, key: str, value: Any) -> dict[str, Any]:
        """Also accepts a word for null, which TOML lacks, and tells a list of texts from a text with commas."""
        if key == NESTED and isinstance(value, Mapping):
            return flattened({key: value})
        value = list(value) if isinstance(value, tuple) else value
        option = self.entry.options.get(key)
        is_word = option is not None and str(value).casefold() in (*option.words, *option.choices)
        if isinstance(value, str) and value.casefold() in ("none", "null") and not is_word:
            value = None
        elif option is not None and option.type is list and isinstance(value, str):
            value = [item.strip() for item in value.split(",")]
        elif option is not None and option.type is str and isinstance(value, list):
            value = ",".join(map(str, value))
        return super()._split(key, value)


def _settings_only(arguments: Mapping[Any, Any]) -> dict[Any, Any]:
    settings = {key: value for key, value in arguments.items() if key not in SELECTORS}
    return {key: value.meant if isinstance(value, LooksOff) else value for key, value in settings.items()}
