"""Runs keep_best in one of ai-toolkit's training processes, with its own validation and its own saver.

Both are called on a shallow copy of the process, so whatever they set or log is lost with that copy.
"""

import copy
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path
from typing import Any

from stepforge.best.keeper import LEVELS, KeepBest
from stepforge.best.settings import BestSettings
from stepforge.errors import ConfigError
from stepforge.jobs.job import Lookup
from stepforge.jobs.trainers.ai_toolkit.validation import obstacles, validation_items
from stepforge.plugins.attaching.wrapping import Call, wrap

_BACKUP = ".stepforge"  # a folder of its own, because ai-toolkit resumes from any file that starts like the job's name


def refuse_unfit(process: Any) -> None:
    if not hasattr(process, "validate"):
        raise ConfigError("keep_best needs ai-toolkit's validation, and this version has none. Update ai-toolkit.")
    if problems := list(obstacles(process.config, Lookup())):
        raise ConfigError(*problems)
    if not _held_out(process):
        first = Path(validation_items(process.config)[0]["image_path"]).absolute()
        raise ConfigError(f"keep_best finds none of the images of train.validation_config. The first is {first}.")
    if process.accelerator.num_processes > 1:
        raise ConfigError("In ai-toolkit, keep_best works only on one GPU. Train on one, or switch keep_best off.")


def _held_out(process: Any) -> list[dict[str, Any]]:
    return [item for item in validation_items(process.config) if Path(item["image_path"]).exists()]


def _like(original: Any, **changes: Any) -> Any:
    other = copy.copy(original)
    vars(other).update(changes)
    return other


class Keeping:
    """Make it once the process has its optimizer. `module` is the one that defines ai-toolkit's base process."""

    def __init__(self, module: Any, process: Any, settings: BestSettings) -> None:
        self._module, self.process, self._settings, self._optimizer = module, process, settings, process.optimizer
        self._train = copy.copy(process.train_config)  # do_random_cfg edits the guidance at every step
        self._every = max(self._train.gradient_accumulation_steps, 1)  # ai-toolkit's steps in one of the optimizer
        self._items, self._backup = _held_out(process), Path(process.save_root, _BACKUP)
        self._keeper: KeepBest | None = None
        self._training_loss: float | None = None
        self._has_stalled = False
        # ai-toolkit resumes from, and prunes, whatever starts with the job's name.
        self._name = f"best_{process.job.name}"
        if any(fnmatch(self._name, f"{name}*") for name in (process.job.name, process.name)):
            self._name = f"_{self._name}"
        wrap(process, "hook_train_loop", "", self._take_step)
        wrap(process, "end_step_hook", "", self._end_step)

    def range(self, *bounds: int) -> Iterable[int]:
        """Stands in for `range` in the module, since the loop over the steps has no other way to end early."""
        is_loop = bounds == (self.process.step_num, self._train.steps)
        return self._steps(range(*bounds)) if is_loop else range(*bounds)

    def back_up(self) -> None:
        if self._keeper:
            self._keeper.back_up(self._backup)

    def _steps(self, steps: Iterable[int]) -> Iterator[int]:
        process, encoders = self.process, self.process.sd.text_encoder
        models = [process.sd.unet, process.network, *(encoders if isinstance(encoders, list) else [encoders])]
        if process.is_fine_tuning:
            is_folder = process.save_config.save_format == "diffusers"
        else:
            is_folder = process.sd.is_multistage and process.network_config.split_multistage_loras
        self._backup.mkdir(exist_ok=True)
        self._keeper = KeepBest(
            self._optimizer,
            self._losses,
            self._save,
            Path(process.save_root, self._name if is_folder else f"{self._name}.safetensors"),
            settings=self._settings,
            steps=self._train.steps // self._every,
            models=[each for each in models if each is not None],
            held_out=repr([self._train.validation_config.resolution, *map(_identity, self._items)]),
        )
        self._keeper.start(process.step_num // self._every, self._backup)
        yield from takewhile(lambda _: not self._has_stalled, steps)
        self._keeper.finish(process.ema and process.ema.average_parameters())

    def _take_step(self, call: Call) -> Any:
        if not self._keeper:
            raise ConfigError("keep_best does not know the training loop of this ai-toolkit. Upgrade stepforge.")
        losses = call()
        self._training_loss = losses["loss"]
        return losses

    def _end_step(self, call: Call) -> Any:
        """ai-toolkit has just counted the step, so every save has the same number as the average beside it."""
        if self._keeper and self.process.step_num % self._every == 0:
            self._has_stalled = self._keeper.step(self._training_loss)
        return call()

    def _losses(self) -> list[float]:
        cache = self.process._validation_cache
        embeds = self._encoded() if self._train.train_text_encoder else cache["embeds"]
        images = zip(cache["latents"], cache["noise"], embeds, strict=True)
        return [sum(self._loss(*image, level) for level in LEVELS) / len(LEVELS) for image in images]

    def _loss(self, latents: Any, noise: Any, embeds: Any, level: float) -> float:
        """One level at a time takes the least memory, and Wan 2.2 picks one transformer for a whole batch."""
        validation = _like(self._train.validation_config, validation_sigmas=[level])
        process = self._aside(train_config=_like(self._train, validation_config=validation), additional_logs={})
        process._validation_cache = {"latents": [latents], "noise": [noise], "embeds": [embeds]}
        process.validate()
        return float(process.additional_logs["val/loss"])

    def _encoded(self) -> list[Any]:
        """ai-toolkit encodes the prompts once at the start, which would hide what a text encoder has learnt since."""
        model, trigger = self.process.sd, self.process.trigger_word
        prompts = [item.get("prompt", "") for item in self._items]
        if trigger is not None:
            prompts = [model.inject_trigger_into_prompt(each, trigger, add_if_not_present=False) for each in prompts]
        with _applied(self.process.network or self._module.BlankNetwork()):
            return [model.encode_prompt([prompt]) for prompt in prompts]

    def _save(self, path: Path) -> None:
        process = self._aside(save_root=str(path.parent), meta=copy.deepcopy(self.process.meta))
        process.job, process.clean_up_saves = _like(process.job, name=self._name), lambda: None
        with redirect_stdout(io.StringIO()):  # it would name the staged path
            self._module.BaseSDTrainProcess.save(process)
        if not path.exists() and (files := list(path.parent.iterdir())):  # some models name their files themselves
            path.mkdir()
            for file in files:
                file.rename(path / file.name)

    def _aside(self, **changes: Any) -> Any:
        """A copy that has no average to put into the model, and no training state to save."""
        return _like(self.process, optimizer=None, ema=None, snr_gos=None, **changes)


def _identity(item: dict[str, Any]) -> tuple[str, int, str]:
    image = Path(item["image_path"])
    return image.name, image.stat().st_size, item.get("prompt", "")


@contextmanager
def _applied(network: Any) -> Iterator[None]:
    multiplier, network.multiplier = network.multiplier, 1.0
    try:
        with network:
            yield
    finally:
        network.multiplier = multiplier
