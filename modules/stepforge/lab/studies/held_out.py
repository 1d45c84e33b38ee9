"""One config on one seed, judged by its loss on images that it does not train on."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from stepforge.errors import ConfigError, DivergedError, NonFiniteGradientError
from stepforge.factory.memory import state_bytes
from stepforge.lab.studies.trial import RUINED, Measure, Trial
from stepforge.lab.train.data import HELD_OUT_SHARE, generator_for
from stepforge.lab.train.session import Session
from stepforge.notices import note
from stepforge.presets import Preset

_FEWEST_TO_JUDGE = 20  # steps; one step's loss depends mostly on how much noise it drew


class TrialRun:
    """A running trial. In a rate search, it stops early if its loss stays far above the initial one."""

    def __init__(self, trial: Trial, preset: Preset, measure: Measure) -> None:
        self.trial, self._measure = trial, measure
        self.session = session = Session(replace(preset, training={**preset.training, "seed": trial.seed}))
        trial.images = session.images.fingerprint
        session.images, self._held_out = session.images.split(HELD_OUT_SHARE)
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
        if len(losses) % window == 0 and statistics.median(losses[-window:]) > RUINED * self.trial.first_loss:
            raise DivergedError(
                f"The run diverged: at step {len(losses)}, most of the last {window} losses are over {RUINED} times "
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
