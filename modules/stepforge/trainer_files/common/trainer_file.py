"""The interface of a trainer's config: read what the trainer would run, and edit it to run something else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple

from stepforge.config import OptimizerConfig
from stepforge.errors import nearest
from stepforge.interop.library_class import StateType
from stepforge.notices import note, warn
from stepforge.options import UNSET
from stepforge.registry import Entry
from stepforge.registry.library_choice import USE_LIBRARY, needed_for
from stepforge.trainer_files.common.rates import Rates
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.changes import copied
from stepforge.utils.commands import own_command

FileFormat = Literal["stepforge", "onetrainer", "kohya", "ai-toolkit", "simpletuner", "diffusion-pipe"]
LoadPreset = Callable[[str], OptimizerConfig]  # for a config that names one
RATE = "learning_rate"
KEEPING = ("stochastic_rounding", "kahan_sum", "master_weights")  # each keeps the small updates of 16-bit weights


class Source(NamedTuple):
    """Where a setting's value came from, in words for the user."""

    text: str
    is_in_file: bool = False


def in_file(key: str) -> Source:
    return Source(f"the file: {key}", is_in_file=True)


def set_by(who: str) -> Source:
    return Source(f"set by {who}")


FROM_PRESET, FROM_TAKEOVER = in_file("its preset"), set_by("stepforge's takeover")


class Surroundings(NamedTuple):
    """What a file's meaning depends on, besides its text."""

    load_preset: LoadPreset
    attached: Mapping[str, bool]  # the trainers that are attached in this environment, and whether with --all


@dataclass(frozen=True)
class Reading:
    """What a trainer would run for a file."""

    trainer: str  # its title
    form: str
    config: OptimizerConfig  # names what the file sets, and what the trainer does differently from the entry
    settings: Mapping[str, Any]  # the config, resolved
    sources: Mapping[str, str]  # where each value came from. A setting that the trainer lacks has none
    in_file: frozenset[str]  # the settings that the file gives, itself or through a preset
    uses_preset: bool
    faults: Sequence[str]  # why the trainer would refuse to run the file
    runner: str  # a sentence that says whose build of the optimizer runs
    keeps_small_updates: bool
    state_type: StateType | None  # that of the class which runs


@dataclass(frozen=True)
class Request:
    """What a file is to run after an edit."""

    entry: Entry
    settings: Mapping[str, Any]  # all of the entry's, resolved
    required: Collection[str]  # the settings that the user asked for, or that the file is to keep
    changed: Collection[str]  # the settings that the file does not give yet. On a switch, that is all of them
    is_switch: bool  # the optimizer changes
    rescales: bool  # the old rates do not suit the new optimizer, so every part's rate must change
    keeps_small_updates: bool = False  # the file's optimizer did, and the user has not switched that off
    keeps_ratios: bool = False  # the user wants every part's rate changed by one factor
    spares_embeddings: bool = False  # only the LoRAs' rates change their scale, so an embedding's own stays

    @property
    def wants_library(self) -> bool | None:
        """Whether the library's build is asked for, or None if either build will do."""
        if self.settings.get(USE_LIBRARY):
            return True
        return False if USE_LIBRARY in self.required and USE_LIBRARY in self.changed else None

    def without(self, names: Collection[str]) -> "Request":
        """The request with these settings left at their defaults."""
        usual = {name: self.entry.defaults[name] for name in names}
        required, changed = {*self.required} - {*names}, {*self.changed} - {*names}
        return replace(self, settings={**self.settings, **usual}, required=required, changed=changed)


@dataclass(frozen=True)
class Counterpart:
    """A trainer's own key for a job that one of our settings does too. With both on, it would be done twice."""

    key: str
    is_on: bool


