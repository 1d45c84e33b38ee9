"""Stochastic rounding from fp32 to the 16-bit formats."""

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}

_FP16 = torch.finfo(torch.float16)


def weight_dither(bits: Tensor, dtype: torch.dtype) -> Tensor:
    dropped = DROPPED_BITS[dtype]
    return (bits >> (32 - dropped)).bitwise_and_((1 << dropped) - 1)


def state_dither(bits: Tensor) -> Tensor:
    """Slots share one draw. Each is rounded without bias, after the update has used its exact value."""
    return bits.bitwise_and_(0xFFFF)


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap in `dtype` from each of these fp32 values to the next larger in size."""
    kind = torch.finfo(dtype)
    return values.abs().clamp_(min=kind.smallest_normal).log2_().floor_().exp2_().mul_(kind.eps)


def ordinals(values: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 values as int32, in which the values of `dtype` are the multiples of 2^dropped bits. May be a view."""
    if dtype is torch.float16:
        values = _lifted(values.abs()).copysign_(values)
    return values.view(torch.int32)


def from_ordinals(bits: Tensor, dtype: torch.dtype) -> Tensor:
    values = bits.view(torch.float32)
    return _lowered(values.abs()).copysign_(values) if dtype is torch.float16 else values


def round_to_nearest(values: Tensor, dtype: torch.dtype) -> Tensor:
    """In fp32, from its bits: Inductor may drop a cast there and back."""
    unit = 1 << DROPPED_BITS[dtype]
    nearest = from_ordinals((ordinals(values, dtype) + unit // 2).bitwise_and_(-unit), dtype)
    return keeping_nan(values, nearest)


def keeping_nan(values: Tensor, rounded: Tensor) -> Tensor:
    """Every bit of CUDA's NaN but its sign is set, so adding to those bits would make it -0."""
    return torch.where(values == values, rounded, values)


def round_stochastically(values: Tensor, dither: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to one of the two neighbours in `dtype`, the nearer with the higher chance. May overwrite `values`."""
    mask = -(1 << DROPPED_BITS[dtype])

    def rounded(exact: Tensor) -> Tensor:
        bits = exact.view(torch.int32)
        return (
            torch.where(exact == exact, bits + dither, bits).bitwise_and_(mask).view(torch.float32)
        )  # see keeping_nan

    if dtype is not torch.float16:
        return rounded(values)
    size = values.abs()
    chosen = _lowered(rounded(_lifted(size)))
    # The upper neighbour of 65504 is Inf, which only a value that overflows anyway may reach.
    return size.clamp_(min=_FP16.max).clamp_(max=chosen).copysign_(values)


def _lifted(size: Tensor) -> Tensor:
    """fp16's subnormals are evenly spaced. Squeezed into the octave below its normal values, they round as those do."""
    return (size + _FP16.smallest_normal).mul_(0.5).clamp_(min=size)


def _lowered(size: Tensor) -> Tensor:
    return (size * 2).sub_(_FP16.smallest_normal).clamp_(max=size)
