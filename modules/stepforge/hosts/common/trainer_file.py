"""What every trainer's config can do: say what the trainer would run, and be edited to run something else."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from stepforge.config import OptimizerConfig, dotted
from stepforge.documents import Document
from stepforge.documents.changes import copied
from stepforge.errors import nearest
from stepforge.hosts.common.rates import Rates
from stepforge.notices import note, warn
from stepforge.options import UNSET
from stepforge.registry import Entry

Format = Literal["stepforge", "onetrainer", "kohya", "ai-toolkit", "simpletuner", "diffusion-pipe"]
RATE = "learning_rate"
IN_FILE = "the file"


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

    @property
    def in_file(self) -> set[str]:
        return {name for name, source in self.sources.items() if source.startswith(IN_FILE)}


@dataclass(frozen=True)
class Request:
    """What a write is to bring about. Settings have their dotted names."""

    entry: Entry
    settings: Mapping[str, Any]  # all of the entry's
    required: Collection[str]  # those that the user named, or that the file is to keep
    changed: Collection[str]  # those that the file does not give yet: all of them on a switch
    is_switch: bool  # to another optimizer
    rescales: bool  # the old rates mean something else, so every part's must move


class TrainerFile(ABC):
    """A write edits `data`, which is a copy of the document's, and adds to `warnings`."""

    format: ClassVar[Format]
    title: str
    form = "config"

    def __init__(self, document: Document) -> None:
        self.document = document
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
    def write_optimizer(self, request: Request) -> list[str]:
        """Write all but the rate. Returns the required settings that the trainer has no place for."""

    def remembered(self, entry: Entry) -> dict[str, Any]:
        """The user's settings that the file keeps for an optimizer that it does not run at present."""
        return {}

    def faults(self, config: OptimizerConfig) -> list[str]:
        """Why the trainer would refuse to run the file, which reads as `config`."""
        return []

    def write(self, request: Request) -> list[str]:
        lost = self.write_optimizer(request) if set(request.changed) - {RATE} else []
        if RATE in request.changed:
            finds_own = request.entry.learning_rate_free
            self.rates().write(request.settings[RATE], finds_own=finds_own, rescales=request.rescales)
        return lost

    def edited_data(self) -> dict[str, Any]:
        return self.data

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
        config = OptimizerConfig.from_dotted(entry.name, {RATE: rates.effective, **named})
        if not (rates.main.is_in_file or entry.options[RATE].is_active(config.settings())):
            config.learning_rate = UNSET  # or it would be warned of, as a setting that does not act
            del sources[RATE]
        for fault in (faults := self.faults(config)):
            note(f"{self.title} would not run this file: {fault}.")
        return Reading(self.title, self.form, config, sources, faults)


def in_file(key: str) -> str:
    return f"{IN_FILE}: {key}"


def defaults_of(entry: Entry) -> dict[str, Any]:
    return resolved(entry, {})


def resolved(entry: Entry, values: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of the entry, given these. Both have their dotted names."""
    return dotted(OptimizerConfig.from_dotted(entry.name, values).settings())


def warn_of_unknown(keys: Sequence[Any], owner: str, known: Iterable[str]) -> None:
    for key in keys[:10]:
        warn(f"{owner} has no setting {str(key)[:100]!r}, so it is left out. {nearest(key, known)}")
    if keys[10:]:
        warn(f"{len(keys) - 10} more keys are unknown, and left out.")