class TrainerFile(ABC):
    """A trainer's config. An edit changes `data`, a copy of the document's, and adds to `warnings` and `derived`."""

    format: ClassVar[FileFormat]
    title: str
    trainer_name: str  # as `stepforge attach` names it
    form = "config"

    def __init__(self, document: Document, surroundings: Surroundings) -> None:
        self.document, self.load_preset = document, surroundings.load_preset
        self.is_attached = self.trainer_name in surroundings.attached
        self.takes_all = surroundings.attached.get(self.trainer_name, False)
        self.data: dict[str, Any] = copied(document.data)
        self.warnings: list[str] = []
        self.derived: set[str] = set()  # settings that the trainer works out itself, so they are not checked

    @classmethod
    @abstractmethod
    def recognises(cls, document: Document) -> bool:
        """Whether the keys are this trainer's, given that no trainer earlier in the list has recognised them."""

    @abstractmethod
    def entry(self) -> Entry:
        """The entry that the file names, even if its settings are invalid."""

    @abstractmethod
    def read(self) -> Reading:
        """What the trainer would run. Notes and warnings tell the user of anything surprising."""

    @abstractmethod
    def rates(self) -> Rates: ...

    def convert_rates(self, convert: Callable[[float], float]) -> None:
        """Give each part the rate that `convert` returns for its present one."""
        self.rates().convert(convert)

    @abstractmethod
    def edit_optimizer(self, request: Request) -> list[str]:
        """Edit everything but the rate. Returns the required settings that the trainer has no place for."""

    @property
    @abstractmethod
    def trains_16_bits(self) -> bool:
        """Whether the weights that the optimizer gets are bf16 or fp16."""

    @abstractmethod
    def runner(self, entry: Entry, settings: Mapping[str, Any]) -> str:
        """A sentence that says whose build of the optimizer the trainer runs."""

    @abstractmethod
    def runs_on_core(self, entry: Entry) -> bool:
        """Whether stepforge builds the optimizer."""

    def compensates(self) -> bool:
        """Whether the optimizer keeps small updates in a way that no setting shows."""
        return False

    def state_type(self) -> StateType | None:
        """How the optimizer keeps its state, if that takes more or less memory than on stepforge's core."""
        return None

    def remembered(self, entry: Entry) -> dict[str, Any]:
        """The user's settings that the file keeps for an optimizer that it does not run at present."""
        return {}

    def salvaged(self) -> dict[str, Any]:
        """The settings of an unreadable optimizer that mean the same under any other."""
        return {}

    def rate_is_only_a_start(self) -> bool:
        """Whether an unreadable optimizer finds its own rate, so that the file's is only a starting value."""
        return False

    def faults(self, entry: Entry, settings: Mapping[str, Any]) -> list[str]:
        """Why the trainer would refuse to run the file, which reads as these settings."""
        return []

    def counterparts(self) -> Mapping[str, Counterpart]:
        """The trainer's own keys for our settings' jobs, by setting. They are never edited, or read as the setting."""
        return {}

    def edit(self, request: Request) -> list[str]:
        """Edit `data` as requested. Returns the settings that were left out."""
        theirs, usual = self.counterparts(), request.entry.defaults
        asked = [name for name in theirs if name in request.changed and request.settings[name] != usual[name]]
        doubled = [name for name in asked if theirs[name].is_on]
        rest = request.without(doubled)
        left_out = (self.edit_optimizer(rest) if set(rest.changed) - {RATE} else []) + doubled
        self.warnings += [
            f"For {name}, {self.title} has its own {theirs[name].key}." for name in asked if name in left_out
        ]
        self.derived |= {USE_LIBRARY}  # a library's class reads as the entry, which our core builds
        if RATE in request.changed:
            finds_own = request.entry.learning_rate_free and (request.rescales or not request.keeps_ratios)
            rescales = request.rescales or request.keeps_ratios
            rates = self.rates().without_own_embeddings() if request.spares_embeddings else self.rates()
            rates.set(request.settings[RATE], finds_own=finds_own, rescales=rescales)
        return left_out

    def edited_data(self) -> dict[str, Any]:
        return self.data

    @property
    def attach_command(self) -> str:
        return f"`{own_command('attach', self.trainer_name)}`"

    @property
    def by_default(self) -> Source:
        return Source(f"default in {self.title}")

    def reading(self, entry: Entry, values: Mapping[str, Any], sources: Mapping[str, Source]) -> Reading:
        """Finish `read`: add the rate to the values that were found, and resolve them."""
        rates, usual = self.rates(), defaults_of(entry)
        rates.explain()
        source = in_file(rates.main.key) if rates.main.is_in_file else self.by_default
        if rates.scale != 1:
            source = source._replace(text=f"{source.text}, scaled by {rates.scaled_by}")
        sources = {RATE: source, **sources}
        given = {name for name, source in sources.items() if source.is_in_file}
        named = {
            name: value
            for name, value in values.items()
            if name == RATE or name not in usual or name in given or value != usual[name]
        }
        config = OptimizerConfig.from_settings(entry.name, {RATE: rates.effective, **named})
        settings = config.settings()
        sources |= self._explain_counterparts(entry, settings)
        if not (rates.main.is_in_file or entry.options[RATE].is_active(settings)):
            config.learning_rate, settings[RATE] = UNSET, usual[RATE]  # a named rate that does not act gets a warning
            del sources[RATE]
        for fault in (faults := self.faults(entry, settings)):
            note(f"{self.title} would not run this file: {fault}.")
        return Reading(
            trainer=self.title,
            form=self.form,
            config=config,
            settings=settings,
            sources={name: source.text for name, source in sources.items()},
            in_file=frozenset(name for name, source in sources.items() if source.is_in_file),
            uses_preset=FROM_PRESET in sources.values(),
            faults=faults,
            runner=self.runner(entry, settings),
            keeps_small_updates=keeps_small_updates(settings) or self.compensates(),
            state_type=self.state_type(),
        )

    def _explain_counterparts(self, entry: Entry, settings: Mapping[str, Any]) -> dict[str, Source]:
        """Tell the user which jobs the trainer does itself. Returns the sources of the settings left to it."""
        sources = {}
        for name, theirs in self.counterparts().items():
            if not (theirs.is_on and name in settings):
                continue
            if settings[name] != entry.defaults[name]:
                warn(f"{name} acts on top of {theirs.key}, which {self.title} applies itself. Switch one of them off.")
                continue
            sources[name] = Source(f"left to {theirs.key} in {self.title}")
            if name != "clip_grad_norm":  # every trainer clips by default
                note(f"{self.title} applies {theirs.key} itself, so it is not read as {name}.")
        return sources


