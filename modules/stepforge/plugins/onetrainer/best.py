"""keep_best in OneTrainer. It needs nothing of the optimizer, so it also serves those that OneTrainer builds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stepforge.best import keeper
from stepforge.best.settings import BestSettings
from stepforge.diagnostics.length import judge_length
from stepforge.diagnostics.scores import Scores, scores_path
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.onetrainer.attachment import Plugin
from stepforge.plugins.onetrainer.held_out import HeldOut

_TRAINING_LOSS = "loss/train_step"


def best_path(config: Any) -> Path:
    """Beside the output model. OneTrainer puts a single file into a destination that is a folder."""
    output = Path(os.path.abspath(config.output_model_destination))  # noqa: PTH100  # a link's best lies beside it
    suffix = config.output_model_format.file_extension()
    if suffix and output.is_dir():
        return output / f"{config.save_filename_prefix}best{suffix}"
    return output.with_name(f"{output.name.removesuffix(suffix)}-best{suffix}")


def _resumed_from(config: Any) -> Any:
    """People also resume by naming a backup as the model to start from."""
    names = config.model_names()
    named = {"LORA": names.lora, "EMBEDDING": names.embedding and names.embedding.model_name}
    last = config.continue_last_backup and config.get_last_backup_path()
    return last or named.get(config.training_method.name, names.base_model)


class BestRun:
    """Follows one trainer's loop. It patches only that trainer's own objects, since the window's runs share a process.

    With several GPUs only the first has one. The others wait for it where OneTrainer passes on its commands.
    """

    def __init__(self, plugin: Plugin, trainer: Any, settings: BestSettings, commands: Any) -> None:
        self._plugin, self._trainer, self._settings, self._commands = plugin, trainer, settings, commands
        config = self._config = trainer.config
        # The window can change its config during the run.
        self._path, self._format, self._dtype = best_path(config), config.output_model_format, config.output_dtype
        self._saver = trainer.model_saver.save
        self._keeper: keeper.KeepBest | None = None
        self._training_loss: float | None = None

    def begin(self, steps: int) -> None:
        """Call it as OneTrainer makes its schedule, when a schedule-free optimizer has left its eval mode."""
        trainer, config, model = self._trainer, self._config, self._trainer.model
        held_out = HeldOut(trainer)

        def loss() -> list[float]:
            with self._on_loan("Scoring held-out images"):
                return held_out.losses()

        # Adapters are no part of the modules that they change, and OneTrainer's own validation leaves their dropout on.
        parts = [part for part in vars(model).values() if isinstance(part, torch.nn.Module)]
        parts += [each for part in vars(model).values() if hasattr(part, "lora_modules") for each in part.modules()]
        self._keeper = keeper.KeepBest(
            [model.optimizer, *trainer.parameters],
            loss,
            self._save,
            self._path,
            settings=self._settings,
            steps=steps,
            models=parts,
            held_out=held_out.fingerprint,
            together=False,
        )
        wrap(trainer.tensorboard, "add_scalar", "tag scalar_value", self._hear_loss)
        wrap(trainer.model_saver, "save", "output_model_destination", self._back_up)
        wrap(model.train_progress, "next_step", "", self._after_batch)
        done = model.train_progress.global_step // config.gradient_accumulation_steps
        self._wait_for_card()
        self._keeper.start(done, _resumed_from(config) if done else None)

    def follow(self, train: Call) -> None:
        """Run OneTrainer's loop, and score what it will save as its output."""
        keeper.listeners.append(self._tell_window)
        try:
            train()
            if self._keeper is not None:
                self._wait_for_card()
                self._keeper.finish(self._own_ema() if self._trainer.model.ema else None)
        finally:
            keeper.listeners.remove(self._tell_window)

    def _tell_window(self, scores: Scores) -> None:
        self._plugin.length = judge_length(scores)
        self._plugin.scores_file = scores_path(self._path) if scores.best else None

    def _hear_loss(self, call: Call) -> Any:
        if call["tag"] == _TRAINING_LOSS:
            self._training_loss = call["scalar_value"]
        return call()

    def _after_batch(self, call: Call) -> None:
        call()
        accumulation = self._config.gradient_accumulation_steps
        if self._keeper is None or self._trainer.model.train_progress.global_step % accumulation:
            return
        self._wait_for_card()
        if self._keeper.step(self._training_loss):
            self._commands.stop()

    def _back_up(self, call: Call) -> None:
        call()
        folder = Path(call["output_model_destination"])
        if self._keeper is not None and folder.parent == Path(self._config.workspace_dir, "backup"):
            self._keeper.back_up(folder)

    def _save(self, path: Path) -> None:
        """A whole model is saved from RAM, as OneTrainer does it. An adapter is not worth moving the model for."""
        trainer, is_whole = self._trainer, self._config.training_method.name not in ("LORA", "EMBEDDING")
        with self._on_loan("Saving the best model"):
            if is_whole:
                self._move_off_card()
            self._saver(trainer.model, self._config.model_type, self._format, str(path), self._dtype.torch_dtype())
            if is_whole:
                trainer.model_setup.setup_train_device(trainer.model, self._config)

    @contextmanager
    def _own_ema(self) -> Iterator[None]:
        self._trainer.model.ema.copy_ema_to(self._trainer.parameters, store_temp=False)  # the keeper puts them back
        yield

    @contextmanager
    def _on_loan(self, status: str) -> Iterator[None]:
        """Hand the model back fit for training. After an error, offloaded layers may be anywhere."""
        self._trainer.callbacks.on_update_status(status)
        try:
            yield
        except Exception:
            self._move_off_card()
            self._trainer.model_setup.setup_train_device(self._trainer.model, self._config)
            raise
        finally:
            self._wait_for_card()

    def _move_off_card(self) -> None:
        model = self._trainer.model
        model.evict() if hasattr(model, "evict") else model.to(self._trainer.temp_device)  # the second in older ones

    def _wait_for_card(self) -> None:
        """Offloaded layers move on another stream, which would race with reading and swapping the weights."""
        if (device := self._trainer.train_device).type != "cpu":
            torch.get_device_module(device).synchronize()
