"""A second moment that is kept as means along a tensor's last two dimensions, as in Adafactor and CAME."""

import math
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.maths import TINY, mean_along, rms
from stepforge.stages.second_moment import EXP_AVG_SQ
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage, WholeTensorStage

RESIDUAL_ROWS, RESIDUAL_COLUMNS = Slot("residual_rows", Kind.ROW), Slot("residual_columns", Kind.COLUMN)  # CAME's


def stacked_sizes(shape: Shape) -> Shape:
    """The last two sizes of a tensor of over two dimensions, which is a stack of such matrices."""
    return tuple(shape[-2:]) if len(shape) > 2 else ()


class LineMeans(WholeTensorStage):
    """A running mean square, as row means x column means / their mean."""

    needs_rows = True
    rows: ClassVar[Slot]
    columns: ClassVar[Slot]

    stacked: Shape  # from `stacked_sizes`

    @property
    def unrolled(self) -> int:
        return math.prod(self.stacked)

    @property
    def slots(self) -> tuple[Slot, ...]:
        if not self.stacked:
            return self.rows, self.columns
        height, width = self.stacked
        return (
            replace(self.rows, kind=Kind.STACKED_ROWS, every=width),
            replace(self.columns, kind=Kind.STACKED_COLUMNS, every=height),
        )

    def divided(self, step: StepContext, values: Tensor, squares: Tensor, rate: Tensor) -> Tensor:
        """Take in `squares`, and divide `values` by the root of the result."""
        rows, columns = step[self.rows], step[self.columns]
        if self.stacked:
            height, width = self.stacked
            values, squares = values.unflatten(2, (-1, height, width)), squares.unflatten(2, (-1, height, width))
            rows, columns = rows.unflatten(2, (-1, height, 1)), columns.unflatten(2, (-1, 1, width))
            rate = rate[..., None, None]
        down = 3 if self.stacked else 1
        rows.lerp_(squares.mean(-1, keepdim=True), rate)
        columns.lerp_(mean_along(squares, down), rate)
        by_row = (rows / mean_along(rows, down).clamp(min=TINY)).clamp(min=TINY).rsqrt()
        return (values * by_row).mul_(columns.clamp(min=TINY).rsqrt()).flatten(2)


class _FollowsSquares(Stage):
    """v follows u^2 + eps. It takes them in at `rate`, or with `by_step` at t^rate."""

    eps: Number
    rate: Number
    by_step: bool

    def numbers(self) -> dict[str, float]:
        return {"square_eps": max(self.eps, TINY), "square_rate": self.rate}

    def squares_and_rate(self, step: StepContext) -> tuple[Tensor, Tensor]:
        squares, rate = torch.addcmul(step.numbers["square_eps"], step.update, step.update), step.numbers["square_rate"]
        return squares, (step.steps_done + 1).pow(rate) if self.by_step else rate


class NormaliseByLines(_FollowsSquares, LineMeans):
    """u / root(v), with v kept as rows and columns."""

    rows = Slot("square_rows", Kind.ROW)
    columns = Slot("square_columns", Kind.COLUMN)

    def apply(self, step: StepContext) -> None:
        step.update = self.divided(step, step.update, *self.squares_and_rate(step))


class NormaliseVector(_FollowsSquares):
    """u / root(v), with all of v kept."""

    slots = (EXP_AVG_SQ,)

    def apply(self, step: StepContext) -> None:
        average = step[EXP_AVG_SQ].lerp_(*self.squares_and_rate(step))
        step.update = average.clamp(min=TINY).rsqrt_().mul_(step.update)


def normalise_factored(shape: Shape, eps: float, rate: float, *, by_step: bool) -> Stage:
    if len(shape) > 1:
        return NormaliseByLines(stacked=stacked_sizes(shape), eps=eps, rate=rate, by_step=by_step)
    return NormaliseVector(eps, rate, by_step)


class ClipRms(WholeTensorStage):
    """u / max(1, RMS(u) / max_rms). A limit of 0 is none."""

    max_rms: Number

    def numbers(self) -> dict[str, float]:
        return {"max_rms": self.max_rms or math.inf}

    def apply(self, step: StepContext) -> None:
        step.amplify(1 / (rms(step.update) / step.numbers["max_rms"]).clamp(min=1))
