"""Sums over whole tensors, and other small formulas that many stages use."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from stepforge.stages.slots import Shape

TINY = 1e-37  # near the least normal fp32; turns 0 / 0 into 0


class ShardSums(NamedTuple):
    """Set while stages work on shards: how to add up over the ranks, and each whole tensor's size."""

    sum: Callable[[Tensor], Tensor]
    rows: Tensor
    elements: Tensor


SHARD_SUMS: ContextVar[ShardSums | None] = ContextVar("shard_sums", default=None)


def total(values: Tensor) -> Tensor:
    """Each whole tensor's sum."""
    shards = SHARD_SUMS.get()
    return local_total(values) if shards is None else shards.sum(local_total(values))


def size(values: Tensor) -> int | Tensor:
    """Each whole tensor's count of elements."""
    shards = SHARD_SUMS.get()
    return values.shape[1] * values.shape[2] if shards is None else shards.elements


def local_total(values: Tensor) -> Tensor:
    """Each tensor's sum over this rank's elements only."""
    return values.sum((1, 2), keepdim=True)


def mean(values: Tensor) -> Tensor:
    return total(values) / size(values)


def mean_along(values: Tensor, dim: int) -> Tensor:
    """The means along one dimension. The rows, which are dimension 1, may lie on several ranks."""
    shards = SHARD_SUMS.get()
    if shards is None or dim != 1:
        return values.mean(dim, keepdim=True)
    return shards.sum(values.sum(dim, keepdim=True)) / shards.rows


def norm(values: Tensor) -> Tensor:
    return total(values * values).sqrt()


def rms(values: Tensor) -> Tensor:
    return mean(values * values).sqrt()


def without_part_along(
    weight: Tensor, values: Tensor, summed: Callable[[Tensor], Tensor] = total, overshoot: float = 1.0
) -> Tensor:
    """v - overshoot w (w.v) / (w.w). `summed` adds up the dot products, over whole tensors or along lines."""
    along = summed(weight * values) / (summed(weight * weight) + 1e-30)
    return torch.addcmul(values, weight, along * -overshoot)


def on_any_device(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """Apply `function`, on the CPU if the device lacks it. MPS has no eigh, nor QR in older releases."""
    try:
        return function(matrices)
    except NotImplementedError:
        return function(matrices.cpu()).to(matrices.device)


def orthonormal(matrices: Tensor) -> Tensor:
    """The Q of QR."""
    return on_any_device(lambda each: torch.linalg.qr(each).Q, matrices)


def log_of(beta: float) -> float:
    """log(beta), which kernels take because 1 - beta**t loses most of its digits in fp32, and expm1 does not."""
    return math.log(max(beta, TINY))


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """A weight's shape as a matrix: its first dimension by all the others."""
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


def is_tall(shape: Shape) -> bool:
    rows, columns = matrix_shape(shape)
    return rows > columns
