"""Schedule-free SGD, AdamW and RAdam.

Update rule, where z and x start at w, and beta is beta1 or momentum:
    u = g in SGD. Otherwise v = beta2 v + (1 - beta2) g^2 and u = g / (sqrt(v / (1 - beta2^t)) + eps).
    a = lr min(1, t / warmup_steps). In RAdam it is lr times the rectification.
    z = z - a (u + weight_decay w)
    x = (1 - c) x + c z, where c is t^r max(a)^weight_lr_power over the sum of all such weights so far
    w = beta x + (1 - beta) z

The result of training is x. `eval()` puts it into the model, for sampling and saving, and `train()` puts w back.

Papers: Defazio et al., "The Road Less Scheduled", arXiv 2405.15682. Liu et al., "On the Variance of the Adaptive
Learning Rate and Beyond", arXiv 1908.03265.
"""

from stepforge.core.optimizer import CoreOptimizer
from stepforge.optimizers.schedule_free.mode import ScheduleFreeMode
from stepforge.optimizers.schedule_free.peak_rate import PeakRate
from stepforge.registry import scheduleless
from stepforge.stages.bias import Rectify, SecondMomentBias
from stepforge.stages.rule import Rule
from stepforge.stages.schedule_free import ScheduleFreeStep, WarmUp
from stepforge.stages.second_moment import Normalise, SecondMoment
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Shape
from stepforge.stages.stage import Stage


class AveragingSettings(Settings):
    r: float
    weight_lr_power: float
    warmup_steps: int = 0
    warmup_only: bool = False  # `PeakRate` acts on it


class AveragedSGDSettings(AveragingSettings):
    momentum: float


class AveragedAdamSettings(AveragingSettings):
    beta1: float
    beta2: float
    eps: float
    silent_sgd_phase: bool = False


def _averaged(settings: AveragingSettings, beta: float, *stages: Stage) -> Rule:
    warm_up = (WarmUp(settings.warmup_steps),) if settings.warmup_steps else ()
    last = ScheduleFreeStep(beta, settings.weight_decay, settings.r, settings.weight_lr_power, decays=settings.decays)
    return Rule((*stages, *warm_up, last), settings)


def _normalised(settings: AveragedAdamSettings) -> tuple[Stage, ...]:
    return SecondMoment(settings.beta2), SecondMomentBias(settings.beta2), Normalise(settings.eps)


def averaged_sgd(settings: AveragedSGDSettings, shape: Shape) -> Rule:
    return _averaged(settings, settings.momentum)


def averaged_adamw(settings: AveragedAdamSettings, shape: Shape) -> Rule:
    return _averaged(settings, settings.beta1, *_normalised(settings))


def averaged_radam(settings: AveragedAdamSettings, shape: Shape) -> Rule:
    rectify = Rectify(settings.beta2, settings.silent_sgd_phase)
    return _averaged(settings, settings.beta1, *_normalised(settings), rectify)


class AdamWScheduleFree(CoreOptimizer, declaration=scheduleless.SCHEDULE_FREE_ADAMW):
    """A replacement for schedulefree's class of this name, whose checkpoints it continues.

    State: z and v, which take 8 bytes a weight in fp32 and 4 in bf16.
    """

    settings_type = AveragedAdamSettings
    rule = averaged_adamw
    trackers = (ScheduleFreeMode, PeakRate)


class SGDScheduleFree(CoreOptimizer, declaration=scheduleless.SCHEDULE_FREE_SGD):
    """A replacement for schedulefree's class of this name, whose checkpoints it continues.

    State: z, which takes 4 bytes a weight in fp32 and 2 in bf16.
    """

    settings_type = AveragedSGDSettings
    rule = averaged_sgd
    trackers = (ScheduleFreeMode, PeakRate)


class RAdamScheduleFree(CoreOptimizer, declaration=scheduleless.SCHEDULE_FREE_RADAM):
    """A replacement for schedulefree's class of this name, whose checkpoints it continues.

    State: z and v, which take 8 bytes a weight in fp32 and 4 in bf16.
    """

    settings_type = AveragedAdamSettings
    rule = averaged_radam
    trackers = (ScheduleFreeMode, PeakRate)
