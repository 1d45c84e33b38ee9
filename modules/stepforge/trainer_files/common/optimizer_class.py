"""An optimizer class that a trainer builds, in terms of the entry that stands for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepforge import registry
from stepforge.config import OLD_NAMES
from stepforge.errors import ConfigError
from stepforge.interop.library_class import LibraryClass
from stepforge.notices import note, warn
from stepforge.options.arguments import PAIRS
from stepforge.options.auxiliary import flat_name
from stepforge.options.best import BEST_DEFAULTS
from stepforge.options.defaults import NEW_DEFAULTS
from stepforge.options.option import AUTO, looks_off
from stepforge.registry import Entry
from stepforge.trainer_files.common.trainer_file import about_unknown, defaults_of

_TUPLES = {
    **PAIRS,
    "betas": ("beta1", "beta2", "beta3"),
    "eps": ("eps", "eps2"),
}
_BACK_ENDS = ("foreach", "fused", "triton", "use_triton", "capturable", "differentiable")


class LooksOff(NamedTuple):
    """A value such as "false" in quotes, which Python takes for true. `written` is how the file has it."""

    meant: str
    written: str


class Given(NamedTuple):
    """The result of interpreting a file's arguments."""

    settings: dict[str, tuple[Any, str]]  # each with the argument that gives it
    lacking: list[str]  # a sentence for each argument that the entry cannot follow
    slips: list[str]  # a sentence for each argument that does not do what it seems to
    notes: list[str]


