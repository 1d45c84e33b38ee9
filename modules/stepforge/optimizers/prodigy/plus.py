"""Prodigy + Schedule-Free.

Update rule, where d starts at d0, z and x start at w, and w0 is the weights at the start:
    v = beta2 v + (1 - beta2) (d g)^2, kept as rows and columns where a dimension is 32 or more
    u = d g / (sqrt(v) + d eps), divided by the root of its RMS where that is above 1
    z = z - lr d (u + weight_decay w)
    x = (1 - c) x + c z, where c is (lr d)^2 over the sum of all such weights so far
    w = beta1 x + (1 - beta1) z
    s = beta3 s + d^2 g and r = beta3 r + d^2 g . (w0 - z), on every 11th weight before it moves
    d = max(d, d_coef r / |s|_1), with both sums taken over a group. d_limiter holds r / |s|_1 to 2^(1/4) d.

The result of training is x. `eval()` puts it into the model, for sampling and saving, and `train()` puts w back.
Each group's "d" and "effective_lr" are there for logging. Without `use_schedulefree`, a momentum of d g takes the
place of d g in u, and w takes the steps of z.

Papers: Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner", arXiv 2306.06101. Defazio
et al., "The Road Less Scheduled", arXiv 2405.15682. They are combined as in prodigy-plus-schedule-free 2.0.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base import Tracker
from stepforge.interop.prodigy_plus import factored_dims
from stepforge.optimizers.prodigy.distance import Distance, DistanceWatch
from stepforge.optimizers.prodigy.plus_estimator import PlusEstimateSettings, PlusEstimator
from stepforge.optimizers.prodigy.scaled_moments import FactoredSquares, Focus, SignAndPull, WholeSquares
from stepforge.optimizers.schedule_free.mode import ScheduleFreeMode
from stepforge.optimizers.schedule_free.peak_rate import PeakRate
from stepforge.registry import scheduleless
from stepforge.stages.bias import Rectify
from stepforge.stages.context import StepContext
from stepforge.stages.descent import ATAN_SCALE, Descend
from stepforge.stages.distance import START, SUM, DistanceProbe, ScaleByDistance, SpeedProbe
from stepforge.stages.gradient import ProjectOutWeights
from stepforge.stages.maths import rms
from stepforge.stages.momentum import Cautious, Grams, Momentum
from stepforge.stages.rule import Rule
from stepforge.stages.schedule_free import ITERATE, ScheduleFreeStep
from stepforge.stages.second_moment import Normalise
from stepforge.stages.slots import Shape, Slot
from stepforge.stages.stage import Number, Stage, WholeTensorStage

_STRIDE = 11
# The rounding errors of w0 and s affect d, so they are stored in the same dtypes as in prodigy-plus.
_START = replace(START, in_bf16=(torch.float32,))
_SUM = replace(SUM, in_bf16=(torch.float32, torch.bfloat16, torch.float16))


class ProdigyPlusSettings(PlusEstimateSettings):
    beta1: float
    eps: float | None
    weight_decay_by_lr: bool
    schedulefree_c: float
    factored: bool
    factored_fp32: bool
    use_bias_correction: bool
    use_stableadamw: bool
    use_schedulefree: bool
    use_cautious: bool
    use_grams: bool
    use_adopt: bool
    use_orthograd: bool
    use_focus: bool
    warmup_only: bool = False  # `PeakRate` acts on it

    @property
    def moved(self) -> Slot | None:
        """The slot that the update is subtracted from. None if it is subtracted from the weights."""
        return ITERATE if self.use_schedulefree else None


class ScaledAtan(Normalise):
    """4 / pi atan2(u, root(v))"""

    def apply(self, step: StepContext) -> None:
        super().apply(step)
        step.update = step.update * ATAN_SCALE


class ClampByStep(Stage):
    """Hold each element within t^(1/4), as ADOPT does (arXiv 2411.02853)."""

    def apply(self, step: StepContext) -> None:
        bound = (step.steps_done + 1).to(step.update.dtype).sqrt().sqrt()
        step.update = step.unless_idle(torch.minimum(step.update, bound).clamp_(min=-bound))


class SoftClipRms(WholeTensorStage):
    """u / root(max(1, RMS(u)))"""

    def apply(self, step: StepContext) -> None:
        step.amplify(rms(step.update).clamp(min=1).rsqrt())


class FlatDecay(Stage):
    """w = (1 - decay) w, whatever the rate."""

    flat_decay: Number

    def apply(self, step: StepContext) -> None:
        step.weight.mul_(1 - step.unless_idle(step.numbers["flat_decay"]))


def _divisor(settings: ProdigyPlusSettings, shape: Shape) -> Stage:
    common = settings.beta2, settings.use_bias_correction, settings.use_adopt
    if settings.use_focus:
        return Focus(*common, settings.moved)
    if settings.factored and (dims := factored_dims(shape)):
        is_matrix = max(dims) < 2 and math.prod(shape[2:]) == 1
        in_bf16 = () if settings.factored_fp32 else (torch.bfloat16,)
        return FactoredSquares(*common, dims, () if is_matrix else tuple(shape[2:]), in_bf16)
    return WholeSquares(*common)


def _direction(settings: ProdigyPlusSettings) -> tuple[Stage, ...]:
    """The stages that turn d g into the update.

    Without `use_schedulefree`, they correct two faults of prodigy-plus. It scales the update by d twice under
    `use_adopt`, and multiplies it by the gradient in place of the mask under `use_cautious`.
    """
    dividing: Stage = ScaledAtan(0.0, atan2=True) if settings.eps is None else Normalise(settings.eps * settings.d)
    dividing = SignAndPull() if settings.use_focus else dividing
    if settings.use_schedulefree:
        return (dividing,)
    shaping = (Cautious(),) if settings.use_cautious else (Grams(),) if settings.use_grams else ()
    averaging = (Momentum(settings.beta1), *shaping)
    return (dividing, ClampByStep(), *averaging) if settings.use_adopt else (*averaging, dividing)


def _probe(settings: ProdigyPlusSettings) -> Stage | None:
    growth = settings.d / math.sqrt(settings.d0)
    if settings.is_frozen:
        return None
    if settings.use_speed:
        return SpeedProbe(growth, _STRIDE, _START, settings.moved)
    return DistanceProbe(growth, settings.sum_beta, 1.0, _STRIDE, True, False, _SUM, _START, settings.moved)


def _descent(settings: ProdigyPlusSettings) -> tuple[Stage, ...]:
    decay, is_flat = settings.weight_decay, not settings.weight_decay_by_lr
    if not settings.use_schedulefree:
        flat = (FlatDecay(decay),) if settings.decays and is_flat else ()
        return *flat, Descend(decay, 0.0, 1.0, settings.decays and not is_flat, False, False, False)
    last = ScheduleFreeStep(
        settings.beta1,
        decay,
        boost=(1 - settings.beta1) * settings.schedulefree_c or 1.0,
        decays=settings.decays,
        flat_decay=is_flat,
        by_peak=False,
        shaping="cautious" if settings.use_cautious else "grams" if settings.use_grams else "",
        reports=True,
    )
    return (last,)


def prodigy_plus(settings: ProdigyPlusSettings, shape: Shape) -> Rule:
    stages = (
        ScaleByDistance(settings.d, settings.rate_d),
        Rectify(settings.beta2) if settings.use_bias_correction else None,
        _divisor(settings, shape),
        *_direction(settings),
        ProjectOutWeights(of_update=True, weights=settings.moved) if settings.use_orthograd else None,
        SoftClipRms() if settings.use_stableadamw and settings.eps is not None else None,
        _probe(settings),
        *_descent(settings),
    )
    return Rule(tuple(filter(None, stages)), settings)


class _Sampling(Tracker):
    """Tells storage that s and w0 cover only every 11th weight. There is no option for it."""

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        return {"slice_p": _STRIDE}


class ProdigyPlusScheduleFree(CoreOptimizer, declaration=scheduleless.PRODIGY_PLUS):
    """A replacement for prodigy-plus's class of this name, whose checkpoints it continues. Leave `lr` at 1.

    State: z, and s and w0 for every 11th weight, which take 4.4 bytes a weight in fp32 and 2.4 in bf16.
    """

    settings_type = ProdigyPlusSettings
    rule = prodigy_plus
    trackers = (ScheduleFreeMode, PeakRate, partial(Distance, PlusEstimator()), _Sampling)
    stall_watch = DistanceWatch
