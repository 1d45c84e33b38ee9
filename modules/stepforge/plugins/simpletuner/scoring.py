"""keep_best's held-out loss and saver, made of SimpleTuner's own parts."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from stepforge.best.keeper import LEVELS, KeepBest
from stepforge.best.settings import BestSettings
from stepforge.trainer_files.common import own_names
from stepforge.utils.files import move

_TRAINING = "simpletuner.helpers.training"
_DISCRETE = ("EPSILON", "V_PREDICTION")
# Each of these would drop captions, or make a loss depend on the step that it is taken at.
_PLAIN_LOSS: dict[str, Any] = {
    "caption_dropout_probability": 0,
    "input_perturbation": 0,
    "scheduled_sampling_max_step_offset": 0,
    "scheduled_sampling_reflexflow": False,
}


class HeldOut:
    """Every image of the eval datasets. SimpleTuner's own pass draws a few at random, and moves its samplers."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._collate = import_module(f"{_TRAINING}.collate").collate_fn
        datasets = import_module(f"{_TRAINING}.state_tracker").StateTracker.get_data_backends("eval", None)
        self._images = [
            (dataset, path, bucket)
            for _, dataset in sorted(datasets.items())
            for path, bucket in sorted(_buckets_by_path(dataset["metadata_backend"]).items())
        ]

    @property
    def fingerprint(self) -> str:
        names = [(dataset["id"], Path(path).name, str(bucket)) for dataset, path, bucket in self._images]
        return hashlib.sha256(repr(names).encode()).hexdigest()

    def losses(self) -> list[float]:
        trainer = self._trainer
        with patch.multiple(trainer.config, **_PLAIN_LOSS), patch.object(trainer, "_attention_max_logits", None):
            return [self._loss(number, *image) for number, image in enumerate(self._images)]

    def _loss(self, number: int, dataset: dict[str, Any], path: str, bucket: Any) -> float:
        trainer, sampler, total = self._trainer, dataset["sampler"], 0.0
        random.seed(number)  # for the choice among several captions
        samples = tuple(sampler._validate_and_yield_images_from_samples([path], bucket))
        with patch.object(sampler, "_is_validation_pass", True, create=True):  # or each epoch picks other references
            samples = sampler.connect_s2v_samples(sampler.connect_conditioning_samples(samples))
        collated = self._collate([dataset["train_dataset"][tuple(samples)]])
        for place, level in enumerate(LEVELS):
            torch.manual_seed(number * len(LEVELS) + place)  # filling a cache draws numbers only once
            # Its training code knows each family's way to count time, which its evaluation code does not.
            with patch.object(trainer.config, "flow_custom_timesteps", [level]):
                batch = trainer.prepare_batch(dict(collated))
            if trainer.model.PREDICTION_TYPE.name in _DISCRETE:
                timestep = int(level * trainer.noise_scheduler.config.num_train_timesteps)
                batch = trainer._prepare_custom_timestep_batch(batch, [timestep])
            total += float(trainer.model.loss(batch, trainer.model_predict(batch)))
        return total / len(LEVELS)


def _buckets_by_path(metadata: Any) -> dict[str, Any]:
    return {
        path if path.startswith("http") else os.path.join(metadata.instance_data_dir, path): bucket  # noqa: PTH118
        for bucket, paths in metadata.aspect_ratio_bucket_indices.items()
        for path in paths
    }


def keeper_for(trainer: Any, settings: BestSettings) -> KeepBest:
    """SimpleTuner resumes from, and prunes, only folders whose names start with "checkpoint"."""
    groups = [trainer.params_to_optimize, getattr(trainer.sidecar_optimizer, "param_groups", None)]
    models = [trainer.model.get_trained_component(unwrap_model=False), trainer.lycoris_wrapped_network]
    held_out = HeldOut(trainer)
    return KeepBest(
        import_module(f"{_TRAINING}.trainer")._flatten_parameters(groups),  # an offloaded optimizer holds copies
        held_out.losses,
        lambda folder: _save(trainer, folder),
        Path(trainer.config.output_dir, "best"),
        settings=settings,
        steps=int(trainer.config.max_train_steps),
        models=[each for each in models if each is not None],
        held_out=held_out.fingerprint,
    )


def _save(trainer: Any, folder: Path) -> None:
    """Write the model's files of a checkpoint, without the EMA and the training state."""
    hooks = trainer.model_hooks
    # For a whole model, SimpleTuner makes its scratch folder's name by replacing this word, and deletes that folder.
    inner = folder if trainer.config.model_type == "lora" else folder / "checkpoint"
    inner.mkdir(parents=True)
    # Asking for SDNQ imports it, which draws random numbers once. That must stay with the run's first checkpoint.
    with patch.object(trainer.config, "use_ema", False), patch.object(hooks, "_is_sdnq_model", lambda _: False):
        hooks.save_model_hook(list(trainer.accelerator._models), [], str(inner))
    for name in (hooks.training_state_path, "ramtorch_prefetch_orders.json"):
        (inner / name).unlink(missing_ok=True)
    if inner != folder:
        for each in list(inner.iterdir()):
            move(each, folder / each.name)
        inner.rmdir()


@contextmanager
def as_handed_over(trainer: Any) -> Iterator[None]:
    """Put into the model what the end of a run saves. The keeper brings the training weights back."""
    config = trainer.config
    is_standard_lora = config.model_type == "lora" and config.lora_type == "standard"
    try:
        if own_names.is_ours(config.optimizer) or not is_standard_lora:
            trainer.mark_optimizer_eval()
        if config.use_ema and config.model_type != "lora":
            trainer.ema_model.copy_to(trainer.model.get_trained_component().parameters())
        yield
    finally:
        trainer.mark_optimizer_train()
