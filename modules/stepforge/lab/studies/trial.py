"""The results of one run of a study, and how its held-out loss is taken."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from stepforge.diagnostics.scores import OUT_OF_PATIENCE

RUINED = 3  # times the loss before training
DIVERGED, FAILED = "diverged", "failed"


@dataclass(frozen=True)
class Measure:
    """How the held-out loss is taken. Losses compare only if this is the same."""

    checks: int = 8
    draws: int = 512  # noisy images in one loss
    batch_size: int | None = None  # None is the run's own


@dataclass
class Trial:
    """The results of one config on one seed."""

    name: str
    seed: int
    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    held_out_losses: list[float] = field(default_factory=list)
    step_ms: float = 0.0
    state_bytes_per_weight: float | None = 0.0
    rate: float | None = None  # where a search has set it
    first_loss: float = math.nan  # before training
    images: str = ""  # their fingerprint

    @property
    def loss(self) -> float:
        """The one that ranks it."""
        return self.held_out_losses[-1]

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.loss)

    @property
    def has_failed(self) -> bool:
        """Whether the run broke for a reason that says nothing of its settings."""
        return False

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Trial":
        """Read a trial from JSON data, where NaN is stored as text."""
        numbers = {key: float(data[key]) for key in ("step_ms", "first_loss")}
        return cls(**{**data, **numbers, "held_out_losses": list(map(float, data["held_out_losses"]))})


@dataclass
class KeptTrial(Trial):
    """A run in the user's own trainer, which is ranked by the best weights that it kept."""

    state_bytes_per_weight: float | None = None
    ended: str = FAILED  # or DIVERGED, or what keep_best's record says
    planned: int | None = None  # steps
    duration: float = 0.0  # seconds, with the trainer's start
    model: str = ""  # the best, below the study's folder
    best_step: int | None = None
    best_losses: list[float] = field(default_factory=list)  # one for each held-out image

    @property
    def loss(self) -> float:
        return statistics.fmean(self.best_losses) if self.best_losses else math.nan

    @property
    def has_failed(self) -> bool:
        return self.ended == FAILED

    @property
    def ending(self) -> str:
        """In the user's words."""
        return self.ended if self.ended != OUT_OF_PATIENCE else "stalled"


def first_loss_of(trials: Iterable[Trial]) -> float:
    """The mean over the seeds of the loss before training. A run that failed may lack it."""
    by_seed = {each.seed: each.first_loss for each in trials if not each.has_failed}
    return statistics.fmean(by_seed.values()) if by_seed else math.nan
