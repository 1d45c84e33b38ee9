"""Simplified AdEMAMix.

Update rule:
    m = beta1 m + g
    v = beta2 v + (1 - beta2) g^2
    c = (1 - beta1^t) / (1 - beta1), the sum of the weights in m
    u = (m + alpha_grad g) / (sqrt(v / (1 - beta2^t)) + eps) / sqrt(c)
    w = w - lr / (c + alpha_grad) (u + weight_decay w)
    Without use_bias_correction, u is (m + alpha_grad g) / (sqrt(v) + eps).

Paper: Morwani et al., "Connections between Schedule-Free Optimizers, AdEMAMix, and Accelerated SGD Variants",
arXiv 2502.02431. The division of the rate is adv_optm's.
"""

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.kourkoutas import Kourkoutas
from stepforge.registry import advanced
from stepforge.stages.context import StepContext
from stepforge.stages.gradient import orthogonal_gradient
from stepforge.stages.moments import KourkoutasSettings, second_moment
from stepforge.stages.momentum import SummedMomentum
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.second_moment import Normalise
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage

_SUM_OF_WEIGHTS = Slot("den_sum", Kind.SCALAR)


class SimplifiedAdEMAMixSettings(KourkoutasSettings):
    beta1: float
    eps: float
    alpha_grad: float
    beta1_warmup: int | None
    min_beta1: float | None
    use_bias_correction: bool


class RunningBias(Stage):
    """Divide v by the sum of the weights that went into it, which follows a scheduled beta2."""

    slots = (_SUM_OF_WEIGHTS,)

    beta2: Number

    def numbers(self) -> dict[str, float]:
        return {"den_sum_rate": 1 - self.beta2}

    def apply(self, step: StepContext) -> None:
        weights = step[_SUM_OF_WEIGHTS]
        step.root_bias = weights.add_((1 - weights) * step.numbers["den_sum_rate"]).sqrt()


def simplified_ademamix(settings: SimplifiedAdEMAMixSettings, shape: Shape) -> Rule:
    return assemble(
        settings,
        orthogonal_gradient(settings, shape),
        second_moment(settings),
        SummedMomentum(
            settings.beta1,
            settings.alpha_grad,
            shrinks_lr=True,
            corrected=settings.use_bias_correction,
            warms_up=bool(settings.beta1_warmup),
            first_beta=settings.min_beta1 or 0.0,
            warmup_steps=settings.beta1_warmup or 0,
        ),
        RunningBias(settings.beta2) if settings.use_bias_correction else None,
        Normalise(settings.eps),
    )


class Simplified_AdEMAMix(CoreOptimizer, declaration=advanced.SIMPLIFIED_ADEMAMIX):
    """Adam with one slow sum of gradients, to which the current gradient is added with a large weight.

    State: m and v, which take 8 bytes a weight in fp32 and 4 in bf16.
    """

    settings_type = SimplifiedAdEMAMixSettings
    rule = simplified_ademamix
    trackers = (Kourkoutas,)
