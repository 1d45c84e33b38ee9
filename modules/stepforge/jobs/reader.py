"""What each trainer's reader of jobs provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from stepforge.errors import ConfigError, Problem
from stepforge.jobs.contents import Contents
from stepforge.jobs.job import Job, Lookup
from stepforge.trainer_files.common.trainer_file import Reading, TrainerFile

File = TypeVar("File", bound=TrainerFile)


@dataclass(frozen=True)
class Edit:
    """A change to a trainer's config. The user is shown the keys of the file that it changes."""

    keys: Mapping[str, Any] = field(default_factory=dict)  # the trainer's own, for `JobReader.set`
    settings: Mapping[str, Any] = field(default_factory=dict)  # the optimizer's, which are written as by `export`
    price: str = ""  # a sentence that says what it costs
    rates: Callable[[float], float] | None = None  # gives each part's new learning rate for its old one


@dataclass(frozen=True)
class Hazard:
    """Something that will go wrong in a run. The problem's cure is needed only where no edit is sure to be right."""

    problem: Problem
    edits: Sequence[Edit] = ()  # alternatives, of which the first that the file can take is the cure


class Fatal(Hazard):
    """A hazard with which the run is refused, or ends without a model."""


class WillStopError(ConfigError):
    """A hazard that shows only against the model's header, and leaves no job to size."""

    def __init__(self, message: str, *edits: Edit) -> None:
        super().__init__(message)
        self.hazard = Fatal(self.problems[0], edits)


# These save memory in any trainer that has a place for them.
EIGHT_BIT_STATE = Edit(settings={"state_precision": "int8_sr"}, price="8-bit state makes a step slower.")
OFFLOADED_STATE = Edit(settings={"offload_state": True}, price="The state then takes RAM, and crosses at every step.")
FACTORED_STATE = Edit(settings={"state_precision": "factored"}, price="Factored state is less exact.")
FUSED_BACK_PASS = Edit(settings={"fused_back_pass": True}, price="The trainer can then not clip gradients.")


class JobReader(ABC, Generic[File]):
    """Reads a config as its trainer would, with that trainer's defaults. `reading` is the file's optimizer."""

    model = ""  # one that the user names in place of the config's, for a reader that must look at its header

    def __init__(self, file: File, reading: Reading) -> None:
        self.file, self.reading = file, reading

    @property
    def lookup(self) -> Lookup:
        """A trainer starts in its own folder, which is often one of those around the config."""
        return Lookup(self.file.document.path.absolute().parents)

    def whole_job(self) -> Job:
        """`job`, with what the file's optimizer adds to it."""
        return replace(self.job(), state_type=self.reading.state_type)

    @abstractmethod
    def job(self) -> Job:
        """Raises `ConfigError` for an invalid value. What is valid but cannot be sized goes into `Job.unknown`."""

    @abstractmethod
    def set(self, key: str, value: Any) -> None:
        """Edit `file.data`, so that `file.edited_data()` has this value for one of the trainer's keys."""

    def hazards(self, job: Job) -> Iterable[Hazard]:
        """What will go wrong for reasons that are this trainer's own. `Reading.faults` need no repeating."""
        return ()

    def widenings(self, job: Job) -> Sequence[Edit]:
        """Edits of the trainer's keys after which 16-bit weights lose no updates, such as fp32 for a LoRA."""
        return ()

    @abstractmethod
    def savings(self, job: Job, contents: Sequence[Contents]) -> Sequence[Sequence[Edit]]:
        """The ways to save memory, the most harmless first. `contents` are those of the parts on the card.

        Each way is a ladder of alternatives that save ever more, such as each number of blocks to swap. Ways are
        combined until the job fits, and a step is passed over if it cannot be written, saves nothing or adds a hazard.
        """