@dataclass(frozen=True)
class OptimizerClass(LibraryClass):
    """A class as one trainer builds it. It reads that trainer's arguments as settings, and writes them back."""

    is_library: bool = False  # it is the class that `use_library` asks for
    is_ours: bool = False
    is_taken_over: bool = False  # `attach --all` has our core run it

    @staticmethod
    def from_library(described: LibraryClass) -> "OptimizerClass":
        return OptimizerClass(**vars(described))

    @property
    def entry(self) -> Entry:
        return registry.get(self.entry_name)

    @property
    def takes(self) -> list[str]:
        """The settings that the class's arguments can change."""
        fixed = {*self.forced, *self.ignored}
        return [name for key in self.arguments for name in self.settings_in(key) if name not in fixed]

    def bare_settings(self) -> dict[str, Any]:
        """The settings that the class runs with when it is given no argument."""
        usual = defaults_of(self.entry)
        lacking = [name for name in NEW_DEFAULTS if name in usual and not (self.is_ours or name in self.arguments)]
        return {**usual, **dict.fromkeys(lacking, False), **self.defaults, **self.forced, **self.ignored}

    def settings_in(self, key: str) -> tuple[str, ...]:
        """The settings that an argument holds. Any name of a setting is accepted, as versions of a class differ."""
        names = self.arguments.get(key) or _TUPLES.get(key) or self.entry.aliases.get(key) or OLD_NAMES.get(key, key)
        return names if isinstance(names, tuple) else (flat_name(names),)

    def given_by(self, key: str, value: Any) -> set[str]:
        """The settings that an argument gives with this value. A tuple may be longer than the class's usual one."""
        return {*self.settings_in(key), *(_TUPLES.get(key, ())[: len(value)] if isinstance(value, list) else ())}

    def read(self, arguments: Mapping[Any, Any], name: str) -> dict[str, tuple[Any, str]]:
        """As `interpret`, but reports the problems to the user and returns only the settings."""
        given = self.interpret(arguments, name)
        for sentence in (*given.lacking, *given.slips):
            warn(sentence)
        for sentence in given.notes:
            note(sentence)
        return given.settings

    def interpret(self, arguments: Mapping[Any, Any], name: str) -> Given:
        """Turn arguments into settings, without reporting anything. `name` is the file's name for the class."""
        known, given = defaults_of(self.entry), Given({}, [], [], [])
        unknown, back_ends = list[str](), list[str]()
        for key, written in ((str(key), value) for key, value in arguments.items()):
            value = self._as_taken(key, written, given) if isinstance(written, LooksOff) else written
            if key in self.usual:
                if not is_alike(value, usual := self.usual[key]):
                    given.lacking.append(f"{self.entry_name} has nothing like {key}={value}, and runs as with {usual}.")
                continue
            for setting, each in self._split(key, value).items():
                if setting in self.forced and not is_alike(each, forced := self.forced[setting]):
                    given.lacking.append(f"The trainer sets {setting}={forced} for {name} itself, and refuses another.")
                elif setting in self.ignored:
                    if not is_alike(each, acting := self.ignored[setting]):
                        given.notes.append(f"{name} does nothing with {key}={each}, so it is read as {acting}.")
                elif setting in known:
                    if first := given.settings.get(setting):
                        given.lacking.append(
                            f"{setting} is given twice, by {first[1]} and by {key}. The second is read."
                        )
                    given.settings[setting] = (each, key)
                elif setting not in self.unused:
                    (back_ends if key in (*_BACK_ENDS, *self.entry.backend_keys) else unknown).append(setting)
        given.lacking.extend(about_unknown(unknown, self.entry_name, [*self.arguments, *BEST_DEFAULTS]))
        if back_ends:
            given.notes.append(f"These only choose a back end of {name}, and are left out: {', '.join(back_ends)}.")
        return given

    def _as_taken(self, key: str, value: LooksOff, given: Given) -> Any:
        """The value that the class sees for a text such as "false". Ours convert it, and others take it for true."""
        usual = self.usual.get(key, defaults_of(self.entry).get(self.settings_in(key)[0]))
        if self.is_ours or not isinstance(usual, bool):
            return value.meant
        cause = "because of the comma after it" if value.written.endswith(",") else "as it is a text"
        given.slips.append(f"The trainer takes {key}={value.written} for true, {cause}. That may be a slip.")
        return True

    def argument(self, key: str, settings: Mapping[str, Any]) -> Any:
        """The value of an argument that gives these settings."""
        names = self.arguments[key]
        if isinstance(names, tuple):
            return [settings[name] for name in names]
        theirs = (theirs for theirs, ours in self.values.get(key, {}).items() if ours == settings[names])
        return next(theirs, settings[names])

    def carries(self, setting: str, value: Any) -> bool:
        """Whether one of the class's arguments can give the setting this value."""
        words = next((self.values[key] for key in self.values if self.arguments[key] == setting), None)
        is_named = words is None or isinstance(value, float) or value in words.values()
        return setting in self.takes and is_named and (self.is_ours or (setting, value) != ("compile", AUTO))

    def _split(self, key: str, value: Any) -> dict[str, Any]:
        names = self.settings_in(key)
        if key == "eps":  # a pair for Adafactor and CAME, and one number for the rest
            names = _TUPLES[key] if isinstance(value, list) else ("eps",)
        if len(names) == 1:
            ours = (ours for theirs, ours in self.values.get(key, {}).items() if is_alike(value, theirs))
            return {names[0]: next(ours, value)}
        names = _TUPLES.get(key, names)
        if not isinstance(value, list) or not 2 <= len(value) <= len(names):
            raise ConfigError(f"{key} must be {'two or three' if names[2:] else 'two'} numbers, not {value!r}.")
        return dict(zip(names, value, strict=False))


def with_texts_marked(arguments: Mapping[Any, Any]) -> dict[Any, Any]:
    """Mark texts such as "false" as `LooksOff`, for a trainer that passes values to the class unconverted."""
    return {
        key: LooksOff(value.strip(), repr(value)) if isinstance(value, str) and looks_off(value) else value
        for key, value in arguments.items()
    }


def is_alike(value: Any, wanted: Any) -> bool:
    """Whether two values are equal as numbers, or else as texts in any letter case."""
    try:
        return float(value) == float(wanted)
    except (TypeError, ValueError):
        return str(value).casefold() == str(wanted).casefold()
