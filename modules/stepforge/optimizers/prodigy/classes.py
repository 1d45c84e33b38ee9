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

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.results import StepResults
from stepforge.core.stalls import CoreWatch
from stepforge.core.trackers.base_rate import DecayRate
from stepforge.core.trackers.kourkoutas import Kourkoutas
from stepforge.optimizers.lion import LionSettings, lion
from stepforge.optimizers.prodigy.sums import LIMITED_GROWTH, DistanceSums, EstimateSettings, Share as Share, follow
from stepforge.registry import advanced, classic
from stepforge.stages.bias import StepBias
from stepforge.stages.distance import DistanceProbe, ScaleByDistance
from stepforge.stages.gradient import orthogonal_gradient
from stepforge.stages.moments import MomentSettings, first_moment, normalise, second_moment, step_scale
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.slots import Shape
from stepforge.stages.spectral import spectral_scaling
from stepforge.stages.stage import Stage

_PROGRESS = ("d", "d_max", "d_numerator", "k")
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
    """At a rate of 0 the weights cannot add to the first sum, so s stays as it is and both tallies are 0."""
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
    if d == settings.d0:  # the first rise is free of growth_rate
        d = max(d, estimate)
    d_max = max(settings.d_max, estimate)
    return {"d": min(d_max, d * settings.growth_rate), "d_max": d_max}


class DistanceEstimate(DistanceSums):
    """Advances d once a step, and writes it into every group. It stays a plain number, as hosts log it."""

    group_keys = _PROGRESS

    def __init__(self, groups: Groups) -> None:
        super().__init__(groups)
        self._leader: Group = {}  # the last group to have been first
        self._shared: Group = {}  # as the groups last agreed on them
        self._beta3 = 0.0  # the one that the open step's sums decay by

    def admit(self, groups: Groups, group: Group) -> None:
        if group is groups.first:
            fresh = {"d": float(group["d0"]), "d_max": float(group["d0"]), "d_numerator": 0.0, "k": 0}
            is_refill = any(groups.optimizer.state.values())  # a host has emptied the groups to fill them again
            earlier = self._leader if is_refill else {}
            group.update({name: earlier.get(name, value) for name, value in fresh.items()})
        self._follow_first(groups, [group], groups.defaults)

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        return {} if group is groups.first else {"beta3": self._beta3}

    def begin_step(self, groups: Groups) -> None:
        self._shared = self._follow_first(groups, list(groups)[1:], self._shared or groups.defaults)
        settings: DistanceSettings = groups.settings_of(groups.first)
        if settings.sum_beta != self._beta3:
            self._beta3 = settings.sum_beta
            groups.forget_plans()
        if settings.is_frozen:
            self.release(groups, list(self.summing(groups)))
        else:
            self.match(groups, [list(groups)])

    def end_step(self, groups: Groups, results: StepResults) -> None:
        settings: DistanceSettings = groups.settings_of(self._first(groups))
        progress: dict[str, float] = {"k": settings.k + 1}
        if not settings.is_frozen:
            numerator, denominator, added, stepped = self._totals(groups, results, settings)
            if not stepped:
                return
            progress["d_numerator"] = numerator
            if added:
                progress |= _next_estimate(settings, numerator, denominator)
        for group in groups:
            group.update(progress)

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        # A host may have put a new group among the saved ones.
        furthest = max(groups, key=lambda group: group.get("k", 0))
        for group in groups:
            group.update({name: furthest[name] for name in _PROGRESS})
        super().load(groups, found)
        self._shared = {}

    def unpickle(self, groups: Groups, attributes: Mapping[str, Any]) -> None:
        super().unpickle(groups, attributes)
        self._leader = next(iter(groups), {})

    def _first(self, groups: Groups) -> Group:
        """One that a host has put in front takes over the progress."""
        first = groups.first
        if first is not self._leader:
            first.update({name: self._leader[name] for name in _PROGRESS if name not in first})
            self._leader = first
        return first

    def _follow_first(self, groups: Groups, followers: Iterable[Group], unremarkable: Mapping[str, Any]) -> Group:
        """Returns the settings that they now share."""
        names = [name for name in _SHARED if name in groups.defaults]
        return follow(self._first(groups), followers, names, _PROGRESS, unremarkable)

    def _totals(self, groups: Groups, results: StepResults, settings: DistanceSettings) -> list[float]:
        """The numerator, the denominator, and how many tensors added to them and how many took the step."""
        params = groups.index.first_listings
        tables = results.tables(("d_numerator", "d_denominator", "ok"), len(params))
        gains, denominators, oks = groups.over_shards(tables).tolist()
        totals = [*self.advance(params, gains, denominators, settings.k, self._beta3), sum(oks)]
        if groups.sharding.group is None and settings.fsdp_in_use and dist.is_available() and dist.is_initialized():
            own = torch.tensor(totals, dtype=torch.float64, device="cpu")
            totals = groups.sharding.collectives.sum(own, None).tolist()
        return totals


# Classes


class DistanceWatch(CoreWatch[EstimateSettings]):
    def estimate(self, settings: EstimateSettings) -> float:
        return float(settings.d)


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
    trackers = (DistanceEstimate,)
    rests_at_rate_zero = True


class Prodigy_adv(_EstimatesDistance, declaration=advanced.PRODIGY_ADV):
    """Adam that finds its own step size, with adv_optm's options. Leave `lr` at 1.

    State: m and v, and s and w0 for every 11th weight, which take 8.7 bytes a weight in fp32 and 4.4 in bf16.
    """

    settings_type = ProdigySettings
    rule = prodigy
    trackers = (DistanceEstimate, Kourkoutas, DecayRate)


class Lion_Prodigy_adv(_EstimatesDistance, declaration=advanced.LION_PRODIGY_ADV):
    """Lion with Prodigy's step size. Leave `lr` at 1.

    In place of the first three lines of the rule, it takes Lion's step on d g at the rate lr d.

    State: m, and s and w0 for every 11th weight, which take 4.7 bytes a weight in fp32 and 2.4 in bf16.
    """

    settings_type = LionProdigySettings
    rule = lion_prodigy
    trackers = (DistanceEstimate,)
