"""The per-tensor sums behind an estimate d of the distance to a solution, as in Prodigy (arXiv 2306.06101)."""

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.maths import local_total, total
from stepforge.stages.slots import Kind, Slot
from stepforge.stages.stage import Number, Stage, WholeTensorStage
from stepforge.storage.addressing import sampled

SUM = Slot("s", Kind.SAMPLED_SUM)
START = Slot("p0", Kind.SAMPLED_START)
USUAL_PROGRESS = Slot("exp_avg_x0_dot", Kind.SCALAR)
LONGEST_L1 = Slot("max_x0_minus_l1_norm", Kind.SCALAR)
LONGEST_L2 = Slot("max_x0_minus_l2_norm", Kind.SCALAR)
PROBE_SLOTS = (SUM, START, USUAL_PROGRESS, LONGEST_L1, LONGEST_L2)

_LEAST_LENGTH = 1e-8


class ScaleByDistance(Stage):
    """The averages see d g, and the rate is `rate_d` lr."""

    tiny_numbers = ("d",)

    d: Number
    rate_d: Number

    def apply(self, step: StepContext) -> None:
        step.update = step.update * step.numbers["d"]
        step.lr = step.lr * step.numbers["rate_d"]


def _samples(step: StepContext, start: Slot, moved: Slot | None, stride: int) -> tuple[Tensor, Tensor]:
    """g and w0 - w on every `stride`-th weight. `moved` is the slot that stands for w."""
    first = step.numbers.get("first_sample")  # a shard has one
    weight = step.weight if moved is None else step[moved]
    return sampled(step.grad, step[start], stride, first), step[start] - sampled(weight, step[start], stride, first)


class DistanceProbe(Stage):
    """On every `stride`-th weight, with c = lr d growth: tally c g.(w0 - w), and |s|_1 after s = beta3 s + c g."""

    growth: Number  # d / d0
    beta3: Number
    counts: Number  # 1, or 0 to tally no denominator
    stride: int
    safeguard: bool  # s leaves lr out
    by_rate: bool = True  # if false, the numerator leaves lr out too
    sum: Slot = SUM
    start: Slot = START
    moved: Slot | None = None

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.sum, self.start

    def apply(self, step: StepContext) -> None:
        numbers, summed = step.numbers, step[SUM]
        grad, way_back = _samples(step, self.start, self.moved, self.stride)
        without_rate = step.unless_idle(numbers["growth"] * numbers["d"])
        scale = numbers["growth"] * step.lr if self.by_rate else without_rate
        step.tally["d_numerator"] = scale * local_total(way_back.mul_(grad))
        summed.copy_(self._rounded(summed.mul_(numbers["beta3"])))
        summed.addcmul_(grad, without_rate if self.safeguard else scale)
        step.tally["d_denominator"] = numbers["counts"] * local_total(self._rounded(summed).abs())

    def _rounded(self, values: Tensor) -> Tensor:
        """prodigy-plus works on its bf16 sum in bf16, which moves d by up to 2%."""
        return values.to(torch.bfloat16).to(values.dtype) if values.dtype in self.sum.in_bf16 else values


class SpeedProbe(WholeTensorStage):
    """SPEED: tally d growth p / (l1 (1 + l2)^2), and l2.

    p follows g.(w0 - w) at the rate t^-0.75, and l1 and l2 are the highest norms of w0 - w so far.
    """

    whole_tensor_tallies = ("d_numerator", "d_denominator")

    growth: Number
    stride: int
    start: Slot
    moved: Slot | None

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.start, USUAL_PROGRESS, LONGEST_L1, LONGEST_L2

    def apply(self, step: StepContext) -> None:
        grad, way_back = _samples(step, self.start, self.moved, self.stride)
        usual, l1, l2 = step[USUAL_PROGRESS], step[LONGEST_L1], step[LONGEST_L2]
        rate = torch.where(l1 > 0, (step.steps_done + 1).to(usual.dtype).pow(-0.75), 1.0)
        usual.lerp_(total(way_back * grad), rate)
        lengths = total(way_back.abs()), total(way_back * way_back).sqrt()
        for longest, length in zip((l1, l2), lengths, strict=True):
            longest.clamp_(min=step.unless_idle(length.clamp(min=_LEAST_LENGTH)))
        scale = step.unless_idle(step.numbers["growth"] * step.numbers["d"])
        step.tally["d_numerator"] = scale * usual / (l1.clamp(min=_LEAST_LENGTH) * (1 + l2) * (1 + l2))
        step.tally["d_denominator"] = l2 * 1
