"""`KeepBest`, which every trainer's plugin and a user's own loop drive."""

import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepforge.best import interval
from stepforge.best.average import Average, weights_restored
from stepforge.best.files import BestFiles
from stepforge.best.isolation import fixed_randomness, in_eval_mode
from stepforge.best.settings import BestSettings, wanted
from stepforge.core.checkpoint.files import load_checkpoint, save_checkpoint
from stepforge.diagnostics.journal import link_to
from stepforge.diagnostics.length import judge_length
from stepforge.diagnostics.scores import FINISHED, OUT_OF_PATIENCE, Score, Scores
from stepforge.errors import ConfigError, StateError, one_line
from stepforge.notices import note
from stepforge.utils.commands import own_command
from stepforge.utils.files import user_path
from stepforge.utils.models import models_of
from stepforge.utils.ranks import by_leader, has_ranks

LEVELS = (0.125, 0.375, 0.625, 0.875)  # the timesteps to score at, as shares of the schedule
BACKUP = "stepforge-best.pt"
# Each is called on the thread that steps, after every score and at the end.
listeners: list[Callable[[Scores], None]] = []

_FORMAT_KEY, _FORMAT_VERSION = "stepforge_best", 1
_HAS_MOVED = 0.005  # a share of the first loss

Result = TypeVar("Result")


