"""The divisors of Prodigy + Schedule-Free: a second moment that is whole or factored, and FOCUS's mean weights."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from stepforge.interop.prodigy_plus import mean_keys
from stepforge.stages.context import StepContext
from stepforge.stages.maths import log_of, mean_along
from stepforge.stages.second_moment import EXP_AVG_SQ
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage

MEAN_WEIGHTS = Slot("mean_weights", Kind.SIGNED)
# A mean along the first dimension, the second, or a later one.
_MEANS = (
    Slot("means_along_first", Kind.COLUMN),
    Slot("means_along_second", Kind.ROW_SETS),
    Slot("means_along_largest", Kind.LINES),
    Slot("means_along_next", Kind.LINES),
)
_PULL = 0.1


class _Divisor(Stage):
    """Keeps a running mean, and sets `step.root` from it.

    A `corrected` mean gives a new value the weight (1 - beta2) / (1 - beta2^t). A `delayed` one gives its root from
    before this step, and a tensor's first step only fills it.
    """

    beta2: Number
    corrected: bool
    delayed: bool

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(replace(slot, needs_first_step=self.delayed) for slot in self.kept())

    def kept(self) -> tuple[Slot, ...]:
        raise NotImplementedError

    def numbers(self) -> dict[str, float]:
        return {"square_rate": 1 - self.beta2, "log_beta2": log_of(self.beta2)}

    def apply(self, step: StepContext) -> None:
        rate = step.numbers["square_rate"]
        if self.corrected:
            rate = rate / torch.expm1((step.steps_done + 1) * step.numbers["log_beta2"]).neg()
        if not self.delayed:
            self.take_in(step, rate)
        step.root = self.root(step)
        if self.delayed:
            step.active = step.steps_done > 0
            step.lr = step.lr * step.active
            self.take_in(step, torch.where(step.active, rate, 1.0))
            step.update = step.update * step.active

    def take_in(self, step: StepContext, rate: Tensor) -> None:
        raise NotImplementedError

    def root(self, step: StepContext) -> Tensor:
        raise NotImplementedError


class WholeSquares(_Divisor):
    """v is a running mean of u^2."""

    def kept(self) -> tuple[Slot, ...]:
        return (EXP_AVG_SQ,)

    def take_in(self, step: StepContext, rate: Tensor) -> None:
        step[EXP_AVG_SQ].lerp_(step.update * step.update, rate)

    def root(self, step: StepContext) -> Tensor:
        return step[EXP_AVG_SQ].sqrt()


def mean_slots(dims: tuple[int, int], tail: Shape, in_bf16: tuple[torch.dtype, ...] = ()) -> tuple[Slot, ...]:
    """The slots of the means along `dims`, in a tensor whose sizes after the second are `tail`."""
    slots = []
    for dim, key in zip(dims, mean_keys(dims), strict=True):
        slot = next(each for each in _MEANS if each.name == key)
        every = 1 if dim == 0 else math.prod(tail) if dim == 1 else tail[dim - 2]
        slots.append(Slot(slot.name, slot.kind, every=every, in_bf16=in_bf16))
    return tuple(slots)


class FactoredSquares(_Divisor):
    """v = a b / mean(a), where a and b are running means of u^2 along the two `dims`.

    The mean of a is along the second of them if that comes first, and otherwise along the dimension before it. So
    in a tall matrix a cancels, and each row has one divisor. That is how prodigy-plus computes it.
    """

    needs_rows = True

    dims: tuple[int, int]
    tail: Shape
    in_bf16: tuple[torch.dtype, ...]

    @property
    def elementwise(self) -> bool:
        return False

    @property
    def unrolled(self) -> int:
        return math.prod(self.tail)

    def kept(self) -> tuple[Slot, ...]:
        return mean_slots(self.dims, self.tail, self.in_bf16)

    def take_in(self, step: StepContext, rate: Tensor) -> None:
        squares = self._spread(step.update * step.update, self.tail)
        rate = rate[(..., *[None] * len(self.tail))] if self.tail else rate
        for dim, means in zip(self.dims, self._means(step), strict=True):
            means.lerp_(mean_along(squares, dim + 1), rate)

    def root(self, step: StepContext) -> Tensor:
        (largest, following), (first, second) = self.dims, self._means(step)
        along = following - (following > largest)
        usual = first if along == largest else mean_along(first, along + 1)
        return ((first / (usual + 1e-30)).sqrt() * second.sqrt()).flatten(2)

    def _means(self, step: StepContext) -> list[Tensor]:
        tails = [tuple(1 if axis == dim else size for axis, size in enumerate(self.tail, 2)) for dim in self.dims]
        return [self._spread(step[slot], tail) for slot, tail in zip(self.slots, tails, strict=True)]

    @staticmethod
    def _spread(values: Tensor, tail: Shape) -> Tensor:
        return values.unflatten(2, (-1, *tail)) if tail else values


class Focus(_Divisor):
    """FOCUS (arXiv 2501.12243): `step.root` is 0.1 sign(w - a), where a is a running mean of d^2 w.

    `moved` is the slot that stands for w. The factor d^2 is prodigy-plus's, and makes the pull one towards 0.
    """

    moved: Slot | None

    def kept(self) -> tuple[Slot, ...]:
        return (MEAN_WEIGHTS,)

    def take_in(self, step: StepContext, rate: Tensor) -> None:
        step[MEAN_WEIGHTS].lerp_(self._weights(step) * (step.numbers["d"] * step.numbers["d"]), rate)

    def root(self, step: StepContext) -> Tensor:
        return (self._weights(step) - step[MEAN_WEIGHTS]).sign_().mul_(_PULL)

    def _weights(self, step: StepContext) -> Tensor:
        return step.weight if self.moved is None else step[self.moved]


class SignAndPull(Stage):
    """sign(u), plus the pull that `Focus` has put into `step.root`."""

    def apply(self, step: StepContext) -> None:
        step.update = step.update.sign().add_(step.root)
        del step.root
