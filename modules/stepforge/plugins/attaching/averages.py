"""Puts averaged weights into the model for the length of one of a trainer's functions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def has_average(optimizer: Any) -> bool:
    """Schedule-free optimizers, ours and their libraries', have `train_mode` in their groups."""
    return hasattr(optimizer, "eval") and any(
        group.get("ema_decay") or ("train_mode" in group and group.get("use_schedulefree", True))
        for group in optimizer.param_groups
    )


def train(optimizers: Sequence[Any]) -> None:
    for optimizer in filter(has_average, optimizers):
        optimizer.train()


@contextmanager
def averaged(optimizers: Sequence[Any]) -> Iterator[None]:
    try:
        for optimizer in filter(has_average, optimizers):
            optimizer.eval()
        yield
    finally:
        train(optimizers)
