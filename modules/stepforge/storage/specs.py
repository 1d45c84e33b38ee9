"""The tensors that state is made of, and what a format is."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

WORD = 32

Matrix = tuple[int, int]


class Extent(Enum):
    """A stored tensor's size, given the matrix that its parameter is seen as."""

    FULL = "full"
    SAMPLED = "sampled"
    BLOCKS = "blocks"
    SIGN_BITS = "sign bits"
    ROW = "row"
    COLUMN = "column"
    SCALAR = "scalar"
    SHAPED = "shaped"
    STACKED_ROWS = "stacked rows"  # of the matrices in the last two dimensions
    STACKED_COLUMNS = "stacked columns"
    ROW_SETS = "row sets"
    LINES = "lines"


@dataclass(frozen=True)
class TensorSpec:
    """One tensor in a parameter's state."""

    key: str
    extent: Extent
    dtype: torch.dtype
    # Weights a value, for SAMPLED, BLOCKS, LINES and the STACKED extents. For ROW_SETS and SCALAR, a count of values.
    every: int = 1
    shape: tuple[int, ...] = ()  # for SHAPED

    def matrix(self, rows: int, columns: int) -> Matrix:
        match self.extent:
            case Extent.FULL:
                return rows, columns
            case Extent.SCALAR:
                return 1, self.every
            case Extent.ROW:
                return rows, 1
            case Extent.COLUMN:
                return 1, columns
            case Extent.SAMPLED | Extent.BLOCKS:
                return 1, -(-rows * columns // self.every)
            case Extent.SIGN_BITS:
                return -(-rows // WORD), columns
            case Extent.SHAPED:
                return 1, math.prod(self.shape)
            case Extent.ROW_SETS:
                return rows, self.every
            case Extent.STACKED_ROWS | Extent.STACKED_COLUMNS | Extent.LINES:
                return rows, columns // self.every


@dataclass(frozen=True)
class Format:
    """A pair of functions between a slot's value and the tensors that hold it. `stored` has the "weight" too."""

    name: str

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        raise NotImplementedError

    @property
    def wants_dither(self) -> bool:
        return False

    @property
    def wants_even_dither(self) -> bool:
        """If so, its `dither` is `noise.evenly_spread`."""
        return False

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        raise NotImplementedError

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        """May overwrite `values`. `dither` holds 16 random bits a weight; without it, rounding is to the nearest."""
        raise NotImplementedError

    def encode_beside(self, values: Tensor, weight: Tensor) -> dict[str, Tensor]:
        """Encode outside a step, where the weight must stay as it is."""
        return self.encode(values, None)
