"""The step of the schedule-free rules (arXiv 2405.15682), which keep an average of their iterates as they go.

z takes the plain steps, and x is a weighted average of z. The model holds y = beta x + (1 - beta) z, which gives x.
"""

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.maths import TINY
from stepforge.stages.momentum import cautious_part
from stepforge.stages.slots import Kind, Slot
from stepforge.stages.stage import Number, Stage

ITERATE = Slot("z", Kind.WEIGHTS)
BLEND = Slot("blend_beta", Kind.SCALAR)  # the beta that y was formed with; 0 before the first step
PEAK_RATE = Slot("peak_rate", Kind.SCALAR)
TOTAL_WEIGHT = Slot("total_weight", Kind.SCALAR)  # over t^r peak_rate^power, so that fp32 can hold it
Y_SHARE = "y_share"  # a tally: the share of z's step that y took


def average_from(blended: Tensor, iterate: Tensor, beta: Tensor) -> Tensor:
    """x, from y and z."""
    return blended + (blended - iterate) * (1 / beta - 1)


def blend_of(average: Tensor, iterate: Tensor, beta: Tensor) -> Tensor:
    """y, from x and z."""
    return average + (iterate - average) * (1 - beta)


class WarmUp(Stage):
    """Multiply the rate by min(1, t / warmup_steps)."""

    warmup_steps: Number

    def apply(self, step: StepContext) -> None:
        step.lr = step.lr * ((step.steps_done + 1) / step.numbers["warmup_steps"]).clamp(max=1)


class ScheduleFreeStep(Stage):
    """z = z - lr (u + decay y), x = (1 - c) x + c z, and y follows.

    c is this step's weight over all so far, times `boost`, and at most 1. A step's weight is t^r rate^power, with the
    highest rate so far if `by_peak`. `flat_decay` is not multiplied by the rate. `shaping` has y move only where it
    goes along with u ("cautious"), or in u's direction throughout ("grams").
    With `reports`, it tallies `Y_SHARE`.
    """

    whole_tensor_tallies = (Y_SHARE,)

    beta: Number
    decay: Number
    r: Number = 0.0
    power: Number = 2.0
    boost: Number = 1.0
    decays: bool = True
    flat_decay: bool = False
    by_peak: bool = True
    shaping: str = ""
    reports: bool = False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return ITERATE, BLEND, PEAK_RATE, TOTAL_WEIGHT

    @property
    def elementwise(self) -> bool:
        return self.shaping != "cautious"

    def apply(self, step: StepContext) -> None:
        blended, iterate = step.weight, step[ITERATE]
        pull, share = self._shares(step)
        step.apply_gain()
        update, shrink = step.update, None
        if self.decays and self.flat_decay:
            shrink = blended * step.unless_idle(step.numbers["decay"])
        elif self.decays:
            update = torch.addcmul(update, blended, step.numbers["decay"])
        if self.shaping:
            move = (blended - iterate).mul_(pull).addcmul_(update, step.lr * share)
            blended.sub_(cautious_part(move, update) if self.shaping == "cautious" else move.abs_().mul_(update.sign()))
        else:
            blended.lerp_(iterate, pull).addcmul_(update, -step.lr * share)
        iterate.addcmul_(update, -step.lr)
        if shrink is not None:
            iterate.sub_(shrink)
            blended.addcmul_(shrink, -share)

    def _shares(self, step: StepContext) -> tuple[Tensor, Tensor]:
        """How far y moves towards the old z, and its share of z's step. A change of beta leaves x unchanged."""
        beta, before = step.numbers["beta"], step[BLEND]
        fresh = (self._fresh_weight(step) * step.numbers["boost"]).clamp(max=1)
        kept = torch.where(before > 0, beta / before.clamp(min=TINY), 1.0)
        share = 1 - beta * (1 - fresh)
        before.copy_(before * 0 + beta)
        if self.reports:
            step.tally[Y_SHARE] = share
        return kept * fresh + (1 - kept), share

    def _fresh_weight(self, step: StepContext) -> Tensor:
        power, peak, total = step.numbers["power"], step[PEAK_RATE], step[TOTAL_WEIGHT]
        highest = peak.clamp(min=step.lr)
        divisor, count = highest.clamp(min=TINY), step.steps_done.clamp(min=1).to(peak.dtype)
        weight = ((highest if self.by_peak else step.lr) / divisor).pow(power)
        total.mul_((peak / divisor).pow(power) * (count / (count + 1)).pow(step.numbers["r"])).add_(weight)
        peak.copy_(highest)
        return weight / total.clamp(min=TINY)
