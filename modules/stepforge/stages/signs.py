"""Signs: plain, stochastic, and Lion-K's family between the sign of an update and its direction (arXiv 2310.05898)."""

import math

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.descent import ANCHOR
from stepforge.stages.maths import norm, rms
from stepforge.stages.settings import ShapingSettings
from stepforge.stages.slots import Shape
from stepforge.stages.stage import Number, Stage, WholeTensorStage


class SignSettings(ShapingSettings):
    stochastic_sign: bool = False
    auto_kappa_p: bool = False
    kappa_p: float = 1.0


def sign_stage(settings: SignSettings, shape: Shape) -> Stage:
    if settings.stochastic_sign:
        return Sign() if settings.is_vector(shape) else StochasticSign(math.prod(shape[2:]))
    return Sign(automatic_kappa(shape) if settings.auto_kappa_p else settings.kappa_p)


def signed_power(values: Tensor, kappa: float) -> Tensor:
    """sign(x) |x|^(kappa - 1)"""
    if kappa == 1:
        return values.sign()
    return values if kappa == 2 else values.abs().pow_(kappa - 1).mul_(values.sign())


def automatic_kappa(shape: Shape) -> float:
    return 2.0 if len(shape) >= 4 else 1.0


class Sign(Stage):
    """sign(u). With another kappa, the signed power of u, scaled to the plain sign's RMS of 1."""

    kappa: float = 1.0

    @property
    def elementwise(self) -> bool:
        return self.kappa == 1

    def apply(self, step: StepContext) -> None:
        step.update = signed_power(step.update, self.kappa)
        if self.kappa != 1:
            step.amplify(1 / rms(step.update).clamp(min=1e-18))


class StochasticSign(WholeTensorStage):
    """Scale each output's inputs, then each input's outputs, to a peak of 1. The sign has that as its mean."""

    needs_rows = True

    taps: int  # a convolution's kernel positions, which are scaled apart

    @property
    def unrolled(self) -> int:
        return self.taps

    def apply(self, step: StepContext) -> None:
        step.update = self.sign(step.update, step.uniform(0))

    def sign(self, values: Tensor, noise: Tensor) -> Tensor:
        scaled = values if self.taps == 1 else values.unflatten(2, (-1, self.taps))
        for dim in (2, 1):
            scaled = scaled / scaled.abs().amax(dim, keepdim=True).clamp(min=1e-12)
        return (scaled.flatten(2) + noise).sign()


class SignDecay(WholeTensorStage):
    """Geometric decay for sign rules: along the weight's sign, at the weight's norm."""

    elements: Number
    stochastic: StochasticSign | None = None

    def numbers(self) -> dict[str, float]:
        return {"root_size": math.sqrt(self.elements)}

    def apply(self, step: StepContext) -> None:
        step.decay_along["weight"] = self._direction(step, step.weight, 1)
        if ANCHOR in step:
            step.decay_along["drift"] = self._direction(step, step.weight - step[ANCHOR], 2)

    def _direction(self, step: StepContext, values: Tensor, draw: int) -> Tensor:
        signs = values.sign() if self.stochastic is None else self.stochastic.sign(values, step.uniform(draw))
        length = step.numbers["root_size"]
        if step.variance:
            signs = torch.atan2(signs, step.variance[0].sqrt())
            length = torch.maximum(norm(signs), 1 / length)
        return signs * (norm(values) / length)
