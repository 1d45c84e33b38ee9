"""A comparison or a sweep in the user's own trainer. Each run is a copy of the config with keep_best on."""

import math
import re
import shutil
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from typing_extensions import Self

from stepforge.diagnostics.scores import SUFFIX, Scores
from stepforge.errors import ConfigError, StepforgeError, naming
from stepforge.lab.studies import process
from stepforge.lab.studies.copies import inside, launcher_of, with_settings
from stepforge.lab.studies.launchers.launcher import Run
from stepforge.lab.studies.plan import OwnTrainer, Plan
from stepforge.lab.studies.rate_search import rate_settings
from stepforge.lab.studies.study import Study
from stepforge.lab.studies.trial import DIVERGED, FAILED, RUINED, KeptTrial, Trial
from stepforge.notices import note, silenced, warn
from stepforge.trainer_files import hook_file
from stepforge.trainer_files.documents import read_document
from stepforge.utils.files import atomic_writer

_POLL, _ASLEEP = 0.5, 10  # seconds. A longer wait was the computer's sleep, and no fault of the trainer
_LATE = 10  # times the longest wait for a score so far
_FEWEST_RATES = 3  # the best, and a worse one on either side
_NOT_FINITE = re.compile(r"\wError: .*(\bnan\b|non-?finite|not finite)", re.IGNORECASE)


