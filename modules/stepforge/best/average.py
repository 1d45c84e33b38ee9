"""The average that keep_best scores. It lives in RAM, outside the optimizer, so it changes nothing in a run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepforge.core.sharding import local_part

STRIDES = (10, 5, 2, 1)  # steps between updates. Each divides the first, so the average is fresh at its multiples
_UPDATES_IN_WINDOW = 4


class Average:
    """An EMA with a warm-up, which takes in the weights ever less often as its window grows.

    Each update copies all weights from the card, and those of neighbouring steps hardly differ.
    """

    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self._values: list[Tensor] = []
        self._first_step = self._latest_step = 0

    def restart(self, step: int) -> None:
        """Begin at the present weights."""
        self._values = [
            local_part(each).to("cpu", torch.promote_types(each.dtype, torch.float32), copy=True)
            for each in (self._weights if self._decay else ())
        ]
        self._first_step = self._latest_step = step

    def is_due(self, step: int) -> bool:
        window = 1 / (1 - self._decay_in(step))
        return step % next((each for each in STRIDES if each * _UPDATES_IN_WINDOW <= window), 1) == 0

    def update(self, step: int) -> None:
        """Let the present weights stand for all steps since the last update."""
        kept = 1.0
        for each in range(self._latest_step + 1, step + 1):
            kept *= self._decay_in(each)
        for value, weight in zip(self._values, self._weights, strict=False) if kept < 1 else ():
            value.lerp_(local_part(weight).cpu().to(value.dtype), 1 - kept)
        self._latest_step = step

    def show(self) -> None:
        """Put the average into the model. Call it inside `weights_restored`."""
        for value, weight in zip(self._values, self._weights, strict=False):
            local_part(weight).copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {"values": self._values, "first_step": self._first_step, "latest_step": self._latest_step}

    def load_state_dict(self, saved: Mapping[str, Any]) -> bool:
        """Whether the saved average is one of these weights."""
        shapes = [local_part(each).shape for each in self._weights] if self._decay else []
        if [each.shape for each in saved["values"]] != shapes:
            return False
        self._values = [each.to("cpu", copy=True) for each in saved["values"]]
        self._first_step, self._latest_step = saved["first_step"], saved["latest_step"]
        return True

    def _decay_in(self, step: int) -> float:
        age = step - self._first_step
        return min(self._decay, (1 + age) / (10 + age))


@contextmanager
def weights_restored(weights: Sequence[Tensor]) -> Iterator[None]:
    """Whatever the block does to these weights, they are afterwards as before, bit for bit."""
    kept = [local_part(each).to("cpu", copy=True) for each in weights]
    try:
        yield
    finally:
        for weight, value in zip(weights, kept, strict=True):
            if weight.dtype != value.dtype:  # a saver has cast the model
                weight.data = value.to(weight.device)
            else:
                local_part(weight).copy_(value)
        torch.clear_autocast_cache()
