"""Runs a comparison or a sweep. Its course follows from the finished trials alone, so resuming is running it again."""

import json
import statistics
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import asdict

from typing_extensions import Self

from stepforge.errors import ConfigError, naming
from stepforge.lab.runs import RunFolder, new_run
from stepforge.lab.studies.plan import Plan, Search
from stepforge.lab.studies.rate_search import Tried, rate_key, with_rate
from stepforge.lab.studies.trial import Trial, first_loss_of
from stepforge.notices import note, warn
from stepforge.presets import Preset
from stepforge.trainer_files.documents.json_text import to_json
from stepforge.utils.files import write_text


class Study(ABC):
    kind = Trial

    def __init__(self, plan: Plan, folder: RunFolder, trials: Sequence[Trial] = ()) -> None:
        self.plan, self.folder, self.trials = plan, folder, list(trials)
        self.rates: dict[str, float | None] = dict.fromkeys(plan.presets)  # each config's best, if it is searched

    @classmethod
    @abstractmethod
    def begin(cls, plan: Plan, varied: Collection[str]) -> Self:
        """Refuse what cannot run, and then `_start`. `varied` are the keys that have lists of values."""

    @classmethod
    def _start(cls, plan: Plan) -> Self:
        study = cls(plan, new_run(plan.settings.output_dir))
        study._save_trials()
        plan.save(study.folder.plan)
        return study

    @classmethod
    def resume(cls, plan: Plan, folder: RunFolder) -> Self:
        with naming(folder.comparison):
            try:
                trials = [cls.kind.from_data(each) for each in json.loads(folder.comparison.read_bytes())]
            except (ValueError, KeyError, TypeError) as error:
                raise ConfigError(f"it is damaged ({error}).") from None
        if plan != Plan.load(folder.plan):
            plan.save(folder.plan)
        return cls(plan, folder, [trial for trial in trials if not trial.has_failed])

    @property
    def seeds(self) -> range:
        return range(self.plan.settings.seed, self.plan.settings.seed + self.plan.seeds)

    @property
    def search_seeds(self) -> range:
        return self.seeds if self.plan.is_sweep else self.seeds[:1]

    def run(self) -> list[Trial]:
        """Each config's trials, at its best rate if that is searched."""
        if search := self.plan.search:
            for name in self.plan.presets:
                self.rates[name] = self._best_rate(name, search)
        return [self._trial(name, seed, rate) for seed in self.seeds for name, rate in self.rates.items()]

    def preset_of(self, name: str, rate: float | None) -> Preset:
        preset = self.plan.presets[name]
        return preset if rate is None else with_rate(preset, rate, keeps_ratios=self.plan.trainer is not None)

    def _best_rate(self, name: str, search: Search) -> float:
        config = self.plan.presets[name].optimizer
        key = rate_key(config)
        due, losses = sorted(search.first_rates) or [config.settings()[key]], dict[float, float]()
        while True:
            for rate in due:
                losses[rate] = statistics.fmean(self._trial(name, seed, rate).loss for seed in self.search_seeds)
            own = [each for each in self.trials if each.name == name and each.seed in self.search_seeds]
            tried = Tried(losses, first_loss_of(own))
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
        total = "" if self.plan.search else f" of {len(self.rates) * self.plan.seeds}"
        at_rate = "" if rate is None else f" at {rate_key(self.plan.presets[name].optimizer)}={rate:g}"
        label = f"Run {len(self.trials) + 1}{total}, {name}{at_rate}, seed {seed}"
        self._train(name, seed, rate, label)
        note(f"{label}: {self._outcome(self.trials[-1])}.")
        return self.trials[-1]

    @abstractmethod
    def _train(self, name: str, seed: int, rate: float | None, label: str) -> None:
        """Run one trial, and `_record` it."""

    def _outcome(self, trial: Trial) -> str:
        return "diverged" if trial.diverged else f"held-out loss {trial.loss:#.4g}"

    def _record(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._save_trials()

    def _save_trials(self) -> None:
        write_text(self.folder.comparison, to_json([asdict(trial) for trial in self.trials]))
