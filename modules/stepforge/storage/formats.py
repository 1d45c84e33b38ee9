"""The formats of averages: dense, factored, and the 8-bit one that earlier releases saved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from stepforge.storage.addressing import pack_signs, sampled, unpack_signs
from stepforge.storage.rounding import round_stochastically
from stepforge.storage.specs import Extent, Format, Matrix, TensorSpec

_TINY = torch.finfo(torch.float32).tiny
# In blocks of 80, the scales already add a twentieth or more.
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
    def specs(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec(self.name, self.extent, self.dtype, self.every, self.shape),)

    @property
    def wants_dither(self) -> bool:
        return self.dithered

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        return stored[self.name].to(dtype, copy=copy)

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        if self.dithered and dither is not None:
            if self.extent is Extent.SAMPLED:
                dither = sampled(dither, values, 1)
            values = round_stochastically(values.float(), dither, self.dtype)
        return {self.name: values}


@dataclass(frozen=True)
class Factored(Format):
    """Magnitudes as the outer product of their row and column sums, with one bit a value for the sign.

    Signs are packed down the columns, so that packing and unpacking run along contiguous memory.
    """

    signed: bool

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        factors = (
            TensorSpec(f"{self.name}_row", Extent.ROW, torch.float32),
            TensorSpec(f"{self.name}_col", Extent.COLUMN, torch.float32),
        )
        return (*factors, TensorSpec(f"{self.name}_sign", Extent.SIGN_BITS, torch.int32)) if self.signed else factors

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        values = stored[f"{self.name}_row"].to(dtype) * stored[f"{self.name}_col"]
        if self.signed:
            values.copysign_(unpack_signs(stored[f"{self.name}_sign"], values.shape[1]))
        return values

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        stored = {}
        if self.signed:
            stored[f"{self.name}_sign"] = pack_signs(values)
            values = values.abs_()
        columns = values.sum(1, keepdim=True)
        stored[f"{self.name}_row"] = values.sum(2, keepdim=True)
        stored[f"{self.name}_col"] = columns / columns.sum(2, keepdim=True).clamp(min=_TINY)
        return stored


@dataclass(frozen=True)
class Quantised(Format):
    """The 8-bit format of earlier releases, which is only read.

    One byte a value, as a share of its row's peak: (code / 127)^2 with a sign, or (code / 255)^4 without.
    """

    signed: bool

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(f"{self.name}_code", Extent.FULL, torch.int8 if self.signed else torch.uint8),
            TensorSpec(f"{self.name}_peak", Extent.ROW, torch.float32),
        )

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        share = stored[f"{self.name}_code"].to(dtype).mul_(1 / 127 if self.signed else 1 / 255)
        share = share.mul_(share.abs()) if self.signed else share.square_().square_()
        return share.mul_(stored[f"{self.name}_peak"])


@lru_cache(maxsize=4096)
def in_blocks(count: int) -> Matrix | None:
    """`count` values as equal rows of about 256, if it has such a factor."""
    return next(((count // width, width) for width in _BLOCK_WIDTHS if count % width == 0), None)


@lru_cache(maxsize=4096)
def near_square(count: int) -> tuple[int, int]:
    """The two closest factors of `count`, the larger first."""
    columns = next(size for size in range(math.isqrt(count), 0, -1) if count % size == 0)
    return count // columns, columns
