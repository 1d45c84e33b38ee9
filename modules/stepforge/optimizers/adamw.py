"""Adam and AdamW.

Update rule:
    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    u = (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)
    w = w - lr (u + weight_decay w)

Papers: Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv 1412.6980. Loshchilov and Hutter,
"Decoupled Weight Decay Regularization", arXiv 1711.05101.
"""

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base_rate import DecayRate
from stepforge.core.trackers.kourkoutas import Kourkoutas
from stepforge.registry import advanced, classic, eight_bit
from stepforge.stages.bias import MomentumBias, SecondMomentBias
from stepforge.stages.gradient import orthogonal_gradient
from stepforge.stages.moments import MomentSettings, first_moment, normalise, second_moment, step_scale
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.slots import Shape
from stepforge.stages.spectral import spectral_scaling
from stepforge.stages.stage import ApplyGain


class AdamSettings(MomentSettings):
    amsgrad: bool = False
    normed_momentum: bool = False
    use_bias_correction: bool = True  # always, in the classes that have no such switch


def adamw(settings: AdamSettings, shape: Shape, *, coupled: bool = False) -> Rule:
    averaging, dividing, corrected = first_moment(settings), normalise(settings), settings.use_bias_correction
    return assemble(
        settings,
        orthogonal_gradient(settings, shape),
        second_moment(settings, amsgrad=settings.amsgrad),
        SecondMomentBias(settings.beta2) if corrected else None,
        *((dividing, ApplyGain(), *averaging) if settings.normed_momentum else (*averaging, dividing)),
        spectral_scaling(settings, shape),
        MomentumBias(settings.beta1) if corrected else None,
        scale=step_scale(settings),
        coupled=coupled,
    )


def adam(settings: AdamSettings, shape: Shape) -> Rule:
    return adamw(settings, shape, coupled=True)


class AdamW(CoreOptimizer, declaration=classic.ADAMW):
    """A replacement for `torch.optim.AdamW`, whose checkpoints it continues.

    State: m and v, which take 8 bytes a weight in fp32 and 4 in bf16. `amsgrad` adds a third such average.
    """

    settings_type = AdamSettings
    rule = adamw


class Adam(CoreOptimizer, declaration=classic.ADAM):
    """A replacement for `torch.optim.Adam`. It adds weight_decay w to g, and leaves that term out of the last line.

    State: m and v, which take 8 bytes a weight in fp32 and 4 in bf16. `amsgrad` adds a third such average.
    """

    settings_type = AdamSettings
    rule = adam


class AdamW8bit(CoreOptimizer, declaration=eight_bit.ADAMW_8BIT):
    """A replacement for bitsandbytes' class of this name, whose checkpoints it continues.

    State: m and v, which take 2 bytes a weight in fp32 and 2 in bf16, and 8 in tensors below `min_8bit_size`.
    """

    settings_type = AdamSettings
    rule = adamw


class Adam8bit(CoreOptimizer, declaration=eight_bit.ADAM_8BIT):
    """`AdamW8bit` with no decay by default. As in bitsandbytes, and unlike in torch's Adam, the decay is decoupled.

    State: m and v, which take 2 bytes a weight in fp32 and 2 in bf16, and 8 in tensors below `min_8bit_size`.
    """

    settings_type = AdamSettings
    rule = adamw


class AdamW_adv(CoreOptimizer, declaration=advanced.ADAMW_ADV):
    """AdamW with adv_optm's options. With none of them switched on, it computes what `torch.optim.AdamW` does.

    State: m and v, which take 8 bytes a weight in fp32 and 4 in bf16. `use_AdEMAMix` adds a third such average, and
    `state_precision` shrinks them all.
    """

    settings_type = AdamSettings
    rule = adamw
    trackers = (Kourkoutas, DecayRate)
