"""A comparison or a sweep in the built-in trainer."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import stepforge.lab.train  # noqa: F401  # it names any missing package, before one of our imports fails on it

# isort: split
from tqdm import tqdm
from typing_extensions import Self

from stepforge.core.checkpoint.files import load_checkpoint, save_checkpoint
from stepforge.diagnostics.journal import IN_RUN
from stepforge.errors import ConfigError
from stepforge.lab.studies.held_out import TrialRun
from stepforge.lab.studies.plan import Plan
from stepforge.lab.studies.study import Study
from stepforge.lab.studies.trial import Trial
from stepforge.lab.train.resuming import anchored
from stepforge.lab.train.session import Session
from stepforge.lab.train.stopping import stop_requests
from stepforge.notices import silenced
from stepforge.presets import Preset

_OWN_SETTINGS = ("precision", "output_dir", "save_every", "samples", "sample_steps")
_THE_JOB = ("model", "data", "resolution")  # these change what the loss is taken on


class BuiltInStudy(Study):
    """Ctrl-C saves the run that is under way, and raises `KeyboardInterrupt`."""

    @classmethod
    def begin(cls, plan: Plan, varied: Collection[str]) -> Self:
        _check_comparable(plan.presets, varied)
        # Without a backward pass, a larger batch takes no more memory.
        batch_size = 4 * min(preset.train_settings.batch_size for preset in plan.presets.values())
        presets = {name: anchored(preset) for name, preset in plan.presets.items()}
        return cls._start(replace(plan, presets=presets, measure=replace(plan.measure, batch_size=batch_size)))

    @property
    def _unfinished(self) -> Path:
        return self.folder.path / "unfinished.pt"

    def run(self) -> list[Trial]:
        trials = super().run()
        self._unfinished.unlink(missing_ok=True)
        return trials

    def _train(self, name: str, seed: int, rate: float | None, label: str) -> None:
        preset = self.preset_of(name, rate)
        run = TrialRun(
            Trial(name, seed, rate=rate, first_loss=self._known_first_loss(name, seed)), preset, self.plan.measure
        )
        if self.plan.format == 1:
            run.session.keep_adam_at_muons_rate()
        run.session.keep_diagnostics_in(self.folder.path / f"{IN_RUN}-{len(self.trials) + 1}")
        if self.trials:
            run.require_images_of(self.trials[0])
        if self._unfinished.exists():
            saved = load_checkpoint(self._unfinished)
            if [saved["trial"][key] for key in ("name", "seed", "rate")] == [name, seed, rate]:
                run.load_state_dict(saved)
        self._finish(run, label)

    def _known_first_loss(self, name: str, seed: int) -> float:
        """NaN, unless an earlier trial began with the same model. A new LoRA changes no output."""

        def start(name: str, seed: int) -> tuple[object, ...]:
            settings = self.plan.presets[name].train_settings
            return settings.precision, settings.model or seed

        same = (each.first_loss for each in self.trials if start(each.name, each.seed) == start(name, seed))
        return next(same, math.nan)

    def _finish(self, run: TrialRun, label: str) -> None:
        session, settings = run.session, run.session.settings
        bar = tqdm(desc=label, total=settings.steps, initial=session.steps_done, unit="step", leave=False)
        with stop_requests() as stop, bar:

            def on_step() -> None:
                bar.update()
                is_due = settings.save_every and session.steps_done % settings.save_every == 0
                if (is_due or stop.is_set()) and session.steps_done < settings.steps:
                    save_checkpoint(run.state_dict(), self._unfinished)
                    if stop.is_set():
                        raise KeyboardInterrupt

            self._record(run.finish(on_step))
        if stop.is_set():
            raise KeyboardInterrupt


def _check_comparable(presets: Mapping[str, Preset], varied: Collection[str]) -> None:
    """The trainer's settings may differ only where a list of values has asked for that."""
    if fixed := [key for key in _THE_JOB if key in varied]:
        raise ConfigError(
            f"{fixed[0]} takes no list, because the losses would not compare. Run one comparison for each."
        )
    (first, reference), *others = ((name, asdict(each.train_settings)) for name, each in presets.items())
    for name, settings in others:
        for key, value in settings.items():
            if key not in (*_OWN_SETTINGS, *varied) and value != reference[key]:
                raise ConfigError(
                    f"{key} is {reference[key]} in {first} and {value} in {name}. Set it for all: {key}=..."
                )
    for name, preset in presets.items():
        if asked := [key for key in ("keep_best", "patience") if preset.optimizer.settings().get(key)]:
            raise ConfigError(
                f"{name} has {asked[0]} on, but the built-in trainer's runs are ranked by their last weights. "
                f"Add keep_best=false patience=0, or rank the best weights in your own trainer, with --trainer."
            )
    for preset in presets.values():  # one that cannot be built should not wait for the others to train
        with silenced():
            Session(preset)
