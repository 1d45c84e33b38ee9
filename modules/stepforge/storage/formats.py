"""State formats. Each is a pair of functions between a slot's value and the tensors that hold it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

import torch
from torch import Tensor

from stepforge.storage.rounding import round_stochastically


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
            Extent.SIGN_BITS: (-(-rows // 8), columns),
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

    Bit j of sign row i belongs to row 8i + j, so packing and unpacking run along contiguous memory.
    """

    name: str
    signed: bool

    @property
    def parts(self) -> tuple[Part, ...]:
        factors = (
            Part(f"{self.name}_row", Extent.ROW, torch.float32),
            Part(f"{self.name}_col", Extent.COLUMN, torch.float32),
        )
        return (*factors, Part(f"{self.name}_sign", Extent.SIGN_BITS, torch.uint8)) if self.signed else factors

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        values = stored[f"{self.name}_row"].to(dtype) * stored[f"{self.name}_col"]
        if self.signed:
            values.mul_(unpack_signs(stored[f"{self.name}_sign"], values.shape[1]))
        return values

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        """May overwrite `values`."""
        parts = {}
        if self.signed:
            parts[f"{self.name}_sign"] = pack_signs(values)
            values = values.abs_()
        columns = values.sum(1, keepdim=True)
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
    """One bit for each value that is above zero."""
    batch, rows, columns = values.shape
    packed_rows = (rows + 7) // 8
    positive = torch.nn.functional.pad((values > 0).to(torch.uint8), (0, 0, 0, packed_rows * 8 - rows))
    planes = positive.view(batch, packed_rows, 8, columns)
    packed = planes[:, :, 0]
    for bit in range(1, 8):
        packed = torch.add(packed, planes[:, :, bit], alpha=1 << bit)
    return packed


def unpack_signs(packed: Tensor, rows: int) -> Tensor:
    """1 where the bit is set, and -1 elsewhere."""
    row = torch.arange(rows, device=packed.device)
    bits = packed[:, row // 8].int().bitwise_right_shift_((row % 8).int().view(1, rows, 1))
    return bits.bitwise_and_(1).float().mul_(2).sub_(1)


def _leading(values: Tensor, count: int) -> Tensor:
    return values.flatten(1)[:, None, torch.arange(count, device=values.device)]
