"""Corrections for averages that start at zero."""

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.maths import log_of
from stepforge.stages.stage import Number, Stage


def _filled(step: StepContext, log_beta: str, lag: int = 0) -> Tensor:
    """1 - beta^t"""
    return torch.expm1((step.steps_done + (1 - lag)).clamp(min=1) * step.numbers[log_beta]).neg()


class MomentumBias(Stage):
    """Divide the step by 1 - beta1^t. The factor waits in `step.gain`."""

    beta1: Number

    def numbers(self) -> dict[str, float]:
        return {"log_beta1": log_of(self.beta1)}

    def apply(self, step: StepContext) -> None:
        step.amplify(1 / _filled(step, "log_beta1"))


class SecondMomentBias(Stage):
    """Divide v by 1 - beta2^t. It goes between `SecondMoment` and `Normalise`."""

    beta2: Number

    def numbers(self) -> dict[str, float]:
        return {"log_beta2": log_of(self.beta2)}

    def apply(self, step: StepContext) -> None:
        if not hasattr(step, "root"):
            raise ValueError("SecondMomentBias must come after SecondMoment and before Normalise.")
        step.root_bias = _filled(step, "log_beta2").sqrt()


class StepBias(Stage):
    """Scale the step by root(1 - beta2^t) / (1 - beta1^t), which corrects epsilon too. The factor waits in `step.gain`.

    `scales_rate` takes decay and Prodigy's sums along. `lag` counts the steps that went into no average.
    """

    beta1: Number
    beta2: Number
    scales_rate: bool = False
    lag: int = 0

    def numbers(self) -> dict[str, float]:
        return {"log_beta1": log_of(self.beta1), "log_beta2": log_of(self.beta2)}

    def apply(self, step: StepContext) -> None:
        factor = _filled(step, "log_beta2", self.lag).sqrt() / _filled(step, "log_beta1", self.lag)
        if self.scales_rate:
            step.lr = step.lr * factor
        else:
            step.amplify(factor)


class Rectify(Stage):
    """RAdam (arXiv 1908.03265): scale the rate by how far v can be trusted, given the length rho of its average.

    Until rho is above 4 the rate is 0, or unless `silent`, the update is the plain gradient.
    """

    beta2: Number
    silent: bool = True

    def numbers(self) -> dict[str, float]:
        longest = 2 / (1 - self.beta2) - 1
        scale = longest / ((longest - 4) * (longest - 2)) if longest > 4 else 0.0
        return {"log_beta2": log_of(self.beta2), "longest_rho": longest, "rho_scale": scale}

    def apply(self, step: StepContext) -> None:
        rho = self._length(step)
        trusted, rho = rho > 4, rho.clamp(min=4)
        factor = ((rho - 4) * (rho - 2) / rho * step.numbers["rho_scale"]).sqrt()
        if not self.silent:
            step.apply_gain()
            step.update, factor = torch.where(trusted, step.update, step.grad), torch.where(trusted, factor, 1.0)
        step.lr = step.lr * factor

    @staticmethod
    def _length(step: StepContext) -> Tensor:
        """longest - 2 t beta^t / (1 - beta^t). Early on that cancels in fp32, so a series stands in."""
        half_rate = step.numbers["log_beta2"] * -0.5
        count = (step.steps_done + 1).to(half_rate.dtype)
        elapsed = count * half_rate
        early = count + _coth_less_pole(half_rate) - count * _coth_less_pole(elapsed.clamp(max=1))
        late = step.numbers["longest_rho"] - 2 * count / torch.expm1((2 * elapsed).clamp(max=80))
        return torch.where(elapsed < 0.4, early, late)


def _coth_less_pole(x: Tensor) -> Tensor:
    """coth(x) - 1 / x, for x below 0.4."""
    square = x * x
    return x * (1 / 3 - square * (1 / 45 - square * (2 / 945 - square * (1 / 4725))))
