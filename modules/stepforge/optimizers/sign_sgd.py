"""SignSGD with momentum.

Update rule:
    m = momentum m + g
    w = w - lr (sign(m) + weight_decay w)
    With auto_kappa_p, a convolution takes m / RMS(m) in place of the sign.

Paper: Bernstein et al., "signSGD: Compressed Optimisation for Non-Convex Problems", arXiv 1802.04434.
"""

import math

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base_rate import DecayRate
from stepforge.registry import advanced
from stepforge.stages.momentum import SummedMomentum, momentum
from stepforge.stages.projected import ProjectionSettings, projected_momentum
from stepforge.stages.rule import Rule
from stepforge.stages.signs import SignDecay, SignSettings, StochasticSign, sign_stage
from stepforge.stages.slots import Shape
from stepforge.stages.stage import Stage


class SignSGDSettings(ProjectionSettings, SignSettings):
    Simplified_AdEMAMix: bool
    alpha_grad: float


def sign_sgd(settings: SignSGDSettings, shape: Shape) -> Rule:
    sign, normed = sign_stage(settings, shape), settings.normed_momentum
    average: Stage = SummedMomentum(settings.momentum, settings.alpha_grad, adds_gradient=settings.Simplified_AdEMAMix)
    if normed or settings.nesterov:
        average = momentum(settings.momentum, nesterov=settings.nesterov, share=settings.nesterov_coef, normed=normed)
    decay = SignDecay(math.prod(shape), sign if isinstance(sign, StochasticSign) else None)
    return projected_momentum(settings, shape, sign, average, decay, by_lines=False)


class SignSGD_adv(CoreOptimizer, declaration=advanced.SIGNSGD_ADV):
    """Steps by the sign of a decaying sum of gradients.

    State: m, which takes 4 bytes a weight in fp32 and 2 in bf16. At a momentum of 0 there is none.
    """

    settings_type = SignSGDSettings
    rule = sign_sgd
    trackers = (DecayRate,)
