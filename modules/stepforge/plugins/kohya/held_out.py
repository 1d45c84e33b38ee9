"""The validation images of sd-scripts, one at a time and the same at every score."""

import copy
import hashlib
import math
import os
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stepforge.errors import ConfigError
from stepforge.jobs.trainers.kohya.validation import NOTHING_HELD_OUT, UNSEEDED
from stepforge.notices import note

_AUGMENTATIONS = """flip_aug color_aug shuffle_caption caption_dropout_rate caption_dropout_every_n_epochs
caption_tag_dropout_rate token_warmup_step"""


class HeldOut:
    """It reads copies of the datasets, since the script's loader shuffles them and draws from the global generators."""

    def __init__(self, args: Any, training: Any, validation: Any) -> None:
        datasets = validation.datasets if validation is not None else []
        images = [(dataset, key, info) for dataset in datasets for key, info in dataset.image_data.items()]
        trained = {os.path.realpath(info.absolute_path) for info in training.image_data.values()} if images else set()
        self._images = [each for each in images if os.path.realpath(each[2].absolute_path) not in trained]
        is_split = (each for each in datasets if hasattr(each, "is_training_dataset") and each.validation_split < 1)
        if any(each.validation_seed is None for each in is_split):
            raise ConfigError(UNSEEDED)
        if not self._images:
            raise ConfigError(NOTHING_HELD_OUT)
        if seen := len(images) - len(self._images):
            note(f"sd-scripts also trains on {seen} of its {len(images)} validation images. keep_best scores the rest.")
        if batches := args.max_validation_steps:
            self._images = self._images[:: math.ceil(len(self._images) / (batches * args.train_batch_size))]
        described = [(Path(info.absolute_path).name, info.caption, info.bucket_reso) for *_, info in self._images]
        self.digest = hashlib.sha256(ascii(described).encode()).hexdigest()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """A batch for each image."""
        for number, (dataset, key, _) in enumerate(self._images):
            alone, subset = copy.copy(dataset), copy.copy(dataset.image_to_subset[key])
            vars(subset).update(dict.fromkeys(_AUGMENTATIONS.split(), 0))
            alone.image_to_subset, alone.bucket_manager = {key: subset}, SimpleNamespace(buckets=[[key]])
            alone.buckets_indices = [SimpleNamespace(bucket_index=0, bucket_batch_size=1, batch_index=0)]
            if getattr(dataset, "train_inpainting", False):
                alone.random_mask = partial(_mask, number)
            yield alone[0]


def _mask(seed: int, size: tuple[int, int]) -> Any:
    """The script seeds each of its masks from the system, and so they would differ at every score."""
    return import_module("library.mask_generator").random_mask(*size, seed=seed)
