"""Runs a comparison or a sweep. Its course follows from the finished trials alone, so resuming is running it again."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict

from tqdm import tqdm

from stepforge.core.checkpoint.files import load_checkpoint, save_checkpoint
from stepforge.diagnostics.journal import IN_RUN
from stepforge.errors import ConfigError, naming
from stepforge.lab.studies.held_out import Trial, TrialRun
from stepforge.lab.studies.plan import Plan, Search
from stepforge.lab.studies.rate_search import Tried, rate_key, with_rate
from stepforge.lab.train.runs import RunFolder, new_run
from stepforge.lab.train.stopping import stop_requests
from stepforge.notices import note, warn
from stepforge.presets import Preset
from stepforge.trainer_files.documents.json_text import to_json
from stepforge.utils.files import write_text


class Study:
    def __init__(self, plan: Plan, folder: RunFolder, trials: Sequence[Trial] = ()) -> None:
        self.plan, self.folder, self.trials = plan, folder, list(trials)
        self.rates: dict[str, float | None] = dict.fromkeys(plan.presets)  # each config's best, if it is searched
        self._unfinished = folder.path / "unfinished.pt"

    @classmethod
    def start(cls, plan: Plan) -> "Study":
        study = cls(plan, new_run(plan.settings.output_dir))
        study._save_trials()
        plan.save(study.folder.plan)
        return study

    @classmethod
    def resume(cls, plan: Plan, folder: RunFolder) -> "Study":
        with naming(folder.comparison):
            try:
                trials = [Trial.from_data(each) for each in json.loads(folder.comparison.read_bytes())]
            except (ValueError, KeyError, TypeError) as error:
                raise ConfigError(f"it is damaged ({error}).") from None
        if plan != Plan.load(folder.plan):
            plan.save(folder.plan)
        return cls(plan, folder, trials)

    @property
    def seeds(self) -> range:
        return range(self.plan.settings.seed, self.plan.settings.seed + self.plan.seeds)

    @property
    def search_seeds(self) -> range:
        return self.seeds if self.plan.is_sweep else self.seeds[:1]

    def run(self) -> list[Trial]:
        """Each config's trials, at its best rate if that is searched. Ctrl-C saves, and raises `KeyboardInterrupt`."""
        if search := self.plan.search:
            for name in self.plan.presets:
                self.rates[name] = self._best_rate(name, search)
        trials = [self._trial(name, seed, rate) for seed in self.seeds for name, rate in self.rates.items()]
        self._unfinished.unlink(missing_ok=True)
        return trials

    def preset_of(self, name: str, rate: float | None) -> Preset:
        return self.plan.presets[name] if rate is None else with_rate(self.plan.presets[name], rate)

    def _best_rate(self, name: str, search: Search) -> float:
        config = self.plan.presets[name].optimizer
        key = rate_key(config)
        due, losses = sorted(search.first_rates) or [config.settings()[key]], dict[float, float]()
        while True:
            for rate in due:
                trials = [self._trial(name, seed, rate) for seed in self.search_seeds]
                losses[rate] = statistics.fmean(trial.loss for trial in trials)
            tried = Tried(losses, statistics.fmean(trial.first_loss for trial in trials))
            further = tried.next_rate(search.factor)
            if further is None:
                break
            if limit := self._limit(name, further, len(losses), search):
                warn(f"The search for {name} stopped before {key}={further:g}, which may be better. {limit}")
                break
            due = [further]
        if not tried.has_learnt:
            warn(f"No {key} that was tried lowers the held-out loss of {name}. Check the images, or train for longer.")
        return tried.best

    def _limit(self, name: str, rate: float, count: int, search: Search) -> str | None:
        try:
            self.preset_of(name, rate)
        except ConfigError as error:
            return str(error)
        return f"Resume it with a --most-rates above {count}." if count >= search.most_rates else None

    def _trial(self, name: str, seed: int, rate: float | None) -> Trial:
        for known in self.trials:
            if (known.name, known.seed, known.rate) == (name, seed, rate):
                return known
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
        total = "" if self.plan.search else f" of {len(self.rates) * self.plan.seeds}"
        at_rate = "" if rate is None else f" at {rate_key(preset.optimizer)}={rate:g}"
        label = f"Run {len(self.trials) + 1}{total}, {name}{at_rate}, seed {seed}"
        trial = self._finish(run, label)
        note(f"{label}: {'diverged' if trial.diverged else f'held-out loss {trial.loss:#.4g}'}.")
        return trial

    def _known_first_loss(self, name: str, seed: int) -> float:
        """NaN, unless an earlier trial began with the same model. A new LoRA changes no output."""

        def start(name: str, seed: int) -> tuple[object, ...]:
            settings = self.plan.presets[name].train_settings
            return settings.precision, settings.model or seed

        same = (each.first_loss for each in self.trials if start(each.name, each.seed) == start(name, seed))
        return next(same, math.nan)

    def _finish(self, run: TrialRun, label: str) -> Trial:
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

            self.trials.append(run.finish(on_step))
            self._save_trials()
        if stop.is_set():
            raise KeyboardInterrupt
        return self.trials[-1]

    def _save_trials(self) -> None:
        write_text(self.folder.comparison, to_json([asdict(trial) for trial in self.trials]))
