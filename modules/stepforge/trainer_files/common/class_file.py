"""The base for configs that name an optimizer class and give it arguments, as all but OneTrainer's do."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from stepforge import registry
from stepforge.errors import ConfigError, nearest
from stepforge.interop.library_class import BACK_ENDS, StateType
from stepforge.notices import note, silenced, warn
from stepforge.options import OPTIONS
from stepforge.options.best import BEST_DEFAULTS, split_best
from stepforge.registry import Entry, library_choice
from stepforge.registry.library_choice import outside_core
from stepforge.trainer_files.common import own_names
from stepforge.trainer_files.common.choosing import Choice, best_choice, eager_anyway
from stepforge.trainer_files.common.optimizer_class import LooksOff, OptimizerClass
from stepforge.trainer_files.common.own_names import SELECTORS, OwnClass
from stepforge.trainer_files.common.takeover import Takeover
from stepforge.trainer_files.common.trainer_file import (
    FROM_PRESET,
    FROM_TAKEOVER,
    RATE,
    Reading,
    Request,
    Source,
    TrainerFile,
    ask_for_library,
    in_file,
    set_by,
)
from stepforge.trainer_files.documents.changes import ABSENT

_ROUNDING, _DECAY = "stochastic_rounding", "weight_decay"
NO_VALIDATION = "has no validation, and keep_best needs a loss on held-out images"


class ClassFile(TrainerFile):
    """Reads and edits the class and its arguments. A subclass says where its trainer keeps them."""

    takeover: ClassVar[Takeover]
    validates: ClassVar[bool] = True  # the trainer can hold images out, as `keep_best` needs
    _takeover_objection: str | None = None  # set with `built`, if a takeover was wanted and refused

    @abstractmethod
    def name(self) -> str:
        """The optimizer's name in the file, or the trainer's default if the file has none."""

    @abstractmethod
    def set_name(self, name: str) -> None: ...

    @abstractmethod
    def find(self, name: str) -> OptimizerClass:
        """The class that the trainer builds for a name. Raises `ConfigError` if no entry stands for it."""

    @abstractmethod
    def names_for(self, entry: Entry) -> list[str]:
        """The trainer's names for the entry's algorithm, the best first."""

    @abstractmethod
    def all_arguments(self) -> dict[str, Any]:
        """The optimizer's arguments in the file, with the settings of `keep_best` that sit among them."""

    @abstractmethod
    def set_arguments(self, changes: Mapping[str, Any]) -> None:
        """Change the file's arguments. A value of `ABSENT` removes one."""

    @abstractmethod
    def where(self, argument: str) -> str:
        """The key that holds an argument, for messages."""

    def key(self, name: str) -> Any:
        """The value of one of the trainer's keys, for the takeover's objection."""

    def saves_average(self, name: str, built: OptimizerClass) -> bool:
        """Whether that class's averaged weights reach the saved model, or else the run is refused."""
        return isinstance(built, OwnClass)

    def adjust(self, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        """Apply the changes that the trainer makes to the file's values before it builds the class."""

    def has_key_for(self, name: str, setting: str) -> bool:
        """Whether a key outside the arguments gives this setting to the class of that name."""
        return False

    def edit_other_keys(self, request: Request) -> Mapping[str, Any]:
        """Edit the keys outside the arguments. Returns the settings that the arguments are to give."""
        return request.settings

    def own_name(self, entry: Entry) -> tuple[str, dict[str, Any]]:
        """The name and the arguments by which the trainer has `stepforge.Optimizer` build the entry."""
        return own_names.name_of(entry), {}

    def needs_hook(self, name: str, entry: Entry, settings: Mapping[str, Any]) -> bool:
        """Whether the trainer runs these settings under that name only with stepforge attached."""
        return own_names.is_ours(name)

    @property
    def is_ours(self) -> bool:
        """Whether the file names `stepforge.Optimizer`, by any of its names."""
        return own_names.is_ours(self.name())

    def arguments(self) -> dict[str, Any]:
        """The arguments that reach the class."""
        return split_best(self.all_arguments())[1]

    def best_settings(self) -> dict[str, Any]:
        """Those of `keep_best` that the file gives. The plugin takes them out, so they go with any class."""
        return best_among(self.all_arguments())

    @cached_property
    def built(self) -> OptimizerClass:
        """The class that the file names, as the trainer runs it. An edit replaces it with the class that it chose."""
        name = self.name()
        if self.is_ours:
            return OwnClass.of(own_names.selected(own_names.with_selector(name, self.arguments()), self.load_preset))
        built = self.find(name)
        if self.wants_takeover(name):
            config, self._takeover_objection = self.takeover.decide(name, built, self.arguments(), self.key)
            if config is not None:
                return self.takeover.on_core(built)
        return built

    def wants_takeover(self, name: str) -> bool:
        """Whether the class of that name is taken over, provided that our core can follow its arguments."""
        return self.takeover.is_requested(name, takes_all=self.takes_all)

    def entry(self) -> Entry:
        return self.built.entry

    def runner(self, entry: Entry, settings: Mapping[str, Any]) -> str:
        name, built = self.name(), self.built
        if built.is_taken_over:
            return f"{self.title} is attached here with --all, so it runs {name} on stepforge's core."
        if not built.is_ours:
            why = f" It is not taken over. {self._takeover_objection}" if self._takeover_objection else ""
            return f"{self.title} runs its own {name}.{why}"
        if self.needs_hook(name, entry, settings) and not self.is_attached:
            return f"{self.title} runs {name}, once {self.attach_command} has been run."
        return f"{self.title} runs {name}."

    def salvaged(self) -> dict[str, Any]:
        with suppress(ConfigError):
            arguments = self.arguments()
            if dropped := [str(key) for key in arguments if key not in (_DECAY, *SELECTORS)]:
                self.warnings.append(f"The arguments of the old optimizer are removed: {', '.join(dropped[:10])}.")
            return {_DECAY: OPTIONS[_DECAY].check(arguments[_DECAY])} if _DECAY in arguments else {}
        return {}

    def rate_is_only_a_start(self) -> bool:
        with suppress(ConfigError):
            return self.name().casefold().startswith("automagic")
        return False

    def runs_on_core(self, entry: Entry) -> bool:
        return self.built.is_ours or self.built.is_taken_over

    def compensates(self) -> bool:
        return self.built.compensates

    def state_type(self) -> StateType | None:
        return None if self.built.is_taken_over else self.built.state_type

    def read(self) -> Reading:
        name, built = self.name(), self.built
        if built.remark:
            note(f"{name} is read as {built.entry_name}. {built.remark}")
        settings, sources = built.bare_settings(), dict.fromkeys([*built.takes, *built.defaults], self.by_default)
        if self.is_ours:
            sources = dict.fromkeys(built.takes, Source("default")) | dict.fromkeys(built.defaults, FROM_PRESET)
            if settings.get(own_names.FUSED):
                settings[own_names.FUSED], sources[own_names.FUSED] = False, Source(f"left to {self.title}")
        sources |= dict.fromkeys(built.forced, set_by(self.title))
        sources |= dict.fromkeys(built.ignored, Source(f"{name} does not act on it"))
        if built.is_taken_over:
            sources |= dict.fromkeys(self.takeover.settings_for(built.entry_name), FROM_TAKEOVER)
        del settings[RATE]
        sources.pop(RATE, None)
        for setting, (value, argument) in built.read(self.arguments(), name).items():
            if setting == RATE:
                note(f"The rate is the file's own, and not the {value} in {self.where(argument)}.")
            else:
                settings[setting], sources[setting] = value, in_file(self.where(argument))
        for setting, value in (best := self.best_settings()).items():
            settings[setting], sources[setting] = value, in_file(self.where(setting))
        if built.is_library:
            ask_for_library(built.entry, settings, sources)
        self.adjust(settings, sources)
        reading = self.reading(built.entry, settings, sources)
        if self._loses_average(name, built, reading.settings):
            self._tell_of_lost_average(name, built)
        if (needy := ["keep_best"] if settings["keep_best"] else [*best]) and self.validates and not self.is_attached:
            return replace(reading, runner=f"{reading.runner} {needy[0]} needs {self.attach_command}.")
        return reading

    def _loses_average(self, name: str, built: OptimizerClass, settings: Mapping[str, Any]) -> bool:
        own = {**settings, "ema_decay": 0} if self.has_key_for(name, "ema_decay") else settings
        return built.entry.keeps_average(own) and not self.saves_average(name, built)

    def _tell_of_lost_average(self, name: str, built: OptimizerClass) -> None:
        if not built.is_ours:
            ours, arguments = self.own_name(built.entry)
            cure = " with ".join([ours, *(f"{key}={value!r}" for key, value in arguments.items())])
            warn(f"{self.title} saves this model without the averaged weights of {name}. Attach it, and name {cure}.")
        elif not self.is_attached:
            note(f"The averaged weights of {name} reach no saved model until you run {self.attach_command}.")

    def edit(self, request: Request) -> list[str]:
        """The settings of `keep_best` are written apart, so that they take no part in choosing the class."""
        rest = request.without(BEST_DEFAULTS)
        left_out = self._edit_class(rest) if rest.changed else []
        needs_hook = self._edit_best(request)
        if set(rest.changed) - {RATE}:
            needs_hook |= self.needs_hook(self.name(), rest.entry, {**rest.settings, **dict.fromkeys(left_out)})
        if needs_hook and not self.is_attached:
            note(f"{self.title} needs stepforge in its environment for this, and {self.attach_command}.")
        return left_out

    def _edit_best(self, request: Request) -> bool:
        """Returns whether a value was written. A default is removed, since an unattached trainer knows no such key."""
        bare = self.built.bare_settings() if self.is_ours else BEST_DEFAULTS  # ours may have a preset
        held = {**bare, **self.best_settings()}
        wanted = {name: request.settings[name] for name in BEST_DEFAULTS if name in request.required}
        changes = {name: ABSENT if new == bare[name] else new for name, new in wanted.items() if new != held[name]}
        is_written = any(value is not ABSENT for value in changes.values())
        if not self.validates and any(changes[name] not in (ABSENT, BEST_DEFAULTS[name]) for name in changes):
            raise ConfigError(f"it was left as it is, because {self.title} {NO_VALIDATION}.")
        if isinstance(every := changes.get("keep_best_every"), float) and every.is_integer():
            changes["keep_best_every"] = int(every)  # steps, and not a share of the run
        if changes:
            self.set_arguments(changes)
        return is_written

    def _edit_class(self, request: Request) -> list[str]:
        clipped = self.counterparts()["clip_grad_norm"].is_on
        left_out = super().edit(request)
        if (clipping := self.counterparts()["clip_grad_norm"]).is_on and not clipped:
            self.warnings.append(f"{self.title} now clips gradients by its {clipping.key}, which it did not before.")
        rate, entry = request.settings[RATE], request.entry
        rates = self.rates()
        if entry.options[RATE].is_active(request.settings) and not math.isclose(rates.effective, rate):
            if self.is_ours and entry.learning_rate_free:  # the trainer raised the rate only for its own class
                rates.set(rate, finds_own=True, rescales=True)
            elif not rates.main.is_in_file:  # the old class had another default
                rates.set(rate, finds_own=entry.learning_rate_free, rescales=False)
        return left_out

    def edit_optimizer(self, request: Request) -> list[str]:
        old_name, old_arguments = None, self.arguments()
        with suppress(ConfigError):
            old_name = self.name()
        with silenced():
            choice, missing = self._choose(request, None if request.is_switch else old_name)
        if not (request.is_switch or choice.is_present):
            self._refuse_to_drop_arguments(choice.name)
        if choice.name != old_name or not self.document.data:
            self.set_name(choice.name)
        if not choice.is_present and (choice.selectors or not old_arguments.keys().isdisjoint(SELECTORS)):
            self.set_arguments({**dict.fromkeys(SELECTORS, ABSENT), **choice.selectors})
        self.built = choice.built
        settings = self.edit_other_keys(request)
        self.derived |= eager_anyway(choice.built, request)
        touched = self._settings_to_write(choice, request, settings, missing, old_name)
        if changes := _argument_changes(choice, request, settings, touched, old_arguments):
            self.set_arguments(changes)
        return [setting for setting in missing if setting not in choice.built.forced]

    def _settings_to_write(
        self, choice: Choice, request: Request, settings: Mapping[str, Any], missing: list[str], old_name: str | None
    ) -> set[str]:
        """The changed settings, or all of them for a new class, without those that are left to the class's default."""
        touched = {*request.changed} & {*choice.built.takes} if choice.is_present else {*settings}
        is_moved = not (request.is_switch or choice.is_present)  # to another class of the same algorithm
        if ("kahan_sum" not in request.required and not is_moved) or "master_weights" in missing:
            touched -= {"kahan_sum"}  # a class that has it by default keeps it
            self.derived |= {"kahan_sum"}
        elif not request.is_switch and {"kahan_sum", "master_weights"} <= {*request.changed}:
            self.warnings += ["master_weights takes the place of kahan_sum."] * bool(settings["master_weights"])
        is_off_unasked = not settings.get(_ROUNDING, True) and _ROUNDING not in request.required
        if choice.built.is_ours and not choice.is_present and is_off_unasked:
            touched -= {_ROUNDING}  # it was off only because the old class lacks it
            sentence = f"{_ROUNDING} is now on, as {choice.name} has it and {old_name} did not."
            idle = request.entry.options[_ROUNDING].idle_because(settings)
            self.warnings.append(f"{sentence} It has no effect while {idle}." if idle else sentence)
        return touched

    def _refuse_to_drop_arguments(self, new_name: str) -> None:
        if lacking := self.built.interpret(self.arguments(), self.name()).lacking:
            raise ConfigError(
                f"it was left as it is, because this edit needs {new_name}, which would not run as {self.name()} "
                f"does. {lacking[0].strip()} Remove that argument first."
            )

    def _choose(self, request: Request, present: str | None) -> tuple[Choice, list[str]]:
        """Pick among the present class, the trainer's own and ours, preferring them in that order."""
        choices = [self._choice(present, self.built, request, is_present=True)] if present else []
        found = ((name, self.find(name)) for name in self.names_for(request.entry))
        choices += [self._choice(name, built, request) for name, built in found if built.is_faithful]
        name, selectors = self.own_name(request.entry)
        objections = library_choice.objections(request.entry, request.settings)
        if not objections:  # our class refuses such settings, where a library's leaves them out
            own = self._choice(name, OwnClass.of_entry(request.entry), request)
            choices.append(own._replace(selectors=selectors))
        if present and self.built.is_taken_over and not request.wants_library:  # an edit keeps it on the core
            choices = [each for each in choices if each.built.is_ours or each.built.is_taken_over]
        keeps_its_average = {"ema_decay", "use_schedulefree"}.isdisjoint(request.changed)
        usable = [
            each
            for each in choices
            if not (objections and isinstance(each.built, OwnClass))
            and ((each.is_present and keeps_its_average) or not self._loses_average(*each[:2], each.settings(request)))
        ]
        if not usable:
            raise ConfigError(f"it was left as it is, because {objections[0]}")
        return best_choice(usable, request, self.has_key_for)

    def _choice(self, name: str, built: OptimizerClass, request: Request, *, is_present: bool = False) -> Choice:
        """Describe a candidate class. Whether it is taken over depends on the requested settings."""
        if self.wants_takeover(name):
            plain = self.find(name)
            settings = {**Choice(name, plain).settings(request), RATE: request.settings[RATE]}
            is_lacking = is_present and plain.interpret(self.arguments(), name).lacking
            is_left = is_lacking or self.takeover.objection_to(plain, settings, self.key)
            built = plain if is_left else self.takeover.on_core(plain)
        adds_hook = not is_present and self.needs_hook(name, request.entry, request.settings)
        return Choice(name, built, is_present, adds_hook)


def _argument_changes(
    choice: Choice, request: Request, settings: Mapping[str, Any], touched: set[str], old_arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments to set, or to remove with `ABSENT`, so that the chosen class runs with the `touched` settings."""
    built, bare = choice.built, choice.built.bare_settings()
    # A back end that was asked for is always written, as the library's default may not be the entry's.
    stated = {*outside_core(request.entry)} & {*request.required} & {*BACK_ENDS}
    touched = touched | (stated & {*built.takes} if request.wants_library else set())
    given = {key: built.given_by(str(key), old_arguments[key]) for key in old_arguments if key not in SELECTORS}
    changes = {key: ABSENT for key in given if not choice.is_present or touched & given[key]}
    if choice.is_present:  # a tuple is removed whole, so all that it gave is written again
        touched |= {each for key in changes for each in given[key]} & {*built.takes}
    for key in built.arguments:
        held = built.settings_in(key)
        is_needed = any(settings[each] != bare[each] for each in held)
        is_kept = (key in changes or key in stated) and any(each in request.required for each in held)
        if touched & {*held} and (is_needed or is_kept) and all(built.carries(each, settings[each]) for each in held):
            changes[key] = built.argument(key, settings)
    return changes


def best_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The checked settings of `keep_best` among an optimizer's arguments. TOML has only a word for null."""
    settings = {}
    for name, written in split_best(arguments)[0].items():
        value = written.meant if isinstance(written, LooksOff) else written
        is_null = str(value).casefold() in ("none", "null")
        settings[name] = BEST_DEFAULTS[name] if is_null else OPTIONS[name].check(value)
    return settings


def as_name(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be text, not {value!r}.")
    return value.strip()


def refuse_name(name: str, known: Iterable[str], *, lacking: Iterable[str] = ()) -> NoReturn:
    """Raise the error for an unknown name. `lacking` are the trainer's names for algorithms without an entry."""
    if name.casefold().startswith(tuple(lacking)):
        raise ConfigError(f"There is no optimizer {name!r} in stepforge, and no other is put in its place.")
    if registry.has(name):
        raise ConfigError(f"The trainer has no {name}. For stepforge's, write {own_names.name_of(registry.get(name))}.")
    raise ConfigError(f"There is no optimizer {name!r}. {nearest(name, known)}")


def refuse_unlike(name: str, why: str) -> NoReturn:
    """Raise the error for a trainer's class that is named like one of our algorithms but steps differently."""
    raise ConfigError(
        f"stepforge has no optimizer that steps like {name}, and puts no other in its place. {why} "
        "To replace it, export another optimizer into this file."
    )


def apply_changes(table: MutableMapping[str, Any], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if value is ABSENT:
            table.pop(key, None)
        else:
            table[key] = value
