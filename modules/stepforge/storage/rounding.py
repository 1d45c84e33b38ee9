"""Stochastic rounding from fp32 to the 16-bit formats."""

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def weight_dither(bits: Tensor, dtype: torch.dtype) -> Tensor:
    dropped = DROPPED_BITS[dtype]
    return (bits >> (32 - dropped)).bitwise_and_((1 << dropped) - 1)


def state_dither(bits: Tensor) -> Tensor:
    """Slots share one draw. Each is rounded without bias, after the update has used its exact value."""
    return bits.bitwise_and_(0xFFFF)


def round_stochastically(values: Tensor, dither: Tensor, dtype: torch.dtype) -> Tensor:
    """Round `values` in place to one of its two neighbours in `dtype`, the nearer with the higher chance."""
    mask = -(1 << DROPPED_BITS[dtype])
    return values.view(torch.int32).add_(dither).bitwise_and_(mask).view(torch.float32)
