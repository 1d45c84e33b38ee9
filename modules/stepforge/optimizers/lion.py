"""Lion.

Update rule:
    u = sign(beta1 m + (1 - beta1) g)
    w = w - lr (u + weight_decay w)
    m = beta2 m + (1 - beta2) g

Paper: Chen et al., "Symbolic Discovery of Optimization Algorithms", arXiv 2302.06675.
"""

from dataclasses import replace

import torch

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base_rate import DecayRate
from stepforge.registry import advanced, classic, eight_bit
from stepforge.stages.context import StepContext
from stepforge.stages.gradient import Centralise, ClipGradient, orthogonal_gradient
from stepforge.stages.maths import norm
from stepforge.stages.momentum import EXP_AVG, Cautious
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.signs import SignSettings, sign_stage
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.spectral import spectral_scaling
from stepforge.stages.stage import Number, Stage

_MOMENTUM = replace(EXP_AVG, keeps_sign=True)
_USUAL_NORM = Slot("usual_norm", Kind.SCALAR)


class LionSettings(SignSettings):
    beta1: float
    beta2: float
    # adv_optm's options
    clip_threshold: float = 0.0
    cautious_mask: bool = False
    # pytorch_optimizer's
    use_gc: bool = False
    cautious: bool = False
    adanorm: bool = False
    adanorm_r: float = 0.0


class LionMomentum(Stage):
    """The update is beta1 m + (1 - beta1) u. Then m = beta2 m + (1 - beta2) u.

    AdaNorm (arXiv 2210.06364) raises the u that goes into m to its usual norm, if it is below that.
    """

    beta1: Number
    beta2: Number
    adanorm: bool
    norm_beta: Number

    @property
    def elementwise(self) -> bool:
        return not self.adanorm

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (_MOMENTUM, _USUAL_NORM) if self.adanorm else (_MOMENTUM,)

    def numbers(self) -> dict[str, float]:
        numbers = {"blend": 1 - self.beta1, "exp_avg_rate": 1 - self.beta2}
        return {**numbers, "norm_rate": 1 - self.norm_beta} if self.adanorm else numbers

    def apply(self, step: StepContext) -> None:
        average, fresh = step[EXP_AVG], step.update
        step.update = average.lerp(fresh, step.numbers["blend"])
        if self.adanorm:
            length = norm(fresh)
            usual = step[_USUAL_NORM].lerp_(length, step.numbers["norm_rate"])
            fresh = fresh * torch.where(length > 0, usual / length, 1.0).clamp(min=1)
        average.lerp_(fresh, step.numbers["exp_avg_rate"])


def lion(settings: LionSettings, shape: Shape, before: Stage | None = None, after: Stage | None = None) -> Rule:
    """Lion's rule. Prodigy adds the stages `before` the momentum and `after` the sign."""
    return assemble(
        settings,
        Centralise() if settings.use_gc and len(shape) > 1 else None,
        ClipGradient(settings.clip_threshold) if settings.clip_threshold else None,
        orthogonal_gradient(settings, shape),
        before,
        LionMomentum(settings.beta1, settings.beta2, settings.adanorm, settings.adanorm_r),
        sign_stage(settings, shape),
        Cautious() if settings.cautious_mask else None,
        Cautious(extra_kept=1) if settings.cautious else None,
        spectral_scaling(settings, shape),
        after,
    )


class Lion(CoreOptimizer, declaration=classic.LION):
    """Lion steps by the sign of a blend of momentum and gradient. This class has pytorch_optimizer's options.

    State: m, which takes 4 bytes a weight in fp32 and 2 in bf16.
    """

    settings_type = LionSettings
    rule = lion


class Lion8bit(CoreOptimizer, declaration=eight_bit.LION_8BIT):
    """A replacement for bitsandbytes' class of this name, whose checkpoints it continues.

    State: m, which takes 1 bytes a weight in fp32 and 1 in bf16, and 4 in tensors below `min_8bit_size`.
    """

    settings_type = LionSettings
    rule = lion


class Lion_adv(CoreOptimizer, declaration=advanced.LION_ADV):
    """Lion steps by the sign of a blend of momentum and gradient. This class has adv_optm's options.

    State: m, which takes 4 bytes a weight in fp32 and 2 in bf16.
    """

    settings_type = LionSettings
    rule = lion
    trackers = (DecayRate,)
