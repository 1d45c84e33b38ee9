"""What every trainer's config can do: say what the trainer would run, and be edited to run something else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

from stepforge.config import OptimizerConfig
from stepforge.errors import nearest
from stepforge.notices import note, warn
from stepforge.options import UNSET
from stepforge.registry import Entry
from stepforge.registry.library_choice import USE_LIBRARY, needed_for
from stepforge.trainer_files.common.rates import Rates
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.changes import copied

FileFormat = Literal["stepforge", "onetrainer", "kohya", "ai-toolkit", "simpletuner", "diffusion-pipe"]
LoadPreset = Callable[[str], OptimizerConfig]  # for a config that names one
RATE = "learning_rate"
IN_FILE = "the file"
FROM_PRESET = f"{IN_FILE}: its preset"
KEEPING = ("stochastic_rounding", "kahan_sum", "master_weights")  # each keeps the small updates of 16-bit weights
TAKEN_OVER = "stepforge's takeover"


class Surroundings(NamedTuple):
    """What a file's meaning depends on, besides its text."""

    load_preset: LoadPreset
    attached: Mapping[str, bool]  # the trainers that are attached in this environment, and whether with --all


@dataclass(frozen=True)
class Reading:
    """`config` names what the file sets, and whatever else the trainer does differently from the entry.

    `sources` says where each value came from. A setting that has none does not exist in that trainer.
    """

    trainer: str
    form: str
    config: OptimizerConfig
    sources: Mapping[str, str]
    faults: Sequence[str]
    runner: str  # a sentence on whose build the trainer runs
    keeps_small_updates: bool

    @property
    def in_file(self) -> set[str]:
        return {name for name, source in self.sources.items() if source.startswith(IN_FILE)}


@dataclass(frozen=True)
class Request:
    """What a write is to bring about."""

    entry: Entry
    settings: Mapping[str, Any]  # all of the entry's
    required: Collection[str]  # those that the user named, or that the file is to keep
    changed: Collection[str]  # those that the file does not give yet: all of them on a switch
    is_switch: bool  # to another optimizer
    rescales: bool  # the old rates mean something else, so every part's must move
    keeps_small_updates: bool = False  # the file's optimizer did, and the user has not switched that off

    @property
    def wants_library(self) -> bool | None:
        """None if either build will do."""
        if self.settings.get(USE_LIBRARY):
            return True
        return False if USE_LIBRARY in self.required and USE_LIBRARY in self.changed else None

    def without(self, names: Collection[str]) -> "Request":
        usual = {name: self.entry.defaults[name] for name in names}
        required, changed = {*self.required} - {*names}, {*self.changed} - {*names}
        return replace(self, settings={**self.settings, **usual}, required=required, changed=changed)


@dataclass(frozen=True)
class Counterpart:
    """A trainer's own key for a job that one of our settings does too. With both on, it would be done twice."""

    key: str
    is_on: bool


