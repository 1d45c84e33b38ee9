"""AdEMAMix.

Update rule:
    m = beta1 m + (1 - beta1) g
    s = beta3 s + (1 - beta3) g
    v = beta2 v + (1 - beta2) g^2
    u = (m / (1 - beta1^t) + alpha s) / (sqrt(v / (1 - beta2^t)) + eps)
    w = w - lr (u + weight_decay w)
    With t_alpha, alpha is multiplied by min(t / t_alpha, 1).
    With t_beta3, 1 / ln(beta3) is (1 - p) / ln(beta1) + p / ln(beta3), where p = min(t / t_beta3, 1).

The warm-ups are those of bitsandbytes' AdEMAMix. Its `_ReferenceAdEMAMix` agrees only for the first tensor of a group,
since it applies them again for each further one. A beta3 below beta1 is not warmed up.

Paper: Pagliardini, Ablin and Grangier, "The AdEMAMix Optimizer: Better, Faster, Older", arXiv 2409.03137.
"""

from stepforge.core.optimizer import CoreOptimizer
from stepforge.registry import classic, eight_bit
from stepforge.stages.bias import MomentumBias, SecondMomentBias
from stepforge.stages.momentum import AddSlowMomentum, Cautious, Momentum
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.second_moment import Normalise, SecondMoment
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Shape
from stepforge.stages.stage import ApplyGain


class AdEMAMixSettings(Settings):
    beta1: float
    beta2: float
    beta3: float
    alpha: float
    t_alpha: float | None
    t_beta3: float | None
    eps: float
    decoupled_decay: bool = True  # always, in the class that has no such switch
    cautious: bool = False


def ademamix(settings: AdEMAMixSettings, shape: Shape) -> Rule:
    mask = (Cautious(extra_kept=1),) if settings.cautious else ()
    fast = (Momentum(settings.beta1), *mask, MomentumBias(settings.beta1), ApplyGain())
    return assemble(
        settings,
        SecondMoment(settings.beta2),
        AddSlowMomentum(
            fast,
            settings.beta3,
            settings.alpha,
            raises_alpha=bool(settings.t_alpha),
            alpha_steps=settings.t_alpha or 0,
            raises_beta=bool(settings.t_beta3),
            beta_steps=settings.t_beta3 or 0,
            first_beta=settings.beta1,
        ),
        SecondMomentBias(settings.beta2),
        Normalise(settings.eps),
        coupled=not settings.decoupled_decay,
    )


class AdEMAMix(CoreOptimizer, declaration=classic.ADEMAMIX):
    """Adam with a second, very slow momentum. It also takes beta3 as a third number in `betas`.

    State: m, s and v, which take 12 bytes a weight in fp32 and 6 in bf16.
    """

    settings_type = AdEMAMixSettings
    rule = ademamix


class AdEMAMix8bit(CoreOptimizer, declaration=eight_bit.ADEMAMIX_8BIT):
    """A replacement for bitsandbytes' class of this name, whose checkpoints it continues.

    State: m, s and v, which take 3 bytes a weight in fp32 and 3 in bf16, and 12 in tensors below `min_8bit_size`.
    """

    settings_type = AdEMAMixSettings
    rule = ademamix
