"""Operations that depend on where an element lies. A trace replaces them, since it knows no sizes."""

from array import array
from functools import singledispatch

import torch
from torch import Tensor

from stepforge.storage.specs import WORD

# The CPU is slow to count. `arange` would start OpenMP's threads, after which a rank that is forked hangs.
_COUNTING = torch.frombuffer(array("i", range(2**19)), dtype=torch.int32)


@singledispatch
def places(like: Tensor, rows: int, columns: int) -> Tensor:
    """Each element's place in a matrix, as int32 [1, rows, columns] on the device of `like`."""
    count = rows * columns
    if like.is_cpu and count <= len(_COUNTING):
        return _COUNTING[:count].view(1, rows, columns)
    return torch.arange(count, dtype=torch.int32, device=like.device).view(1, rows, columns)


@singledispatch
def sampled(values: Tensor, like: Tensor, stride: int, first: Tensor | None = None) -> Tensor:
    """Every `stride`-th value from the `first`, as many as `like` holds."""
    values, count = values.flatten(1)[:, None], like.shape[2]
    if first is None:
        return values[:, :, : count * stride : stride].contiguous()
    return values[:, :, torch.arange(count, device=values.device) * stride + first.long()]


@singledispatch
def pack_signs(values: Tensor) -> Tensor:
    """The signs of 32 rows in one row of int32 words, the first in the top bit. A set bit means "not above zero"."""
    # 0 - x has its sign bit set exactly where x is above zero. Eager comparisons are several times slower.
    above_zero = (0.0 - values).float().view(torch.int32) >> 31
    if values.shape[1] % WORD:
        above_zero = torch.nn.functional.pad(above_zero, (0, 0, 0, -values.shape[1] % WORD))
    bits = torch.ones(1, dtype=torch.int32, device=values.device) << (WORD - 1 - _rows_of_word(values.device))
    words: Tensor = above_zero.unflatten(1, (-1, WORD)).bitwise_and_(bits).sum(2, dtype=torch.int32)
    return words.bitwise_not_()


@singledispatch
def unpack_signs(packed: Tensor, rows: int) -> Tensor:
    """Numbers with the stored signs."""
    return (packed[:, :, None] << _rows_of_word(packed.device)).flatten(1, 2)[:, :rows]


def _rows_of_word(device: torch.device) -> Tensor:
    return torch.arange(WORD, dtype=torch.int32, device=device).view(WORD, 1)
