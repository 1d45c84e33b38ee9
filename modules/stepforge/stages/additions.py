"""The stages that the core adds to any algorithm's rule: global clipping, LoRA+ and an average of the weights."""

from collections.abc import Callable
from typing import Any

import torch

from stepforge.stages.context import StepContext
from stepforge.stages.rule import Rule
from stepforge.stages.settings import TypedValues
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage

WEIGHT_AVERAGE = Slot("weight_average", Kind.WEIGHTS)
# What trackers supply. A kernel that is given its tensor's squared norm needs no sweep to find it.
GLOBAL_NORM, OWN_GRAD_SQ, IS_LORA_B = "global_norm", "own_grad_sq", "is_lora_b"
NORM_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_

RuleMaker = Callable[[Any, Shape], Rule]


class ClipByGlobalNorm(Stage):
    """g min(1, limit / the norm of all gradients). The gradient in memory stays as it is."""

    wants = (GLOBAL_NORM, OWN_GRAD_SQ)
    prepares_gradient = True

    global_limit: Number

    def apply(self, step: StepContext) -> None:
        factor = (step.numbers["global_limit"] / (step.given[GLOBAL_NORM] + NORM_EPS)).clamp(max=1)
        step.grad = step.update = step.grad * factor
        if "grad_sq" in step.tally:
            step.tally["grad_sq"] = step.tally["grad_sq"] * factor * factor


class SkipWithOtherParts(Stage):
    """Has a flat piece's step skipped by the norm of all ranks' pieces, so that their step counts stay equal."""

    wants = (OWN_GRAD_SQ,)
    prepares_gradient = True

    def apply(self, step: StepContext) -> None:
        pass


class LoraPlus(Stage):
    """Multiply the rate of a LoRA's B matrix (arXiv 2402.12354)."""

    wants = (IS_LORA_B,)

    loraplus_ratio: Number

    def apply(self, step: StepContext) -> None:
        step.rate_factor = torch.where(step.given[IS_LORA_B] > 0, step.numbers["loraplus_ratio"], 1.0)
        step.lr = step.lr * step.rate_factor


class AverageWeights(Stage):
    """a = decay a + (1 - decay) w, with the new weights. While it `warms_up`, decay is at most (1 + t) / (10 + t)."""

    slots = (WEIGHT_AVERAGE,)

    decay: Number
    warms_up: bool

    def numbers(self) -> dict[str, float]:
        return {"ema_rate": 1 - self.decay}

    def apply(self, step: StepContext) -> None:
        rate = step.numbers["ema_rate"]
        if self.warms_up:
            rate = (9 / (step.steps_done + 11).to(rate.dtype)).clamp(min=rate)
        step[WEIGHT_AVERAGE].lerp_(step.weight, rate)


class Additions(TypedValues):
    clip_grad_norm: float
    loraplus_ratio: float
    ema_decay: float
    ema_warmup: bool
    has_other_parts: bool = False  # on other ranks, of the weights that an engine has flattened

    def added_to(self, make: RuleMaker) -> RuleMaker:
        if not (self.clip_grad_norm or self.loraplus_ratio != 1 or self.ema_decay or self.has_other_parts):
            return make
        return lambda settings, shape: self._extended(make(settings, shape))

    def _extended(self, rule: Rule) -> Rule:
        stages = list(rule.stages)
        if self.loraplus_ratio != 1:  # the rate does not travel between passes, and only the last one uses it
            last_pass = max((place + 1 for place, stage in enumerate(stages) if stage.multiplies_matrices), default=0)
            stages.insert(last_pass, LoraPlus(self.loraplus_ratio))
        if self.clip_grad_norm:
            stages.insert(0, ClipByGlobalNorm(self.clip_grad_norm))
        elif self.has_other_parts:
            stages.insert(0, SkipWithOtherParts())
        if self.ema_decay:
            stages.append(AverageWeights(self.ema_decay, self.ema_warmup))
        return Rule(tuple(stages), rule.settings)