class OwnTrainerStudy(Study):
    """A run that was cut short starts again, since a trainer's resumed run need not equal an unbroken one."""

    kind = KeptTrial

    @property
    def trainer(self) -> OwnTrainer:
        assert self.plan.trainer
        return self.plan.trainer

    @classmethod
    def begin(cls, plan: Plan, varied: Collection[str]) -> Self:
        """The copies are saved, so that the user may go on editing the config."""
        from stepforge.lab.studies.preparing import prepared  # it needs torch, which a resumed study does not

        plan, copies = prepared(plan)
        study = cls._start(plan)
        for name, document in copies.items():
            with atomic_writer(study._copy_of(name)) as stream:
                stream.write(document.to_bytes())
        return study

    def _copy_of(self, name: str) -> Path:
        return self.folder.path / f"config-{[*self.plan.presets].index(name) + 1}{Path(self.trainer.config).suffix}"

    def _train(self, name: str, seed: int, rate: float | None, label: str) -> None:
        home, began = self.folder.path.absolute(), time.monotonic()
        own = "-".join([self._copy_of(name).stem, *([] if rate is None else [f"rate-{rate}"]), f"seed-{seed}"])
        run, log, lock = Run(home / own, home / "cache", seed), home / own / "log.txt", home / ".trainer.lock"
        with FileLock(lock):  # the trainer of a killed sweep may take some seconds to end
            if run.folder.exists():
                shutil.rmtree(run.folder)
        for folder in (run.folder, run.cache):
            folder.mkdir(exist_ok=True)
        with naming(self._copy_of(name)):
            document = replace(read_document(self._copy_of(name)), path=Path(self.trainer.config))
        with silenced(), inside(self.trainer.start_folder), hook_file.assuming(self.trainer.attached):
            settings = {} if rate is None else rate_settings(self.plan.presets[name].optimizer, rate)
            document = with_settings(document, settings, diagnostics_in=run.folder / "diagnostics")
            launcher = launcher_of(document, Path(self.trainer.root), Path(self.trainer.python))
            command, file = launcher.command(launcher.write(run), run), launcher.reader.file
            variables = launcher.variables(run)
        note(f"{label} starts. Its log is {self.folder.path / own / log.name}.")
        trial = KeptTrial(name, seed, rate=rate)
        with process.started(
            command, file.trainer_name, variables, Path(self.trainer.start_folder), log, lock
        ) as child:
            fault = self._follow(child, trial, log)
        tail, trial.duration = process.end_of(log), time.monotonic() - began
        if fault and trial.has_failed and math.isfinite(trial.first_loss) and _NOT_FINITE.search(tail):
            trial.ended, fault = DIVERGED, ""
        if trial.has_failed or (trial.ended == DIVERGED and trial.loss >= trial.first_loss):
            trial.best_step, trial.best_losses = None, []
        if fault:
            message = f"{label}: {file.title} {fault}. The end of {log}:\n{tail}"
            if trial.has_failed and (not self.trials or self.trials[-1].has_failed):
                raise StepforgeError(message)
            warn(message)
        self._record(trial)

    def _follow(self, child: subprocess.Popen[bytes], trial: KeptTrial, log: Path) -> str:
        """Fill in the trial until the run is over or should be. Returns what went wrong, if anything did."""
        limit, path, size, longest = self.trainer.hang_minutes * 60, None, 0, 0.0
        now = written = scored = 0.0
        while True:
            before = time.monotonic()
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL)
            now, count = now + min(time.monotonic() - before, _ASLEEP), len(trial.steps)
            if path := path or _record_in(log.parent):
                self._take(trial, path)
            if len(trial.steps) > count:
                if not math.isfinite(trial.first_loss):
                    return "gave a held-out loss that is not a number, before any training"
                longest, scored = max(longest, now - scored), now
                note(self._progress(trial, now))
                if not trial.held_out_losses[-1] < RUINED * trial.first_loss:
                    trial.ended = DIVERGED
                    return ""
            if child.returncode is not None:
                unscored = "ended before keep_best had scored the whole run" * trial.has_failed
                return f"stopped with exit status {child.returncode}" if child.returncode else unscored
            if size != (size := log.stat().st_size):
                written = now
            is_overdue = len(trial.steps) > 1 and now - scored > max(limit, _LATE * longest)
            if now - max(written, scored) > limit or is_overdue:
                return f"made no progress for {_in_words(now - scored)}, and was ended (see --hang-minutes)"

    def _take(self, trial: KeptTrial, path: Path) -> None:
        try:
            record = Scores.read(path)
        except ConfigError:  # as on Windows while it is replaced
            return
        trial.images, trial.planned = f"{record.held_out} ({len(record.scores[0].losses)})", record.planned
        for other in self.trials:
            if isinstance(other, KeptTrial) and not other.has_failed:
                if other.images != trial.images:
                    raise ConfigError("The held-out images differ from the earlier runs', so losses would not compare.")
                if other.planned != trial.planned:
                    raise ConfigError(f"This run has {trial.planned} steps, and the earlier ones had {other.planned}.")
        pace = record.seconds / max(record.steps, 1)
        trial.steps = [each.step for each in record.scores]
        trial.held_out_losses = [each.loss for each in record.scores]
        trial.seconds, trial.step_ms = [pace * step for step in trial.steps], pace * 1e3
        trial.first_loss, trial.ended = record.scores[0].loss, record.ended or FAILED
        if record.best:
            trial.best_step, trial.best_losses = record.best.step, list(record.best.losses)
            trial.model = path.with_name(record.model).relative_to(self.folder.path.absolute()).as_posix()

    def _progress(self, trial: KeptTrial, seconds: float) -> str:
        step = trial.steps[-1]
        said = f"  Step {step:,}{f' of {trial.planned:,}' if trial.planned else ''}"
        said += f": held-out loss {trial.held_out_losses[-1]:#.4g}."
        if not (step and trial.planned):
            return said
        left = trial.step_ms / 1e3 * max(trial.planned - step, 0)
        said += f" About {_in_words(left)} left in this run"
        further = ", unless the search goes further" * bool(self.plan.search)
        if not (more := self._runs_to_come(trial)):
            return f"{said}{further}."
        done = [each.duration for each in self.trials if isinstance(each, KeptTrial) and not each.diverged]
        each = (sum(done) + seconds + left) / (len(done) + 1)
        return f"{said}, and {_in_words(left + more * each)} with the next{f' {more}' * (more > 1)}{further}."

    def _runs_to_come(self, current: Trial) -> int:
        search, count = self.plan.search, 0
        for name in self.plan.presets:
            begun = [each for each in (*self.trials, current) if each.name == name]
            rates = {each.rate for each in begun} | {*(search.first_rates if search else ())}
            searched = max(len(rates), min(_FEWEST_RATES, search.most_rates)) if search else 1
            count += (searched - 1) * len(self.search_seeds) + self.plan.seeds - len(begun)
        return max(count, 0)

    def _outcome(self, trial: Trial) -> str:
        assert isinstance(trial, KeptTrial)
        if trial.best_step is None:
            return trial.ended
        return f"best held-out loss {trial.loss:#.4g}, at step {trial.best_step:,} ({trial.ending})"


def _record_in(folder: Path) -> Path | None:
    """Hidden folders hold what is still being saved."""
    with suppress(OSError):  # the trainer may remove a folder meanwhile
        for path in folder.rglob(f"*{SUFFIX}"):
            if not any(part.startswith(".") for part in path.relative_to(folder).parts):
                return path
    return None


def _in_words(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
