"""A config that names an optimizer class and gives it arguments, as every trainer's but OneTrainer's does."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from stepforge import registry
from stepforge.config import OptimizerConfig
from stepforge.documents.changes import ABSENT
from stepforge.errors import ConfigError, nearest
from stepforge.hosts.common import own_names
from stepforge.hosts.common.optimizer_class import OptimizerClass
from stepforge.hosts.common.own_names import OwnClass
from stepforge.hosts.common.trainer_file import (
    FROM_PRESET,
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

_ROUNDING = "stochastic_rounding"
_SPLIT = "MuonWithAuxAdam"  # without it Muon would train every matrix, which nobody means by its name alone


class _Choice(NamedTuple):
    name: str
    built: OptimizerClass
    is_present: bool = False
    selectors: Mapping[str, Any] = {}


class ClassFile(TrainerFile):
    host: str  # as `stepforge attach` names it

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

    def own_name(self, entry: Entry) -> tuple[str, dict[str, Any]]:
        """The name and the arguments by which the trainer has `stepforge.Optimizer` build the entry."""
        return own_names.name_of(entry), {}

    def needs_hook(self, name: str, settings: Mapping[str, Any]) -> bool:
        """Whether the trainer runs these settings under that name only with stepforge attached."""
        return own_names.is_ours(name)

    @property
    def is_ours(self) -> bool:
        return own_names.is_ours(self.name())

    def built(self) -> OptimizerClass:
        """The class that the file names."""
        if not self.is_ours:
            return self.find(self.name())
        arguments = own_names.with_selector(self.name(), self.arguments())
        return OwnClass.of(own_names.selected(arguments, self.load_preset))

    def entry(self) -> Entry:
        return self.built().entry

    def read(self) -> Reading:
        name, built = self.name(), self.built()
        if built.remark:
            note(f"{name} is read as {built.entry_name}. {built.remark}")
        settings, sources = built.bare_settings(), dict.fromkeys([*built.takes, *built.defaults], self.by_default)
        if self.is_ours:
            sources = dict.fromkeys(built.takes, "default") | dict.fromkeys(built.defaults, FROM_PRESET)
            if settings.get(own_names.FUSED):
                settings[own_names.FUSED], sources[own_names.FUSED] = False, f"left to {self.title}"
        sources |= dict.fromkeys(built.forced, f"set by {self.title}")
        del settings[RATE]
        sources.pop(RATE, None)
        for setting, (value, argument) in built.read(self.arguments(), name).items():
            if setting == RATE:
                note(f"The rate is the file's own, and not the {value} in {self.where(argument)}.")
            else:
                settings[setting], sources[setting] = value, in_file(self.where(argument))
        if built.is_library:
            ask_for_library(built.entry, settings, sources)
        self.adjust(settings, sources)
        return self.reading(built.entry, settings, sources)

    def write(self, request: Request) -> list[str]:
        clipped = self.counterparts()["clip_grad_norm"].is_on
        lost = super().write(request)
        if (clipping := self.counterparts()["clip_grad_norm"]).is_on and not clipped:
            self.warnings.append(f"{self.title} now clips gradients by its {clipping.key}, which it did not before.")
        rate, entry = request.settings[RATE], request.entry
        if self.is_ours and entry.learning_rate_free and not math.isclose(self.rates().effective, rate):
            self.rates().write(rate, finds_own=True, rescales=True)  # the trainer raised it only for its own
        if set(request.changed) - {RATE} and self.needs_hook(self.name(), {**request.settings, **dict.fromkeys(lost)}):
            note(f"{self.title} needs stepforge in its environment for this, and `stepforge attach {self.host}`.")
        return lost

    def write_optimizer(self, request: Request) -> list[str]:
        old_name, old_arguments = None, self.arguments()
        with suppress(ConfigError):
            old_name = self.name()
        with silenced():
            choice, missing = self._choose(request, None if request.is_switch else old_name)
        name, built = choice.name, choice.built
        if name != old_name or not self.document.data:
            self.set_name(name)
        if not choice.is_present and (choice.selectors or not old_arguments.keys().isdisjoint(own_names.SELECTORS)):
            self.set_arguments({**dict.fromkeys(own_names.SELECTORS, ABSENT), **choice.selectors})
        old_arguments = {key: value for key, value in old_arguments.items() if key not in own_names.SELECTORS}
        settings, bare = self.write_elsewhere(request), built.bare_settings()
        self.derived |= _eager_anyway(built, request)
        is_new_class = not choice.is_present
        touched = {*settings} if is_new_class else {*request.changed} & {*built.takes}
        moves_to_ours = isinstance(built, OwnClass) and not (request.is_switch or choice.is_present)
        if ("kahan_sum" not in request.required and not moves_to_ours) or "master_weights" in missing:
            touched -= {"kahan_sum"}  # a class that keeps small updates by default goes on so
            self.derived |= {"kahan_sum"}
        elif not request.is_switch and {"kahan_sum", "master_weights"} <= {*request.changed}:
            self.warnings += ["master_weights takes the place of kahan_sum."] * bool(settings["master_weights"])
        if built.is_ours and is_new_class and not (settings.get(_ROUNDING, True) or _ROUNDING in request.required):
            touched -= {_ROUNDING}  # the old class could not, which was nobody's choice
            self.warnings.append(f"{_ROUNDING} is now on, as {name} has it and {old_name} did not.")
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

    def _choose(self, request: Request, present: str | None) -> tuple[_Choice, list[str]]:
        """The earliest class that leaves out the least, and what it leaves out. Ours needs no other, so it is last."""
        choices = [_Choice(present, self.built(), is_present=True)] if present else []
        choices += [_Choice(name, self.find(name)) for name in self.names_for(request.entry)]
        own_name, selectors = self.own_name(request.entry)
        choices += [_Choice(own_name, OwnClass.of(OptimizerConfig(request.entry.name)), selectors=selectors)]
        if objections := request.entry.objections(request.settings):  # a library's class just goes without these
            choices = [each for each in choices if not isinstance(each.built, OwnClass)]
        if not choices:
            raise ConfigError(f"it was left as it is, because {objections[0]}")
        wanted = request.wants_library
        fitting = [e for e in choices if isinstance(e.built, OwnClass) or wanted in (None, e.built.is_library)]
        scored = [(each, self._missing(each, request) + [USE_LIBRARY] * (not fitting)) for each in fitting or choices]
        return min(scored, key=lambda pair: (len(pair[1]), self._adds_hook(pair[0], request)))

    def _adds_hook(self, choice: _Choice, request: Request) -> bool:
        return not choice.is_present and self.needs_hook(choice.name, request.settings)

    def _missing(self, choice: _Choice, request: Request) -> list[str]:
        """Another class of the same algorithm must also keep what the present one does by default."""
        name, built = choice.name, choice.built
        bare = built.bare_settings() | ({own_names.FUSED: False} if isinstance(built, OwnClass) else {})
        # Kahan summation takes the place of the rounding that a class has by default.
        replaced = {_ROUNDING} - {*request.required} if "kahan_sum" in request.changed else set()
        return [
            setting
            for setting, value in request.settings.items()
            if setting not in (RATE, USE_LIBRARY, *replaced, *_eager_anyway(built, request))
            and (setting in (*request.required, _SPLIT) or not request.is_switch)
            and value != bare[setting]
            and not (built.carries(setting, value) or self.carries_elsewhere(name, setting))
            and (setting in request.changed or not choice.is_present)
        ]


def _eager_anyway(built: OptimizerClass, request: Request) -> set[str]:
    """A class that has no switch for compiling already does as `compile=false` asks."""
    return {"compile"} if request.settings.get("compile") is False and "compile" not in built.takes else set()


def as_name(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be text, not {value!r}.")
    return value.strip()


def refuse_name(name: str, known: Iterable[str], *, lacking: Iterable[str] = ()) -> NoReturn:
    """`lacking` are the trainer's names for algorithms that have no entry."""
    if name.casefold().startswith(tuple(lacking)):
        raise ConfigError(f"There is no optimizer {name!r} in stepforge, and no other is put in its place.")
    if registry.has(name):
        raise ConfigError(f"The trainer has no {name}. For stepforge's, write {own_names.name_of(registry.get(name))}.")
    raise ConfigError(f"There is no optimizer {name!r}. {nearest(name, known)}")


def apply_changes(table: MutableMapping[str, Any], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if value is ABSENT:
            table.pop(key, None)
        else:
            table[key] = value
