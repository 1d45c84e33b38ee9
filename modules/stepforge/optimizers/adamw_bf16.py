"""SimpleTuner's adamw_bf16, which is not AdamW.

Update rule:
    m = beta1 (1 - beta1) m + g
    v = beta2 v + (1 - beta2) g^2
    u = sqrt(1 - beta2^t) m / (sqrt(v) + eps)
    w = w - lr (u + weight_decay w)

The original saves its decay up, and applies it in lumps of 0.5%. Here it acts at every step.

Paper: there is none. The rule is that of SimpleTuner's class, https://github.com/bghira/SimpleTuner.
"""

from stepforge.core.optimizer import CoreOptimizer
from stepforge.registry import classic
from stepforge.stages.bias import StepBias
from stepforge.stages.momentum import SummedMomentum
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.second_moment import Normalise, SecondMoment
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Shape


class AdamWBF16Settings(Settings):
    beta1: float
    beta2: float
    eps: float


def adamw_bf16(settings: AdamWBF16Settings, shape: Shape) -> Rule:
    return assemble(
        settings,
        SecondMoment(settings.beta2),
        SummedMomentum(settings.beta1 * (1 - settings.beta1), alpha_grad=0.0, adds_gradient=False),
        Normalise(settings.eps),
        StepBias(beta1=0.0, beta2=settings.beta2),
    )


class AdamWBF16(CoreOptimizer, declaration=classic.ADAMW_BF16):
    """A replacement for SimpleTuner's class of this name, whose checkpoints it continues. It takes weights of any type.

    State: m and v, which take 8 bytes a weight in fp32 and 4 in bf16.
    """

    settings_type = AdamWBF16Settings
    rule = adamw_bf16
