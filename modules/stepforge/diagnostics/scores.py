"""The record of a run's held-out losses, which keep_best writes beside the best model."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError, naming

FORMAT_KEY, FORMAT_VERSION = "stepforge_scores", 1
SUFFIX = ".scores.json"
BEST_IN_RUN = "best"  # the model, in a folder of `stepforge train`
FINISHED, OUT_OF_PATIENCE = "finished", "patience"
_MODEL_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


def scores_path(model: Path) -> Path:
    """Where the record of this best model is. Other dots may be part of its name, as in style-v1.5-best."""
    return model.with_name((model.stem if model.suffix in _MODEL_SUFFIXES else model.name) + SUFFIX)


@dataclass(frozen=True)
class Score:
    """The held-out loss of some weights."""

    step: int
    losses: Sequence[float]  # one for each image
    training: float | None = None  # the mean training loss since the score before
    is_average: bool = True  # or these are the weights as the trainer has them

    @property
    def loss(self) -> float:
        """Infinite if the weights gave NaN, so that they rank last."""
        return statistics.fmean(self.losses) if all(map(math.isfinite, self.losses)) else math.inf

    def to_data(self) -> dict[str, Any]:
        return {**vars(self), "losses": list(map(_finite, self.losses)), "training": _finite(self.training)}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Score":
        losses = tuple(math.nan if each is None else float(each) for each in data["losses"])
        training = None if data["training"] is None else float(data["training"])
        return cls(int(data["step"]), losses, training, bool(data["is_average"]))


@dataclass
class Scores:
    model: str  # the name of the best model's file or folder
    run: str = ""  # also in the run's backups, which tells a resumed run from another of the same name
    held_out: str = ""  # changes with the images
    scores: list[Score] = field(default_factory=list)  # the first is from before any step was taken
    best: Score | None = None  # of the model on disk. After a resume it may lie beyond the other scores
    last: Score | None = None  # of the weights that the trainer ended with
    planned: int | None = None  # steps in the whole run
    seconds: float = 0.0  # of training
    scoring_seconds: float = 0.0  # with averaging and saving
    ended: str = ""  # FINISHED or OUT_OF_PATIENCE. Empty while it runs, and after a kill
    diagnostics: str = ""  # the run's diagnostics file, if it has one

    @property
    def steps(self) -> int:
        """How far the run had come at its latest score."""
        return self.scores[-1].step

    def to_text(self) -> str:
        singles = {name: score and score.to_data() for name, score in (("best", self.best), ("last", self.last))}
        data = {FORMAT_KEY: FORMAT_VERSION, **vars(self), "scores": [each.to_data() for each in self.scores], **singles}
        return json.dumps(data, allow_nan=False) + "\n"

    @classmethod
    def read(cls, path: Path) -> "Scores":
        """Raises `ConfigError` for a file that is missing, damaged or too new."""
        with naming(path):
            try:
                data = json.loads(path.read_bytes())
                if data[FORMAT_KEY] != FORMAT_VERSION:
                    raise ConfigError(f"it has format {data[FORMAT_KEY]!r}, which needs a newer stepforge.")
                scores = [Score.from_data(each) for each in data["scores"]]
                best, last = (Score.from_data(data[key]) if data[key] else None for key in ("best", "last"))
                counts = {len(each.losses) for each in (*scores, best, last) if each}
                if not scores or len(counts) > 1 or 0 in counts:
                    raise ValueError("its scores are not of the same images")
                values: dict[str, Any] = {key: str(data[key]) for key in _TEXTS}
                values |= {key: float(data[key]) for key in ("seconds", "scoring_seconds")}
                return cls(scores=scores, best=best, last=last, planned=int(data["planned"] or 0) or None, **values)
            except ConfigError:
                raise
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                raise ConfigError(f"it is damaged, or is no record of keep_best ({error}).") from None


_TEXTS = ("model", "run", "held_out", "ended", "diagnostics")


def _finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
