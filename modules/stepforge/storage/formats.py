"""State formats. Each is a pair of functions between a slot's value and the tensors that hold it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

import torch
from torch import Tensor

from stepforge.storage.rounding import round_stochastically

_WORD = 32


class Extent(Enum):
    """A stored tensor's size, given the matrix that its parameter is seen as."""

    FULL = "full"
    SAMPLED = "sampled"
    SIGN_BITS = "sign bits"
    ROW = "row"
    COLUMN = "column"
    SCALAR = "scalar"

    def of(self, rows: int, columns: int, stride: int) -> tuple[int, int]:
        return {
            Extent.FULL: (rows, columns),
            Extent.SAMPLED: (1, -(-rows * columns // stride)),
            Extent.SIGN_BITS: (-(-rows // _WORD), columns),
            Extent.ROW: (rows, 1),
            Extent.COLUMN: (1, columns),
            Extent.SCALAR: (1, 1),
        }[self]


@dataclass(frozen=True)
class Part:
    """One tensor in a parameter's state."""

    key: str
    extent: Extent
    dtype: torch.dtype


@dataclass(frozen=True)
class Dense:
    """The values themselves. `dithered` rounds them stochastically: to nearest, a slow average would freeze."""

    name: str
    extent: Extent
    dtype: torch.dtype
    dithered: bool = False
    constant: bool = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part(self.name, self.extent, self.dtype),)

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        return stored[self.name].to(dtype, copy=copy)

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        """May overwrite `values`."""
        if self.dithered and dither is not None:
            if self.extent is Extent.SAMPLED:
                dither = _leading(dither, values.shape[2])
            values = round_stochastically(values, dither, self.dtype)
        return {} if self.constant else {self.name: values}


@dataclass(frozen=True)
class Factored:
    """Magnitudes as the outer product of their row and column sums, with one bit a value for the sign.

    The signs of 32 rows share one row of int32 words, the first in the top bit, so packing and unpacking run along
    contiguous memory. A set bit means "not above zero".
    """

    name: str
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
        """May overwrite `values`."""
        parts = {}
        if self.signed:
            parts[f"{self.name}_sign"] = pack_signs(values)
            values = values.abs_()
        columns = _column_sums(values)
        parts[f"{self.name}_row"] = values.sum(2, keepdim=True)
        parts[f"{self.name}_col"] = columns / columns.sum(2, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        return parts


Format = Dense | Factored


@lru_cache(maxsize=4096)
def near_square(count: int) -> tuple[int, int]:
    """The two closest factors of `count`, the larger first."""
    columns = next(size for size in range(math.isqrt(count), 0, -1) if count % size == 0)
    return count // columns, columns


def pack_signs(values: Tensor) -> Tensor:
    # 0 - x has its sign bit set exactly where x is above zero. Eager comparisons are several times slower.
    above_zero = (0.0 - values).float().view(torch.int32) >> 31
    bits = torch.ones(1, dtype=torch.int32, device=values.device) << (_WORD - 1 - _places(values.device))
    return _in_bands(above_zero).bitwise_and_(bits).sum(2, dtype=torch.int32).bitwise_not_()


def _unpack_signs(packed: Tensor, rows: int) -> Tensor:
    """Numbers with the stored signs."""
    return (packed[:, :, None] << _places(packed.device)).flatten(1, 2)[:, :rows]


def _column_sums(values: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and values.is_cpu:  # Inductor would walk down whole columns, past the cache
        values = _in_bands(values).sum(2)
    return values.sum(1, keepdim=True)


def _in_bands(values: Tensor) -> Tensor:
    """[batch, bands, 32, columns], with zeros for the missing rows."""
    batch, rows, columns = values.shape
    bands = (rows + _WORD - 1) // _WORD
    if torch.compiler.is_compiling() or rows % _WORD:
        values = torch.nn.functional.pad(values, (0, 0, 0, bands * _WORD - rows))
    return values.view(batch, bands, _WORD, columns)


def _places(device: torch.device) -> Tensor:
    return torch.arange(_WORD, dtype=torch.int32, device=device).view(_WORD, 1)


def _leading(values: Tensor, count: int) -> Tensor:
    if not torch.compiler.is_compiling():
        return values.flatten(1)[:, None, :count]
    return values.flatten(1)[:, None, torch.arange(count, device=values.device)]
