"""The running mean square of the gradient, and the division by its root."""

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.descent import ATAN_SCALE
from stepforge.stages.maths import TINY, rms
from stepforge.stages.slots import Kind, Slot
from stepforge.stages.spikes import LineSpikes
from stepforge.stages.stage import Number, Stage

EXP_AVG_SQ = Slot("exp_avg_sq", Kind.POSITIVE)
_HIGHEST = Slot("max_exp_avg_sq", Kind.POSITIVE)
_LEAST_FISHER_DIVISOR = 1e-16  # keeps the squares within fp32


class SecondMoment(Stage):
    """v = beta v + (1 - beta) u^2, and `step.root` = root(v + floor).

    Kourkoutas-beta moves beta towards `beta_min` by the layer's spike, or by those of `lines`. AMSGrad takes the root
    of the highest v so far. With `waits`, a tensor's first step leaves v as it is.
    """

    beta: Number
    slot: Slot = EXP_AVG_SQ
    kourkoutas: bool = False
    beta_min: Number = 0.0
    amsgrad: bool = False
    floor: float = 0.0
    waits: bool = False
    lines: LineSpikes | None = None

    @property
    def needs_rows(self) -> bool:  # type: ignore[override]
        return self.lines is not None

    @property
    def elementwise(self) -> bool:
        return self.lines is None

    @property
    def slots(self) -> tuple[Slot, ...]:
        own = (self.slot, _HIGHEST) if self.amsgrad else (self.slot,)
        return own + self.lines.slots if self.lines else own

    @property
    def tallies_gradient(self) -> bool:
        return self.kourkoutas

    @property
    def wants(self) -> tuple[str, ...]:
        return ("spike",) if self.kourkoutas and not self.lines else ()

    def numbers(self) -> dict[str, float]:
        numbers = {f"{self.slot.name}_rate": 1 - self.beta, **(self.lines.numbers() if self.lines else {})}
        return {**numbers, "beta2_span": self.beta - self.beta_min} if self.kourkoutas else numbers

    def take_in(self, step: StepContext) -> Tensor:
        """Advance v, and return it."""
        rate = step.numbers[f"{self.slot.name}_rate"]
        if self.kourkoutas:
            spikes = self.lines.next_spikes(step) if self.lines else step.given["spike"]
            step.adapted_rate = rate = rate + step.numbers["beta2_span"] * spikes
        return step[self.slot].lerp_(step.update * step.update, rate * (step.steps_done > 0) if self.waits else rate)

    def apply(self, step: StepContext) -> None:
        average = self.take_in(step)
        if self.amsgrad:
            average = step[_HIGHEST].clamp_(min=average)
        step.root = (average + self.floor if self.floor else average).sqrt()


class Normalise(Stage):
    """u / (root(v) + eps), or atan2(u, root(v)). Fisher decay is divided in the same way, up to an RMS of 1."""

    eps: Number
    atan2: bool = False
    fisher: bool = False

    @property
    def elementwise(self) -> bool:
        return self.atan2 or not self.fisher

    def numbers(self) -> dict[str, float]:
        return {"eps": max(self.eps, TINY)}

    def apply(self, step: StepContext) -> None:
        root, bias, eps = step.root, step.root_bias, step.numbers["eps"]
        del step.root
        if self.atan2:
            root = root if bias is None else root.div_(bias)
            step.update = torch.atan2(step.update, root)
            if self.fisher:
                step.decay_scale = torch.atan2(torch.ones_like(root), root).mul_(ATAN_SCALE)
            return
        if bias is not None:  # moving the bias out of the divisor saves a pass
            eps = (eps * bias).clamp(min=TINY)
            step.amplify(bias)
        step.update = step.update / root.add_(eps)
        if self.fisher:
            scale = (1 if bias is None else bias) / root.clamp(min=_LEAST_FISHER_DIVISOR)
            step.decay_scale = scale / rms(step.weight * scale).clamp(min=1)
