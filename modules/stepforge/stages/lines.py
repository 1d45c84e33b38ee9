"""Operations on each row, or each column, of a batch of matrices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.stages.maths import without_part_along


@dataclass(frozen=True)
class Lines:
    """The rows or the columns of each matrix."""

    dim: int  # that a line runs along

    @staticmethod
    def long_first(tall: bool) -> tuple["Lines", "Lines"]:
        """Both kinds of line, the longer first."""
        return (COLUMNS, ROWS) if tall else (ROWS, COLUMNS)

    def root_length(self, values: Tensor) -> Tensor:
        """The square root of a line's length, which is its norm at an RMS of 1."""
        return values.new_full((), values.shape[self.dim]).sqrt()

    def sums(self, values: Tensor) -> Tensor:
        return values.sum(self.dim, keepdim=True)

    def dot(self, left: Tensor, right: Tensor) -> Tensor:
        return self.sums(left * right)

    def norms(self, values: Tensor) -> Tensor:
        """Each line's norm, but at least 1 / sqrt(length), so that dividing by it cannot magnify an empty line."""
        return torch.maximum(self.dot(values, values).sqrt(), 1 / self.root_length(values))

    def scaled(self, values: Tensor, norms: Tensor) -> Tensor:
        """Each line scaled to the given norm."""
        return values * (norms / self.norms(values))

    def across(self, weight: Tensor, values: Tensor, norms: Tensor, overshoot: float = 1.0) -> Tensor:
        """Each line without its part along the weight's line, scaled to the given norm."""
        return self.scaled(without_part_along(weight, values, self.sums, overshoot), norms)


ROWS, COLUMNS = Lines(2), Lines(1)
