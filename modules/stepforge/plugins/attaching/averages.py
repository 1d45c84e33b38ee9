"""Puts averaged weights into the model for the length of one of a trainer's functions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def has_average(optimizer: Any) -> bool:
    """Whether the optimizer keeps an EMA or is schedule-free, which `train_mode` in its groups shows."""
    return hasattr(optimizer, "eval") and any(
        group.get("ema_decay") or ("train_mode" in group and group.get("use_schedulefree", True))
        for group in optimizer.param_groups
    )


def train(optimizers: Sequence[Any]) -> None:
    """Put the training weights back into the model."""
    for optimizer in filter(has_average, optimizers):
        optimizer.train()


@contextmanager
def averaged(optimizers: Sequence[Any]) -> Iterator[None]:
    """Hold the averaged weights in the model inside the block."""
    try:
        for optimizer in filter(has_average, optimizers):
            optimizer.eval()
        yield
    finally:
        train(optimizers)
