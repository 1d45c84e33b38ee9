"""Scores OneTrainer's validation concepts, apart from its own validation, which has one timestep and one noise."""

import hashlib
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from stepforge.best.isolation import fixed_randomness
from stepforge.best.keeper import LEVELS
from stepforge.errors import ConfigError
from stepforge.jobs.job import Lookup
from stepforge.jobs.trainers.onetrainer.concepts import concepts_in, is_trained_on
from stepforge.notices import note
from stepforge.plugins.attaching.wrapping import Call, wrap

# Losses from before and after a change of one of these do not compare.
_SHAPING_THE_LOSS = """min_noising_strength max_noising_strength offset_noise_weight perturbation_noise_weight
masked_training unmasked_weight mse_strength mae_strength log_cosh_strength huber_strength loss_weight_fn
loss_weight_strength loss_scaler resolution"""


class HeldOut:
    """Loads each image once, and keeps what the model gets for it in RAM.

    OneTrainer's loader would give another order, crop and caption in each pass, and move the model to do so.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, data = trainer, trainer.config.to_dict()
        with fixed_randomness(trainer.parameters):  # a loader draws a seed, which would shift the run's dropout
            found = self._load()
        concepts = concepts_in(data, Lookup()) or []
        paths = [path for path in sorted(found) if not is_trained_on(path.parent.resolve(), concepts)]
        if not paths:
            raise ConfigError(
                "keep_best has nothing to score. Put images that are not trained on into a validation concept."
            )
        if len(paths) < len(found):
            note(f"keep_best leaves out {len(found) - len(paths)} validation images that are also trained on.")
        self._batches = [found[path] for path in paths]
        # A batch's own prompt will not do, since embeddings put random tokens into it.
        files = [file for path in paths for file in (path, path.with_suffix(".txt")) if file.is_file()]
        facts: list[Any] = [len(paths), *((file.name, file.stat().st_size) for file in files)]
        facts += [data.get(key) for key in _SHAPING_THE_LOSS.split()]
        self.fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()
        self._level: float | None = None  # only during a score
        self._seed = 0
        wrap(trainer.model_setup, "_get_timestep_discrete", "num_train_timesteps", self._timestep)
        wrap(trainer.model_setup, "_get_timestep_continuous", "", self._timestep)
        wrap(trainer.model_setup, "_create_noise", "generator", self._noise)

    def losses(self) -> list[float]:
        trainer, losses = self._trainer, []
        setup, model, config = trainer.model_setup, trainer.model, trainer.config
        low, high = config.min_noising_strength, config.max_noising_strength  # the run learns nothing outside these
        self._seed = 0
        try:
            for kept, devices in self._batches:
                at_levels = []
                for level in LEVELS:
                    self._level, self._seed = low + level * (high - low), self._seed + 1
                    batch = tree_map(_copied, kept, devices)
                    predicted = setup.predict(model, batch, config, model.train_progress, deterministic=True)
                    at_levels.append(setup.calculate_loss(model, batch, predicted, config).item())
                losses.append(statistics.fmean(at_levels))
        finally:
            self._level = None
        return losses

    def _load(self) -> dict[Path, tuple[Any, Any]]:
        """Each image's batch, with its tensors' devices. A resumed run gets the same, from the first epoch."""
        trainer, model = self._trainer, self._trainer.model
        loader = trainer.create_data_loader(
            model, trainer.model_setup, type(model.train_progress)(), is_validation=True
        )
        loader.get_data_set().start_next_epoch()
        trainer.model_setup.setup_train_device(model, trainer.config)  # caching has moved the model
        return {
            Path(batch["image_path"][0]): (
                tree_map(lambda each: _copied(each, "cpu"), batch),
                tree_map(lambda each: getattr(each, "device", None), batch),
            )
            for batch in loader.get_data_loader()
        }

    def _timestep(self, call: Call) -> Any:
        own = call()
        if self._level is None:
            return own
        return torch.full_like(
            own, self._level if own.is_floating_point() else int(self._level * call["num_train_timesteps"])
        )

    def _noise(self, call: Call) -> Any:
        if self._level is not None:
            call["generator"].manual_seed(self._seed)
        return call()


def _copied(value: Any, device: Any) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
