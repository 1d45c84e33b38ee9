"""The formats of averages: dense, factored and 8-bit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from stepforge.storage.parts import WORD, Extent, Format, Matrix, Part
from stepforge.storage.rounding import round_stochastically

_TINY = torch.finfo(torch.float32).tiny
# Two averages in blocks of 80 take 2.1 bytes a weight.
_BLOCK_WIDTHS = sorted(range(80, 1025), key=lambda width: abs(math.log(width / 256)))


@dataclass(frozen=True)
class Dense(Format):
    """The values themselves. `dithered` rounds them stochastically: to nearest, a slow average would freeze."""

    extent: Extent
    dtype: torch.dtype
    dithered: bool = False
    every: int = 1
    shape: tuple[int, ...] = ()

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part(self.name, self.extent, self.dtype, self.every, self.shape),)

    @property
    def wants_dither(self) -> bool:
        return self.dithered

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        return stored[self.name].to(dtype, copy=copy)

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        if self.dithered and dither is not None:
            if self.extent is Extent.SAMPLED:
                dither = _leading(dither, values.shape[2])
            values = round_stochastically(values.float(), dither, self.dtype)
        return {self.name: values}


@dataclass(frozen=True)
class Factored(Format):
    """Magnitudes as the outer product of their row and column sums, with one bit a value for the sign.

    The signs of 32 rows share one row of int32 words, the first in the top bit, so packing and unpacking run along
    contiguous memory. A set bit means "not above zero".
    """

    signed: bool

    @property
    def parts(self) -> tuple[Part, ...]:
        factors = (
            Part(f"{self.name}_row", Extent.ROW, torch.float32),
            Part(f"{self.name}_col", Extent.COLUMN, torch.float32),
        )
        return (*factors, Part(f"{self.name}_sign", Extent.SIGN_BITS, torch.int32)) if self.signed else factors

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        values = stored[f"{self.name}_row"].to(dtype) * stored[f"{self.name}_col"]
        if self.signed:
            values.copysign_(_unpack_signs(stored[f"{self.name}_sign"], values.shape[1]))
        return values

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        parts = {}
        if self.signed:
            parts[f"{self.name}_sign"] = pack_signs(values)
            values = values.abs_()
        columns = column_sums(values)
        parts[f"{self.name}_row"] = values.sum(2, keepdim=True)
        parts[f"{self.name}_col"] = columns / columns.sum(2, keepdim=True).clamp(min=_TINY)
        return parts


@dataclass(frozen=True)
class Quantised(Format):
    """One byte a value, as a share of its row's peak: (code / 127)^2 with a sign, or (code / 255)^4 without.

    The powers keep small values apart. Rounding between two codes is unbiased in the value, so slow averages move.
    A mean square never falls below code 3, which is 2e-8 of the peak: updates are divided by its root, and the codes
    below lie too far apart.
    """

    signed: bool

    @property
    def parts(self) -> tuple[Part, ...]:
        return (
            Part(f"{self.name}_code", Extent.FULL, torch.int8 if self.signed else torch.uint8),
            Part(f"{self.name}_peak", Extent.ROW, torch.float32),
        )

    @property
    def wants_dither(self) -> bool:
        return True

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        share = stored[f"{self.name}_code"].to(dtype).mul_(1 / 127 if self.signed else 1 / 255)
        share = share.mul_(share.abs()) if self.signed else share.square_().square_()
        return share.mul_(stored[f"{self.name}_peak"])

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        top, power = (127, 2) if self.signed else (255, 4)
        size = values.abs() if self.signed else values
        peak = size.amax(2, keepdim=True)
        size = size.div_(peak.clamp(min=_TINY)).mul_(float(top**power))
        low = (size.sqrt() if self.signed else size.sqrt().sqrt_()).floor_()
        below, above = low.square(), (low + 1).square_()
        if not self.signed:
            below, above = below.square_(), above.square_()
        chance = size.sub_(below).div_(above.sub_(below))
        code = chance.add_(0.5 if dither is None else dither * 2**-16).floor_().add_(low)
        code = code.clamp_(max=top).mul_(values.sign()) if self.signed else code.clamp_(3, top)
        return {f"{self.name}_code": code, f"{self.name}_peak": peak}


@lru_cache(maxsize=4096)
def in_blocks(count: int) -> Matrix | None:
    """`count` values as equal rows of about 256, if it has such a factor."""
    return next(((count // width, width) for width in _BLOCK_WIDTHS if count % width == 0), None)


@lru_cache(maxsize=4096)
def near_square(count: int) -> tuple[int, int]:
    """The two closest factors of `count`, the larger first."""
    columns = next(size for size in range(math.isqrt(count), 0, -1) if count % size == 0)
    return count // columns, columns


def pack_signs(values: Tensor) -> Tensor:
    # 0 - x has its sign bit set exactly where x is above zero. Eager comparisons are several times slower.
    above_zero = (0.0 - values).float().view(torch.int32) >> 31
    bits = torch.ones(1, dtype=torch.int32, device=values.device) << (WORD - 1 - _places(values.device))
    return _in_bands(above_zero).bitwise_and_(bits).sum(2, dtype=torch.int32).bitwise_not_()


def _unpack_signs(packed: Tensor, rows: int) -> Tensor:
    """Numbers with the stored signs."""
    return (packed[:, :, None] << _places(packed.device)).flatten(1, 2)[:, :rows]


def column_sums(values: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and values.is_cpu:  # Inductor would walk down whole columns, past the cache
        values = _in_bands(values).sum(2)
    return values.sum(1, keepdim=True)


def _in_bands(values: Tensor) -> Tensor:
    """[batch, bands, 32, columns], with zeros for the missing rows."""
    batch, rows, columns = values.shape
    bands = (rows + WORD - 1) // WORD
    if torch.compiler.is_compiling() or rows % WORD:
        values = torch.nn.functional.pad(values, (0, 0, 0, bands * WORD - rows))
    return values.view(batch, bands, WORD, columns)


def _places(device: torch.device) -> Tensor:
    return torch.arange(WORD, dtype=torch.int32, device=device).view(WORD, 1)


def _leading(values: Tensor, count: int) -> Tensor:
    if not torch.compiler.is_compiling():
        return values.flatten(1)[:, None, :count]
    return values.flatten(1)[:, None, torch.arange(count, device=values.device)]