def defaults_of(entry: Entry) -> dict[str, Any]:
    """The entry's resolved defaults, in a copy that the caller may change."""
    defaults: dict[str, Any] = copied(_resolved_defaults(entry))
    return defaults


@cache
def _resolved_defaults(entry: Entry) -> dict[str, Any]:
    return resolved(entry, {})


def resolved(entry: Entry, values: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of the entry, given these."""
    return OptimizerConfig.from_settings(entry.name, values).settings()


def ask_for_library(entry: Entry, settings: dict[str, Any], sources: dict[str, Source]) -> None:
    """Switch `use_library` on if the file changes a setting that acts only with it."""
    if name := needed_for(entry, settings):
        settings[USE_LIBRARY], sources[USE_LIBRARY] = True, Source(f"needed for {name}")


def keeps_small_updates(settings: Mapping[str, Any]) -> bool:
    """Whether these settings keep updates that are too small for 16-bit weights."""
    return any(settings.get(name) for name in KEEPING)


def about_unknown(keys: Sequence[Any], owner: str, known: Iterable[str]) -> list[str]:
    """A sentence for each of the first ten unknown keys, and one for the rest."""
    first = [
        f"{owner} has no setting {str(key)[:100]!r}, so it is left out. {nearest(key, known)}" for key in keys[:10]
    ]
    return first + [f"{len(keys) - 10} more keys are unknown, and left out."] * bool(keys[10:])


def warn_of_unknown(keys: Sequence[Any], owner: str, known: Iterable[str]) -> None:
    for sentence in about_unknown(keys, owner, known):
        warn(sentence)
