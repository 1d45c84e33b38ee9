"""A config that names an optimizer class and gives it arguments, as every trainer's but OneTrainer's does."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, NoReturn

from stepforge.documents.changes import ABSENT
from stepforge.errors import ConfigError, nearest
from stepforge.hosts.common.optimizer_class import OptimizerClass
from stepforge.hosts.common.trainer_file import (
    RATE,
    USE_LIBRARY,
    Reading,
    Request,
    TrainerFile,
    ask_for_library,
    in_file,
)
from stepforge.notices import note, silenced
from stepforge.options.spellings import BACK_ENDS
from stepforge.registry import Entry


class ClassFile(TrainerFile):
    @abstractmethod
    def name(self) -> str:
        """The optimizer's, or the one that the trainer takes when the file has none."""

    @abstractmethod
    def set_name(self, name: str) -> None: ...

    @abstractmethod
    def find(self, name: str) -> OptimizerClass:
        """Raises `ConfigError` if no entry stands for it."""

    @abstractmethod
    def names_for(self, entry: Entry) -> list[str]:
        """Those by which the trainer builds the entry's algorithm, the best first."""

    @abstractmethod
    def arguments(self) -> dict[str, Any]: ...

    @abstractmethod
    def set_arguments(self, changes: Mapping[str, Any]) -> None:
        """`ABSENT` removes one."""

    @abstractmethod
    def where(self, argument: str) -> str: ...

    def adjust(self, settings: dict[str, Any], sources: dict[str, str]) -> None:
        """Do to the settings what the trainer does between the file and the class."""

    def carries_elsewhere(self, name: str, setting: str) -> bool:
        """Whether a key outside the arguments gives the class of that name the setting."""
        return False

    def write_elsewhere(self, request: Request) -> Mapping[str, Any]:
        """Write those keys, and mend the ones that would clash. Returns the settings for the arguments to give."""
        return request.settings

    def entry(self) -> Entry:
        return self.find(self.name()).entry

    def read(self) -> Reading:
        name = self.name()
        built = self.find(name)
        if built.remark:
            note(f"{name} is read as {built.entry_name}. {built.remark}")
        settings, sources = built.bare_settings(), dict.fromkeys([*built.takes, *built.defaults], self.by_default)
        sources |= dict.fromkeys(built.forced, f"set by {self.title}")
        del settings[RATE]
        for setting, (value, argument) in built.read(self.arguments(), name).items():
            if setting == RATE:
                note(f"The rate is the file's own, and not the {value} in {self.where(argument)}.")
            else:
                settings[setting], sources[setting] = value, in_file(self.where(argument))
        if built.is_library:
            ask_for_library(built.entry, settings, sources)
        self.adjust(settings, sources)
        return self.reading(built.entry, settings, sources)

    def write_optimizer(self, request: Request) -> list[str]:
        old_name, old_arguments = None, self.arguments()
        with suppress(ConfigError):
            old_name = self.name()
        names = [*([old_name] if old_name and not request.is_switch else []), *self.names_for(request.entry)]
        if not names:
            raise ConfigError(f"{self.title} has no optimizer that is {request.entry.name}, so it was left as it is.")
        with silenced():
            fitting = [name for name in names if request.wants_library in (None, self.find(name).is_library)]
            name = min(fitting or names, key=lambda name: len(self._missing(name, request)))
            built, missing = self.find(name), self._missing(name, request) + [USE_LIBRARY] * (not fitting)
        if name != old_name or not self.document.data:
            self.set_name(name)
        settings, bare = self.write_elsewhere(request), built.bare_settings()
        is_new_class = request.is_switch or name != old_name
        touched = {*settings} if is_new_class else {*request.changed} & {*built.takes}
        if "kahan_sum" not in request.required or "master_weights" in missing:
            touched -= {"kahan_sum"}  # a class that keeps small updates by default goes on so
            self.derived |= {"kahan_sum"}
        # A library's own default for these may not be the entry's.
        stated = {*request.entry.for_library} & {*request.required} & {*BACK_ENDS}
        touched |= stated & {*built.takes} if request.wants_library else set()
        given = {key: built.given_by(str(key), value) for key, value in old_arguments.items()}
        changes = {key: ABSENT for key in old_arguments if is_new_class or touched & given[key]}
        if not is_new_class:  # a tuple is removed whole, so all that it gave is written again
            touched |= {each for key in changes for each in given[key]} & {*built.takes}
        for key in built.arguments:
            held = built.settings_in(key)
            is_needed = any(settings[each] != bare[each] for each in held)
            is_kept = (key in changes or key in stated) and any(each in request.required for each in held)
            if (
                touched & {*held}
                and (is_needed or is_kept)
                and all(built.carries(each, settings[each]) for each in held)
            ):
                changes[key] = built.argument(key, settings)
        if changes:
            self.set_arguments(changes)
        return [setting for setting in missing if setting not in built.forced]

    def _missing(self, name: str, request: Request) -> list[str]:
        """Another class of the same algorithm must also keep what the present one does by default."""
        built = self.find(name)
        bare = built.bare_settings()
        # Kahan summation takes the place of the rounding that a class has by default.
        replaced = {"stochastic_rounding"} - {*request.required} if "kahan_sum" in request.changed else set()
        return [
            setting
            for setting, value in request.settings.items()
            if setting not in (RATE, USE_LIBRARY, *replaced)
            and (setting in request.required or not request.is_switch)
            and value != bare[setting]
            and not (built.carries(setting, value) or self.carries_elsewhere(name, setting))
            and (setting in request.changed or name != self.name())
        ]


def as_name(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be text, not {value!r}.")
    return value.strip()


def refuse_name(name: str, known: Iterable[str], *, lacking: Iterable[str] = ()) -> NoReturn:
    """`lacking` are the trainer's names for algorithms that have no entry."""
    if name.casefold().startswith(tuple(lacking)):
        raise ConfigError(f"There is no optimizer {name!r} in stepforge, and no other is put in its place.")
    raise ConfigError(f"There is no optimizer {name!r}. {nearest(name, known)}")


def apply_changes(table: MutableMapping[str, Any], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if value is ABSENT:
            table.pop(key, None)
        else:
            table[key] = value
