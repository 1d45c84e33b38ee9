"""keep_best in the scripts that derive from sd-scripts' NetworkTrainer.

Their run is one long function, whose models and saver are local variables. They are read from its frame.
"""

import copy
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import walk_stack
from types import FrameType, SimpleNamespace
from typing import Any

from accelerate.utils import send_to_device

from stepforge.best.keeper import BACKUP, LEVELS, KeepBest
from stepforge.best.settings import BestSettings
from stepforge.core.checkpoint.files import load_checkpoint
from stepforge.errors import ConfigError, StateError
from stepforge.jobs.trainers.kohya.validation import WITH_DEEPSPEED, no_validation
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.kohya.best_arguments import overridden
from stepforge.plugins.kohya.held_out import HeldOut

_STEP_START = "args accelerator network text_encoders unet weight_dtype"
_PROCESSING = f"""{_STEP_START} vae noise_scheduler vae_dtype text_encoding_strategy tokenize_strategy
train_text_encoder train_unet"""
_LOCALS = f"{_PROCESSING} optimizer save_dtype global_step initial_step num_update_steps_per_epoch"
_CHANGED = "keep_best cannot follow this script, which has changed ({}). Upgrade stepforge, or switch keep_best off."

Switch = Callable[[], object]


@contextmanager
def _unlogged() -> Iterator[None]:
    """rich draws from the generator that shuffles the data when it first logs a line, so that must not come early."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(level)


class BestRun:
    """Made at the start of the script's `train`, and driven by that from then on."""

    def __init__(self, args: Any, settings: BestSettings) -> None:
        self.args, self._settings, self._frame = args, settings, _training_frame()
        if args.deepspeed:
            raise ConfigError(WITH_DEEPSPEED)
        if args.output_dir is None:
            raise ConfigError("keep_best saves into output_dir, and this run has none.")
        self._trainer = self._frame.f_locals["self"]
        self._keeper: KeepBest | None = None
        self._held_out: HeldOut | None = None
        self._resumed_from: Path | None = None
        self._losses: list[Any] = []  # of the batches in the step that is under way
        self._epoch, self._has_stepped, self._is_over = 0, False, False
        try:
            wrap(self._trainer, "assert_extra_args", "train_dataset_group val_dataset_group", self._on_datasets)
            wrap(self._trainer, "load_target_model", "accelerator", self._on_accelerator)
            wrap(self._trainer, "process_batch", f"{_PROCESSING} batch is_train", self._on_batch)
        except (TypeError, AttributeError) as error:
            raise ConfigError(_CHANGED.format(error)) from None
        self._frame.f_globals["range"] = self._range

    def around(self, train: Switch, evaluate: Switch) -> tuple[Switch, Switch]:
        """The script calls its optimizer's eval() after each step's limit on the norms, and before it saves a state."""
        self._train, self._evaluate = train, evaluate

        def after_step() -> None:
            if self._keeper and self._has_stepped:
                loss, self._losses, self._has_stepped = sum(self._losses) / len(self._losses), [], False
                if self._keeper.step(loss):
                    # The epoch is cut short, so it must not be saved in place of a whole one.
                    self._is_over, self.args.max_train_steps, self.args.save_every_n_epochs = True, 0, None
            evaluate()

        return train, after_step

    def _on_datasets(self, call: Call) -> Any:
        self._held_out = HeldOut(self.args, call["train_dataset_group"], call["val_dataset_group"])
        return call()

    def _on_accelerator(self, call: Call) -> Any:
        accelerator = call["accelerator"]
        accelerator.register_load_state_pre_hook(lambda _, folder: setattr(self, "_resumed_from", Path(folder)))
        accelerator.register_save_state_pre_hook(self._back_up)
        return call()

    def _back_up(self, _models: object, _weights: object, folder: str) -> None:
        if self._keeper:
            self._keeper.back_up(folder)

    def _on_batch(self, call: Call) -> Any:
        if self._keeper is None:
            raise ConfigError(_CHANGED.format("its loop over the epochs was not found"))
        loss = call()
        if call["is_train"]:
            self._losses.append(loss.detach())
            self._has_stepped = call["accelerator"].sync_gradients
        return loss

    def _range(self, *bounds: int) -> Iterable[int]:
        """Stands in for the script's `range` until its epochs begin. It has no way of its own to leave them early."""
        if sys._getframe(1) is not self._frame or bounds[1:] != (self._frame.f_locals.get("num_train_epochs"),):
            return range(*bounds)
        del self._frame.f_globals["range"]
        return self._epochs(range(*bounds))

    def _epochs(self, epochs: range) -> Iterator[int]:
        found = self._frame.f_locals
        if missing := [name for name in _LOCALS.split() if name not in found]:
            raise ConfigError(_CHANGED.format(f"it has no {missing[0]}"))
        self._script = script = SimpleNamespace(**{name: found[name] for name in _LOCALS.split()})
        self._older_saver, args = found.get("save_model"), self.args
        if not ((held_out := self._held_out) and (self._older_saver or hasattr(self._trainer, "_save_model"))):
            raise ConfigError(_CHANGED.format("its datasets or its saver were not found"))
        done, state = _progress_in(self._resumed_from)
        skipped = script.initial_step // args.gradient_accumulation_steps
        left = min(args.max_train_steps - script.global_step, len(epochs) * script.num_update_steps_per_epoch - skipped)
        self._keeper = keeper = KeepBest(
            script.optimizer,
            lambda: [sum(self._loss(batch, level) for level in LEVELS) / len(LEVELS) for batch in held_out],
            self._save,
            Path(args.output_dir, f"{args.output_name or 'last'}-best.{args.save_model_as}").absolute(),
            settings=self._settings,
            steps=done + left,
            models=[script.network, script.unet, *script.text_encoders],
            held_out=held_out.digest,
        )
        self._epoch = epochs.start
        keeper.start(done, state=state)
        for epoch in epochs:
            self._epoch = epoch + 1
            yield epoch
            if self._is_over:
                break
        keeper.finish(self._as_saved())

    @contextmanager
    def _as_saved(self) -> Iterator[None]:
        self._evaluate()
        try:
            yield
        finally:
            self._train()

    @_unlogged()
    def _loss(self, batch: dict[str, Any], level: float) -> float:
        script, args = self._script, self.args
        least, most = args.min_timestep or 0, args.max_timestep or script.noise_scheduler.config.num_train_timesteps
        timestep = round(least + level * (most - least))
        # Flux and its relatives ignore the range of timesteps. Without any spread, their shift gives exactly the level.
        flow = {"timestep_sampling": "shift", "sigmoid_scale": 0.0, "discrete_flow_shift": level / (1 - level)}
        batch = send_to_device(copy.deepcopy(batch), script.accelerator.device)  # the scripts edit it
        starting, processing = ({key: vars(script)[key] for key in each.split()} for each in (_STEP_START, _PROCESSING))
        with overridden(args, min_timestep=timestep, max_timestep=timestep, gradient_checkpointing=False, **flow):
            self._trainer.on_step_start(**starting, batch=batch, is_train=False)
            try:
                return float(self._trainer.process_batch(**processing, batch=batch, is_train=False))
            finally:  # it moves swapped blocks back, which a backward pass would have done
                self._trainer.on_validation_step_end(**starting, batch=batch)

    @_unlogged()
    def _save(self, path: Path) -> None:
        script, accelerator = self._script, self._script.accelerator
        if not (self._keeper and accelerator.is_main_process):
            return
        given = {"ckpt_name": str(path), "unwrapped_nw": accelerator.unwrap_model(script.network)}
        given |= {"steps": self._keeper.steps_done, "epoch_no": self._epoch}
        with overridden(self.args, huggingface_repo_id=None):
            if self._older_saver:
                self._older_saver(**given)
            else:
                self._trainer._save_model(
                    args=self.args, accelerator=accelerator, save_dtype=script.save_dtype, **given
                )


def _training_frame() -> FrameType:
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "train" and hasattr(frame.f_locals.get("self"), "on_validation_step_end"):
            return frame
    raise ConfigError(no_validation(Path(sys.argv[0]).name))


def _progress_in(folder: Path | None) -> tuple[int, Any]:
    """The steps so far, and the keeper's state. The script's own count begins again after every resume."""
    if folder is None:
        return 0, None
    with suppress(StateError, OSError):
        state = load_checkpoint(folder / BACKUP)
        return state["step"], state
    own = folder / "train_state.json"
    return json.loads(own.read_bytes())["current_step"] if own.exists() else 0, None