class KeepBest:
    """Scores an average of the weights on held-out images, and saves each new best.

        best = stepforge.KeepBest(optimizer, held_out_loss, save, "out/model-best.safetensors", steps=1000)
        best.start()
        for batch in batches:
            ...
            optimizer.step()
            if best.step(loss):  # patience has run out
                break
        best.finish()

    `weights` is an optimizer, a module, or several optimizers or tensors. `loss()` gives one loss for each held-out
    image, or their mean. It runs without gradients, with `models` in eval mode and the global generators seeded, so it
    draws the same noise each time. `save(path)` writes the model to the file or folder that it is given.

    `steps` is the length of the run, and `held_out` a text that changes with the images. Under torch.distributed every
    rank makes every call, unless `together` is off. The other keywords override the optimizer's config.
    """

    def __init__(
        self,
        weights: Any,
        loss: Callable[[], Any],
        save: Callable[[Path], object],
        path: str | os.PathLike[str],
        *,
        steps: int | None = None,
        models: Iterable[nn.Module] | None = None,
        held_out: str = "",
        together: bool = True,
        settings: BestSettings | None = None,
        keep_best_every: float | None = None,
        keep_best_decay: float | None = None,
        patience: int | None = None,
    ) -> None:
        self._optimizers, self._weights = _optimizers_and_weights(weights)
        given = {"keep_best_every": keep_best_every, "keep_best_decay": keep_best_decay, "patience": patience}
        given = {name: value for name, value in given.items() if value is not None}
        self.settings = wanted(self._optimizers, {**(settings._asdict() if settings else {}), **given, "keep_best": 1})
        self._loss, self._save = loss, save
        self._models = models_of(self._weights) if models is None else list(models)
        self._files = BestFiles(user_path(path).absolute())
        self._average = Average(self._weights, self.settings.keep_best_decay)
        self._is_shared = together and has_ranks()
        self._rank = dist.get_rank() if self._is_shared else 0
        if not (self._weights or self._is_shared):  # a pipeline's stage may have none
            raise ConfigError("KeepBest got no trained weights.")
        self._every = interval.in_steps(self.settings.keep_best_every, steps)
        self.scores = Scores(self._files.model.name, uuid.uuid4().hex, held_out, planned=steps)
        self.steps_done = 0
        self._training: list[Any] = [0.0, 0]  # the sum of the losses since the last score, and their count
        self._costs = [0.0]  # the seconds of the latest scores
        self._seconds_at_score = self._clock = 0.0

    @property
    def path(self) -> Path:
        return self._files.model

    def start(
        self, step: int = 0, backup: str | os.PathLike[str] | None = None, *, state: Mapping[str, Any] | None = None
    ) -> None:
        """Call it before the first step. A resumed run gives its steps so far, and its `back_up` or `state_dict`."""
        if not isinstance(step, Integral) or step < 0:
            raise ConfigError(f"start() first takes the number of steps so far, and not {step!r}.")
        self.steps_done, self._clock = int(step), time.perf_counter()
        with self._timed():
            earlier = self._agreed(self._files.open)
            state = self._restore(state or self._read_backup(backup)) if step else None
            if not state or not self._average.load_state_dict(state["average"]):
                self._average.restart(step)
            if not (step and earlier and self._continue(earlier, is_known=state is not None)):
                self._score(None, is_candidate=step > 0)
        if self.is_out_of_patience:
            self._say("The run has already stopped improving. To train on all the same, set patience=0.")
        link_to(self._files.record, self.scores)
        count = len(self.scores.scores[0].losses)
        on = f" on {count} held-out images" if count > 1 else ""
        self._say(f"keep_best scores the run{on}, and keeps its best weights as {self.path}.")

    def step(self, training_loss: Tensor | float | None = None) -> bool:
        """Call it after every step of the optimizer. True means that patience has run out, and the run should end."""
        if not self.scores.scores:
            raise ConfigError("Call KeepBest's start() before the first step, so that it scores the untrained model.")
        self.steps_done += 1
        if training_loss is not None:  # summed where it is, so that the CPU does not wait for a card
            loss = training_loss.detach().float().mean() if isinstance(training_loss, Tensor) else training_loss
            self._training = [self._training[0] + loss, self._training[1] + 1]
        is_due = self._is_due()
        if not (is_due or self._average.is_due(self.steps_done)):
            return False
        with self._timed():
            self._average.update(self.steps_done)
            if is_due:
                with self._survived():
                    self._score(self._average.show)
        if not (is_due and self.is_out_of_patience):
            return False
        self._say(f"The held-out loss has had no new best in {self.settings.patience} scores, so the run ends here.")
        return True

    def finish(self, last: AbstractContextManager[object] | None = None) -> None:
        """Call it after the last step. Inside `last`, the model holds the weights that the trainer hands over."""
        record, was_stalled = self.scores, self.is_out_of_patience and self.steps_done != self.scores.planned
        with self._timed(), self._survived():
            self._average.update(self.steps_done)
            if record.steps < self.steps_done:
                self._score(self._average.show)
            if self.steps_done:
                self._score(None, last=last or _averaged(self._optimizers))
        record.ended = OUT_OF_PATIENCE if was_stalled else FINISHED
        with self._survived():
            self._publish()
        length = judge_length(record)
        self._say(f"{length.title}. {length.text} To see the losses: {own_command('report', self._files.record)}")

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs beside the record on disk."""
        progress = {"run": self.scores.run, "step": self.steps_done, "training": list(map(float, self._training))}
        return {_FORMAT_KEY: _FORMAT_VERSION, **progress, "average": self._average.state_dict()}

    def back_up(self, folder: str | os.PathLike[str]) -> None:
        """Write `state_dict()` into the folder of a checkpoint. The run can resume without it, so no error ends it."""
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            save_checkpoint(self.state_dict(), self._backup_in(folder))
        except OSError as error:
            note(f"keep_best could not save its average, and training goes on. {one_line(error)}")

    # Resuming

    def _backup_in(self, folder: str | os.PathLike[str]) -> Path:
        return Path(folder, BACKUP.replace(".", f"-rank{self._rank}.") if self._rank else BACKUP)

    def _read_backup(self, folder: str | os.PathLike[str] | None) -> Any:
        try:
            return load_checkpoint(self._backup_in(folder)) if folder and self._backup_in(folder).exists() else None
        except StateError as error:
            note(str(error))
            return None

    def _restore(self, state: Any) -> Any:
        """The state, if it is of this very step."""
        if isinstance(state, Mapping) and state.get(_FORMAT_KEY) == _FORMAT_VERSION:
            self.scores.run = state["run"]
            if state["step"] == self.steps_done:
                self._training = list(state["training"])
                return state
        if self.settings.keep_best_decay:
            self._say(f"keep_best has no average from step {self.steps_done:,}, so a new one begins there.")
        return None

    def _continue(self, earlier: Scores, *, is_known: bool) -> bool:
        """Take over the record on disk, unless it is that of another run or of other images."""
        kept = [each for each in earlier.scores if each.step <= self.steps_done]
        if self._agreed(lambda: not kept or (is_known and earlier.run != self.scores.run)):
            return False
        if earlier.held_out != self.scores.held_out:
            self._say("The held-out images have changed, so the earlier losses do not compare, and are not used.")
            return False
        best = earlier.best if self._agreed(self.path.exists) else None
        self.scores = replace(earlier, scores=kept, best=best, last=None, ended="", planned=self.scores.planned)
        self._seconds_at_score = earlier.seconds
        if best:
            self._files.adopt()
            self._say(f"The best so far is step {best.step:,}, with a held-out loss of {best.loss:#.4g}.")
        return True

    # Scoring

    def _is_due(self) -> bool:
        record, step = self.scores, self.steps_done
        if self._every:
            return step % self._every == 0
        since = record.seconds - self._seconds_at_score + time.perf_counter() - self._clock
        return interval.may_be_due(record, step) and self._agreed(
            lambda: interval.is_affordable(record, step, since, self._costs)
        )

    @property
    def is_out_of_patience(self) -> bool:
        """Until the loss first moves, as in a long warm-up, it has not stopped improving."""
        record, patience = self.scores, self.settings.patience
        if not (patience and record.scores):
            return False
        first, *later = record.scores
        has_begun = any(not math.isclose(each.loss, first.loss, rel_tol=_HAS_MOVED) for each in later)
        has_begun |= record.steps * 2 >= (record.planned or math.inf)
        lowest = min([*later, *filter(None, [record.best])], key=lambda each: each.loss, default=first)
        return has_begun and patience <= sum(each.step > lowest.step for each in later)

    def _score(
        self,
        show: Callable[[], None] | None,
        *,
        is_candidate: bool = True,
        last: AbstractContextManager[object] | None = None,
    ) -> None:
        """Score the weights that `show` or `last` puts into the model, and save them if they are the best."""
        record, began = self.scores, time.perf_counter()
        with weights_restored(self._weights), last or nullcontext(), in_eval_mode(self._models):
            if show:
                show()
            torch.clear_autocast_cache()
            score = Score(self.steps_done, self._losses(), is_average=bool(show and self.settings.keep_best_decay))
            if last:
                record.last = score
            else:
                total, count = self._training
                record.scores.append(score := replace(score, training=float(total) / count if count else None))
                self._training = [0.0, 0]
            is_best = is_candidate and score.loss < (record.best.loss if record.best else math.inf)
            is_best = is_best and self._keep(score)
        self._costs = [*filter(None, self._costs[-2:]), time.perf_counter() - began]
        self._seconds_at_score = record.seconds
        if not last:
            self._say(f"Step {score.step:,}: the held-out loss is {score.loss:#.4g}{', a new best' * is_best}.")
            self._publish()

    def _losses(self) -> tuple[float, ...]:
        with fixed_randomness(self._weights):
            found = self._loss()
        items = found.flatten().tolist() if isinstance(found, Tensor) else found
        try:
            own = tuple(map(float, items if isinstance(items, Iterable) else [items]))
        except (TypeError, ValueError):
            kind = type(found).__name__
            raise ConfigError(f"The held-out loss must be a number, or one for each image, and not {kind}.") from None
        losses = self._agreed(lambda: own)
        if not losses:
            raise ConfigError("keep_best has no held-out image to score.")
        if (earlier := self.scores.scores) and len(losses) != len(earlier[0].losses):
            raise ConfigError(f"It got {len(losses)} held-out losses, and {len(earlier[0].losses)} before.")
        return losses

    def _keep(self, score: Score) -> bool:
        """Whether it could be saved."""
        with self._survived():
            self._agreed(self._files.stage)
            failure = None
            try:
                with fixed_randomness(self._weights):
                    self._save(self._files.staged_model)
            except Exception as error:
                failure = one_line(error) or type(error).__name__
            failures = [failure] * (dist.get_world_size() if self._is_shared else 1)
            if self._is_shared:  # it also waits until every rank has written
                dist.all_gather_object(failures, failure)
            if failure := next(filter(None, failures), None):
                self._agreed(self._files.settle)
                raise ConfigError(f"Saving {self.path.name} failed: {failure}")
            self._agreed(lambda: self._files.commit(replace(self.scores, best=score)))
            self.scores.best = score
        return self.scores.best is score

    def _publish(self) -> None:
        self._agreed(lambda: self._files.write(self.scores))
        for listener in tuple(listeners):
            listener(self.scores)

    @contextmanager
    def _survived(self) -> Iterator[None]:
        """A full disk or card costs a score, and not the run. One rank cannot go on after an error of its own."""
        try:
            yield
        except Exception as error:
            if self._is_shared and not isinstance(error, ConfigError | OSError):
                raise
            self._say(f"keep_best failed at step {self.steps_done:,}, and training goes on. {one_line(error)}")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        if self._weights and self._weights[0].is_cuda:  # or the step's own work would count as ours
            torch.cuda.synchronize(self._weights[0].device)
        began = time.perf_counter()
        self.scores.seconds += began - self._clock
        with torch.no_grad():
            yield
        self._clock = time.perf_counter()
        self.scores.scoring_seconds += self._clock - began

    def _agreed(self, work: Callable[[], Result]) -> Result:
        return by_leader(work, self._rank) if self._is_shared else work()

    def _say(self, message: str) -> None:
        if not self._rank:
            note(message)


def _optimizers_and_weights(given: Any) -> tuple[list[Any], list[Tensor]]:
    if isinstance(given, nn.Module):
        given = [each for each in given.parameters() if each.requires_grad]
    items = [given] if hasattr(given, "param_groups") or isinstance(given, Tensor) else list(given)
    optimizers = [each for each in items if not isinstance(each, Tensor)]
    weights = [each for each in items if isinstance(each, Tensor)]
    weights += [param for each in optimizers for group in each.param_groups for param in group["params"]]
    return optimizers, list({id(each): each for each in weights if each.is_floating_point()}.values())


@contextmanager
def _averaged(optimizers: Iterable[Any]) -> Iterator[None]:
    """The optimizers' own averages, as a trainer saves them."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            if hasattr(optimizer, "averaged_weights"):
                stack.enter_context(optimizer.averaged_weights())
            elif hasattr(optimizer, "eval"):
                optimizer.eval()
                stack.callback(optimizer.train)
        yield
