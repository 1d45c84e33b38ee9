"""The loss of each image in diffusion-pipe's eval_datasets."""

import copy
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from stepforge.best.keeper import LEVELS
from stepforge.errors import ConfigError
from stepforge.jobs.trainers.diffusion_pipe import EVAL_CURE
from stepforge.notices import note

_ONE = {None: 1}  # the batch size at every resolution


class HeldOut:
    """It has loaders of its own, as the script's give one loss a batch, and drop the images that fill none."""

    def __init__(self, script: dict[str, Any]) -> None:
        self._script, self._engine, self._model = script, script["model_engine"], script["model"]
        self._loaders: list[Any] = []
        self.names: list[str] = []
        trained = {each.path.resolve() for each in script["train_data"].directory_datasets}
        seen, left_out = set[str](), set[str]()
        for dataset in map(copy.copy, script["eval_data_map"].values()):
            dataset.post_init(0, 1, _ONE, 1, _ONE)  # each copy of the model scores all images
            places = []
            for place, folder, image, size in _images(dataset):
                if folder in trained:
                    left_out.add(str(folder))
                elif image not in seen:  # a repeat would pass for one more image, and hide some of the noise
                    seen.add(image)
                    places.append(place)
                    self.names.append(f"{image} {size}")
            if places:
                dataset.iteration_order = places
                loader = script["dataset_util"].PipelineDataLoader
                self._loaders.append(loader(dataset, self._engine, 1, self._model, num_dataloader_workers=0))
        if not self.names:
            raise ConfigError(f"keep_best has nothing to score, as the run trains on all of eval_datasets. {EVAL_CURE}")
        if left_out and script["is_main_process"]():
            note(f"keep_best does not score {', '.join(sorted(left_out))}, as the run trains on those images.")

    def losses(self) -> list[float]:
        script = self._script
        script["empty_cuda_cache"]()
        self._model.prepare_block_swap_inference(disable_block_swap=script["disable_block_swap_for_eval"])
        try:
            by_level = [[loss for each in self._loaders for loss in self._losses_at(each, level)] for level in LEVELS]
        finally:
            self._engine.reset_activation_shape()
            script["empty_cuda_cache"]()
            self._model.prepare_block_swap_training()
        return [fmean(each) for each in zip(*by_level, strict=True)]

    def _losses_at(self, loader: Any, level: float) -> Iterator[float]:
        loader.reset()
        loader.set_eval_quantile(level)
        for _ in range(len(loader)):
            self._engine.reset_activation_shape()
            batches = self._script["get_data_iterator_for_step"](loader, self._engine, num_micro_batches=1)
            yield self._engine.eval_batch(batches, num_micro_batches=1).item()


def _images(dataset: Any) -> Iterator[tuple[Any, Path, str, list[float]]]:
    """The place, folder, file and size of each batch of one. Loading a batch would draw random numbers."""
    for place in dataset.iteration_order:
        bucket = dataset.buckets[place[0]]
        source, index = map(int, bucket.iteration_order[place[1]])
        part = bucket.datasets[source]
        archive, file = part.iteration_order[index % len(part.iteration_order)]["image_spec"]
        yield place, part.path.resolve(), f"{archive or ''}{file}", list(map(float, part.size_bucket))
