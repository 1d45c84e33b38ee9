"""One config on one seed, judged by its loss on images that it does not train on."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from stepforge.errors import ConfigError, DivergedError, NonFiniteGradientError
from stepforge.factory.memory import state_bytes
from stepforge.lab.train.data import generator_for
from stepforge.lab.train.session import Session
from stepforge.notices import note
from stepforge.presets import Preset

_HELD_OUT_SHARE = 0.1
_RUINED = 3  # times the loss before training
_FEWEST_TO_JUDGE = 20  # steps; one step's loss depends mostly on how much noise it drew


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
    state_bytes_per_weight: float = 0.0
    rate: float | None = None  # where a search has set it
    first_loss: float = math.nan  # before training
    images: str = ""  # their fingerprint

    @property
    def loss(self) -> float:
        return self.held_out_losses[-1]

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.loss)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Trial":
        """Read a trial from JSON data, where NaN is stored as text."""
        numbers = {key: float(data[key]) for key in ("step_ms", "first_loss")}
        return cls(**{**data, **numbers, "held_out_losses": list(map(float, data["held_out_losses"]))})


class TrialRun:
    """A running trial. In a rate search, it stops early if its loss stays far above the initial one."""

    def __init__(self, trial: Trial, preset: Preset, measure: Measure) -> None:
        self.trial, self._measure = trial, measure
        self.session = session = Session(replace(preset, training={**preset.training, "seed": trial.seed}))
        trial.images = session.images.fingerprint
        session.images, self._held_out = session.images.split(_HELD_OUT_SHARE)
        steps = session.settings.steps
        self._checks = {round(steps * (number + 1) / measure.checks) for number in range(measure.checks)} - {0}
        self._times: list[float] = []

    def finish(self, on_step: Callable[[], object]) -> Trial:
        trial, session = self.trial, self.session
        if math.isnan(trial.first_loss):
            trial.first_loss = self._held_out_loss()
        try:
            while session.steps_done < session.settings.steps:
                self._step()
                on_step()
        except (DivergedError, NonFiniteGradientError) as error:
            note(f"{trial.name}, seed {trial.seed}: {error}")
            for step in sorted(self._checks - {*trial.steps}):
                self._record(step, math.nan)
        trial.step_ms = statistics.median(self._times[1:] or self._times or [math.nan]) * 1e3
        weights = sum(weight.numel() for weight in session.model.trained_weights().values())
        trial.state_bytes_per_weight = state_bytes(session.optimizer) / weights
        return trial

    def state_dict(self) -> dict[str, Any]:
        return {"trial": asdict(self.trial), "times": self._times, "session": self.session.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trial = Trial(**saved["trial"])
        self.require_images_of(trial)
        self.session.load_state_dict(saved["session"])
        self.trial, self._times = trial, saved["times"]

    def require_images_of(self, other: Trial) -> None:
        if other.images != self.trial.images:
            raise ConfigError("The images have changed since the earlier runs, so the losses would not compare.")

    def _step(self) -> None:
        session, start = self.session, time.perf_counter()
        session.step()
        self._times.append(time.perf_counter() - start)
        if session.steps_done == session.settings.steps:
            session.check_weights()
        elif self.trial.rate is not None:
            self._require_hope()
        if session.steps_done in self._checks:
            self._record(session.steps_done, self._held_out_loss())

    def _require_hope(self) -> None:
        losses, window = self.session.losses, max(_FEWEST_TO_JUDGE, self.session.settings.steps // 10)
        if len(losses) % window == 0 and statistics.median(losses[-window:]) > _RUINED * self.trial.first_loss:
            raise DivergedError(
                f"The run diverged: at step {len(losses)}, most of the last {window} losses are over {_RUINED} times "
                "the loss before training."
            )

    def _record(self, step: int, loss: float) -> None:
        self.trial.steps.append(step)
        self.trial.seconds.append(sum(self._times[1:]))  # the first step compiles
        self.trial.held_out_losses.append(loss)

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        session, draws = self.session, self._measure.draws
        model, size = session.model, self._measure.batch_size or session.settings.batch_size
        model.unet.eval()
        total = 0.0
        with session.evaluating():
            for start in range(0, draws, size):
                count = min(size, draws - start)
                noise = generator_for(0, "held-out noise", start)
                total += count * model.loss(*self._held_out.draw(0, start, count), noise).item()
        model.unet.train()
        return total / draws
