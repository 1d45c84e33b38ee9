"""Prodigy.

Update rule, where d starts at d0, and w0 is the weights at the start:
    m = beta1 m + (1 - beta1) d g
    v = beta2 v + (1 - beta2) (d g)^2
    w = w - lr d (m / (sqrt(v) + d eps) + weight_decay w)
    s = beta3 s + lr d (d / d0) g, on every slice_p-th weight
    r = beta3 r + lr d (d / d0) g . (w0 - w), summed over the same weights before they move
    d = max(d, d_coef r / |s|_1), with both sums taken over all tensors, and its growth limited by growth_rate
    With d_limiter, d also grows by a factor of at most 2^(1/4) a step.

All groups share one d, which the first group's settings steer. Each group's "d" holds it, for logging.

Paper: Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner", arXiv 2306.06101.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base_rate import DecayRate
from stepforge.core.trackers.kourkoutas import Kourkoutas
from stepforge.optimizers.lion import LionSettings, lion
from stepforge.optimizers.prodigy.distance import (
    LIMITED_GROWTH,
    AddUp,
    Distance,
    DistanceWatch,
    EstimateSettings,
    Estimator,
    Tallies,
)
from stepforge.registry import advanced, classic
from stepforge.stages.bias import StepBias
from stepforge.stages.distance import DistanceProbe, ScaleByDistance
from stepforge.stages.gradient import orthogonal_gradient
from stepforge.stages.moments import MomentSettings, first_moment, normalise, second_moment, step_scale
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.slots import Shape
from stepforge.stages.spectral import spectral_scaling
from stepforge.stages.stage import Stage

_SHARED = ("beta3", "d0", "d_coef", "growth_rate", "prodigy_steps", "d_limiter", "fsdp_in_use")


# Settings


class DistanceSettings(EstimateSettings):
    growth_rate: float
    safeguard_warmup: bool
    fsdp_in_use: bool
    d_max: float


class ProdigySettings(DistanceSettings, MomentSettings):
    use_bias_correction: bool = False
    decouple: bool = True  # always, in the class that has no such switch

    @property
    def base_step(self) -> float:
        return self.decay_lr * self.d


class LionProdigySettings(DistanceSettings, LionSettings):
    pass


# Each tensor's step


def _probe(settings: DistanceSettings) -> Stage | None:
    """The stage that advances s and tallies r. At a rate of 0, s stays as it is and both tallies are 0."""
    if settings.is_frozen:
        return None
    numbers = (settings.d / settings.d0, settings.sum_beta, 1.0) if settings.lr else (0.0, 1.0, 0.0)
    return DistanceProbe(*numbers, settings.storage.slice_p, settings.safeguard_warmup)


def prodigy(settings: ProdigySettings, shape: Shape) -> Rule:
    return assemble(
        settings,
        orthogonal_gradient(settings, shape),
        ScaleByDistance(settings.d, settings.d),
        StepBias(settings.beta1, settings.beta2, scales_rate=True) if settings.use_bias_correction else None,
        second_moment(settings),
        *first_moment(settings),
        normalise(settings, eps_scale=settings.d),
        spectral_scaling(settings, shape),
        _probe(settings),
        scale=step_scale(settings),
        coupled=not settings.decouple,
    )


def lion_prodigy(settings: LionProdigySettings, shape: Shape) -> Rule:
    return lion(settings, shape, ScaleByDistance(settings.d, settings.d), _probe(settings))


# The estimate, which all tensors share


def _next_estimate(settings: DistanceSettings, numerator: float, denominator: float) -> dict[str, float]:
    d, estimate = settings.d, settings.d_coef * numerator / denominator
    if settings.d_limiter:
        estimate = min(estimate, d * LIMITED_GROWTH)
    if d == settings.d0:  # growth_rate does not limit the first rise
        d = max(d, estimate)
    d_max = max(settings.d_max, estimate)
    return {"d": min(d_max, d * settings.growth_rate), "d_max": d_max}


def _has_plain_shards(groups: Groups, settings: DistanceSettings) -> bool:
    """Whether other ranks step other weights, whose sums are not in the tallies. Those of DTensors are."""
    is_told = settings.fsdp_in_use and groups.sharding.group is None and dist.is_available() and dist.is_initialized()
    return is_told or groups.sharding.flat_group is not None


class ProdigyEstimator(Estimator):
    """One d for all groups. Until it is frozen, each step reads three values a tensor back from the GPU."""

    progress = read_by_settings = ("d", "d_max", "d_numerator", "k")
    tallies = ("d_numerator", "d_denominator", "ok")

    def fresh(self, values: Mapping[str, Any]) -> Group:
        return {"d": float(values["d0"]), "d_max": float(values["d0"]), "d_numerator": 0.0, "k": 0}

    def shared(self, groups: Groups, *, is_split: bool) -> Iterable[str]:
        return filter(groups.defaults.__contains__, _SHARED)

    def advance(
        self, groups: Groups, pool: list[Group], settings: DistanceSettings, tallies: Tallies, add_up: AddUp
    ) -> Group:
        if settings.is_frozen:
            return {"k": settings.k + 1}
        gains, denominators, oks = tallies.columns
        (numerator, denominator, added), stepped = add_up(tallies.params, gains, denominators), sum(oks)
        if _has_plain_shards(groups, settings):
            # r continues from the groups, since a checkpoint may not keep each rank's part of it.
            own = [sum(filter(math.isfinite, gains)), denominator, added, stepped]
            sums = torch.tensor(own, dtype=torch.float64, device="cpu")
            gain, denominator, added, stepped = groups.sharding.collectives.sum(
                sums, groups.sharding.flat_group
            ).tolist()
            numerator = settings.sum_beta * pool[0]["d_numerator"] + gain
        if not stepped:
            return {}
        progress = {"k": settings.k + 1, "d_numerator": numerator}
        return progress | (_next_estimate(settings, numerator, denominator) if added else {})


_DISTANCE = partial(Distance, ProdigyEstimator())


# Classes


class _EstimatesDistance(CoreOptimizer):
    stall_watch = DistanceWatch
    format_version = 2

    def init_step(self) -> None:
        """For loops written for adv_optm. The same as `finish_step`."""
        self.finish_step()

    def calculate_d(self) -> None:
        """For loops written for adv_optm. The same as `finish_step`."""
        self.finish_step()


class Prodigy(_EstimatesDistance, declaration=classic.PRODIGY):
    """Adam that finds its own step size, as in prodigyopt, with its bias correction and coupled decay. Leave `lr` at 1.

    State: m, v, s and w0, which take 16 bytes a weight in fp32 and 8 in bf16. `slice_p` divides the last two.
    """

    settings_type = ProdigySettings
    rule = prodigy
    trackers = (_DISTANCE,)
    rests_at_rate_zero = True


class Prodigy_adv(_EstimatesDistance, declaration=advanced.PRODIGY_ADV):
    """Adam that finds its own step size, with adv_optm's options. Leave `lr` at 1.

    State: m and v, and s and w0 for every 11th weight, which take 8.7 bytes a weight in fp32 and 4.4 in bf16.
    """

    settings_type = ProdigySettings
    rule = prodigy
    trackers = (_DISTANCE, Kourkoutas, DecayRate)


class Lion_Prodigy_adv(_EstimatesDistance, declaration=advanced.LION_PRODIGY_ADV):
    """Lion with Prodigy's step size. Leave `lr` at 1.

    In place of the first three lines of the rule, it takes Lion's step on d g at the rate lr d.

    State: m, and s and w0 for every 11th weight, which take 4.7 bytes a weight in fp32 and 2.4 in bf16.
    """

    settings_type = LionProdigySettings
    rule = lion_prodigy
    trackers = (_DISTANCE,)