class TrainerFile(ABC):
    """A write edits `data`, which is a copy of the document's, and adds to `warnings`."""

    format: ClassVar[FileFormat]
    title: str
    trainer_name: str  # as `stepforge attach` names it
    form = "config"

    def __init__(self, document: Document, surroundings: Surroundings) -> None:
        self.document, self.load_preset = document, surroundings.load_preset
        self.is_attached, self.takes_all = (
            self.trainer_name in surroundings.attached,
            bool(surroundings.attached.get(self.trainer_name)),
        )
        self.data: dict[str, Any] = copied(document.data)
        self.warnings: list[str] = []
        self.derived: set[str] = set()  # settings that the trainer itself works out anew after the write

    @classmethod
    @abstractmethod
    def recognises(cls, document: Document) -> bool:
        """Whether its keys show it to be this trainer's, given that no earlier trainer has claimed it."""

    @abstractmethod
    def entry(self) -> Entry:
        """The one that it names, whatever its settings are."""

    @abstractmethod
    def read(self) -> Reading: ...

    @abstractmethod
    def rates(self) -> Rates: ...

    @abstractmethod
    def edit_optimizer(self, request: Request) -> list[str]:
        """Write all but the rate. Returns the required settings that the trainer has no place for."""

    @property
    @abstractmethod
    def trains_16_bits(self) -> bool:
        """Whether the weights that the optimizer gets are bf16 or fp16."""

    @abstractmethod
    def runner(self, config: OptimizerConfig) -> str:
        """A sentence on whose build of the optimizer the trainer runs."""

    def compensates(self) -> bool:
        """Whether the optimizer keeps small updates in a way that no setting shows."""
        return False

    def remembered(self, entry: Entry) -> dict[str, Any]:
        """The user's settings that the file keeps for an optimizer that it does not run at present."""
        return {}

    def salvaged(self) -> dict[str, Any]:
        """Of an optimizer that cannot be read, the settings that mean the same under any other."""
        return {}

    def rate_is_only_a_start(self) -> bool:
        """Whether an optimizer that cannot be read goes on to find its own rate."""
        return False

    def faults(self, config: OptimizerConfig) -> list[str]:
        """Why the trainer would refuse to run the file, which reads as `config`."""
        return []

    def counterparts(self) -> Mapping[str, Counterpart]:
        """By our setting. These stay the trainer's business, so they are neither read as that setting nor edited."""
        return {}

    def edit(self, request: Request) -> list[str]:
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
            finds_own = request.entry.learning_rate_free
            self.rates().set(request.settings[RATE], finds_own=finds_own, rescales=request.rescales)
        return left_out

    def edited_data(self) -> dict[str, Any]:
        return self.data

    @property
    def attach_command(self) -> str:
        return f"`stepforge attach {self.trainer_name}`"

    @property
    def by_default(self) -> str:
        return f"default in {self.title}"

    def reading(self, entry: Entry, settings: Mapping[str, Any], sources: Mapping[str, str]) -> Reading:
        """Adds the rate, and leaves unnamed those of the trainer's defaults that are the entry's too."""
        rates, usual = self.rates(), defaults_of(entry)
        rates.explain()
        source = in_file(rates.main.key) if rates.main.is_in_file else self.by_default
        sources = {RATE: source + (f", scaled by {rates.scaled_by}" if rates.scale != 1 else ""), **sources}
        named = {
            name: value
            for name, value in settings.items()
            if name == RATE or name not in usual or sources.get(name, "").startswith(IN_FILE) or value != usual[name]
        }
        config = OptimizerConfig.from_settings(entry.name, {RATE: rates.effective, **named})
        sources |= self._explain_counterparts(config)
        if not (rates.main.is_in_file or entry.options[RATE].is_active(config.settings())):
            config.learning_rate = UNSET  # or it would be warned of, as a setting that does not act
            del sources[RATE]
        for fault in (faults := self.faults(config)):
            note(f"{self.title} would not run this file: {fault}.")
        keeps = keeps_small_updates(config.settings()) or self.compensates()
        return Reading(self.title, self.form, config, sources, faults, self.runner(config), keeps)

    def _explain_counterparts(self, config: OptimizerConfig) -> dict[str, str]:
        settings, sources = config.settings(), dict[str, str]()
        for name, theirs in self.counterparts().items():
            if not (theirs.is_on and name in settings):
                continue
            if settings[name] != config.entry.defaults[name]:
                warn(f"{name} acts on top of {theirs.key}, which {self.title} applies itself. Switch one of them off.")
                continue
            sources[name] = f"left to {theirs.key} in {self.title}"
            if name != "clip_grad_norm":  # every trainer clips by default
                note(f"{self.title} applies {theirs.key} itself, so it is not read as {name}.")
        return sources


def in_file(key: str) -> str:
    return f"{IN_FILE}: {key}"


def defaults_of(entry: Entry) -> dict[str, Any]:
    return resolved(entry, {})


def resolved(entry: Entry, values: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of the entry, given these."""
    return OptimizerConfig.from_settings(entry.name, values).settings()


def ask_for_library(entry: Entry, settings: dict[str, Any], sources: dict[str, str]) -> None:
    """Switch `use_library` on if the file changes a setting that acts only with it."""
    if name := needed_for(entry, settings):
        settings[USE_LIBRARY], sources[USE_LIBRARY] = True, f"needed for {name}"


def keeps_small_updates(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(name) for name in KEEPING)


def about_unknown(keys: Sequence[Any], owner: str, known: Iterable[str]) -> list[str]:
    first = [
        f"{owner} has no setting {str(key)[:100]!r}, so it is left out. {nearest(key, known)}" for key in keys[:10]
    ]
    return first + [f"{len(keys) - 10} more keys are unknown, and left out."] * bool(keys[10:])


def warn_of_unknown(keys: Sequence[Any], owner: str, known: Iterable[str]) -> None:
    for sentence in about_unknown(keys, owner, known):
        warn(sentence)
