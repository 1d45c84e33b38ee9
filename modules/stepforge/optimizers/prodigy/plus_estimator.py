"""How Prodigy + Schedule-Free estimates d. With `split_groups`, each group has its own."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import harmonic_mean
from typing import Any

import torch
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.optimizers.prodigy.distance import LIMITED_GROWTH, AddUp, EstimateSettings, Estimator, Tallies
from stepforge.stages.schedule_free import Y_SHARE

_SUMS = ("d_numerator", "d_denom", "prev_d_numerator", "max_d_numerator")
_FOR_ALL = ("split_groups", "split_groups_mean")
_FOR_ONE_D = ("beta3", "d0", "d_coef", "d_limiter", "prodigy_steps", "use_speed")


class PlusEstimateSettings(EstimateSettings):
    """Here k is the coming step, counted from 1."""

    use_speed: bool
    split_groups: bool
    split_groups_mean: bool
    shared_d: float | None

    @property
    def rate_d(self) -> float:
        return self.shared_d if self.split_groups and self.split_groups_mean and self.shared_d else self.d


def _as_in_library(params: Sequence[Tensor | None], lengths: list[float]) -> list[float]:
    """prodigy-plus rounds each |s|_1 to bf16. A kernel cannot, as it may see only a part of the tensor."""
    rounded: list[float] = torch.tensor(lengths, dtype=torch.float32, device="cpu").bfloat16().tolist()
    is_wide = (param is not None and param.dtype is torch.float64 for param in params)
    return [exact if wide else near for exact, near, wide in zip(lengths, rounded, is_wide, strict=True)]


class PlusEstimator(Estimator):
    """Keeps prodigy-plus's keys in the groups. Each step reads four values a tensor back from the GPU."""

    progress = ("d", "d_prev", *_SUMS, "shared_d", "k")
    read_by_settings = ("d", "shared_d", "k")
    tallies = ("d_numerator", "d_denominator", "ok", Y_SHARE)
    per_group = True

    def fresh(self, values: Mapping[str, Any]) -> Group:
        d0, sums = float(values["d0"]), dict.fromkeys(_SUMS, 0.0)
        return {"d": d0, "d_prev": d0, **sums, "shared_d": None, "k": 1, "effective_lr": float(values["lr"])}

    def is_split(self, first: Mapping[str, Any]) -> bool:
        return bool(first.get("split_groups"))

    def shared(self, groups: Groups, *, is_split: bool) -> Iterable[str]:
        return _FOR_ALL if is_split else (*_FOR_ALL, *_FOR_ONE_D)

    def advance(
        self, groups: Groups, pool: list[Group], settings: PlusEstimateSettings, tallies: Tallies, add_up: AddUp
    ) -> Group:
        own = [index for group in pool for index in tallies.indices[id(group)]]
        all_gains, all_denominators, oks, _ = tallies.columns
        if not any(oks[index] for index in own):
            return {}
        if settings.is_frozen:
            return {"k": settings.k + 1}
        gains, denominators = [all_gains[index] for index in own], [all_denominators[index] for index in own]
        d, before, peak = settings.d, pool[0]["d_numerator"], pool[0]["max_d_numerator"]
        if not (d > settings.d0 or sum(gains) > 0):  # or early noise would make r negative, and delay d's growth
            gains = [0.0] * len(gains)
        if settings.use_speed:
            numerator = settings.sum_beta * before + sum(filter(math.isfinite, gains))
            denominator = sum(denominators)
            if numerator >= peak and numerator > 0 and before > 0:
                d = max(d, d * min(LIMITED_GROWTH, math.sqrt(numerator / before)) * settings.d_coef**0.125)
        else:
            params = [tallies.params[index] for index in own]
            numerator, denominator, added = add_up(params, gains, _as_in_library(params, denominators))
            if added:
                highest = d * LIMITED_GROWTH if settings.d_limiter else math.inf
                d = max(d, settings.d_coef * min(numerator / denominator, highest))
        sums = (numerator, denominator, before, max(numerator, peak))
        return {"k": settings.k + 1, "d": d, "d_prev": settings.d, **dict(zip(_SUMS, sums, strict=True))}

    def report(self, groups: Groups, tallies: Tallies) -> None:
        """Write "effective_lr", the part of lr by which the model's weights moved, and "shared_d"."""
        *_, oks, fractions = tallies.columns
        started = [group for group in groups if "k" in group]
        for group in started:
            if (stepped := next((index for index in tallies.indices[id(group)] if oks[index]), None)) is not None:
                settings = groups.settings_of(group)
                group["effective_lr"] = settings.lr * (fractions[stepped] if settings.use_schedulefree else 1.0)
        if groups.first.get("split_groups") and groups.first.get("split_groups_mean"):
            mean = harmonic_mean([group["d"] for group in started])
            for group in started:
                group["shared_d"] = mean
