"""The estimate of d in Prodigy + Schedule-Free, where each group may have its own."""

import math
from collections.abc import Mapping, Sequence
from statistics import harmonic_mean
from typing import Any

from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.results import StepResults
from stepforge.optimizers.prodigy.sums import LIMITED_GROWTH, DistanceSums, EstimateSettings, follow

_SUMS = ("d_numerator", "d_denom", "prev_d_numerator", "max_d_numerator")
_PROGRESS = ("d", "d_prev", *_SUMS, "shared_d", "k")
_FOR_ALL = ("split_groups", "split_groups_mean")
_FOR_ONE_D = ("beta3", "d0", "d_coef", "d_limiter", "prodigy_steps", "use_speed")


class GroupDistanceSettings(EstimateSettings):
    """Here k is the coming step, counted from 1."""

    use_speed: bool
    split_groups: bool
    split_groups_mean: bool
    shared_d: float | None

    @property
    def rate_d(self) -> float:
        return self.shared_d if self.split_groups and self.split_groups_mean and self.shared_d else self.d


class GroupDistances(DistanceSums):
    """Advances d once a step in each pool: a group by itself, or all of them. The keys are those that hosts log."""

    group_keys = ("d", "shared_d", "k")

    def __init__(self, groups: Groups) -> None:
        super().__init__(groups)
        self._earlier: list[tuple[Group, list[Tensor]]] = []  # the groups as they took the last step
        self._agreed: Group = {}

    def admit(self, groups: Groups, group: Group) -> None:
        self._start(groups, group)
        self._follow_first(groups, [group], groups.defaults)

    def begin_step(self, groups: Groups) -> None:
        for group in groups:
            if "k" not in group:
                self._start(groups, group)
        self._agreed = self._follow_first(groups, list(groups)[1:], self._agreed or groups.defaults)
        self._remember(groups)
        for group in groups:
            if groups.settings_of(group).is_frozen:
                self.release(groups, group["params"])
        self.match(groups, _pools(groups))

    def end_step(self, groups: Groups, results: StepResults) -> None:
        params = groups.index.first_listings
        tables = results.tables(("d_numerator", "d_denominator", "ok", "y_share"), len(params))
        gains, denominators, oks, shares = tables.tolist()
        places: dict[int, list[int]] = {id(group): [] for group in groups}
        for place, param in enumerate(params):
            if param is not None:
                places.get(id(groups.index.group_of(param)), []).append(place)
        for pool in _pools(groups):
            own = [place for group in pool for place in places[id(group)]]
            if "k" not in pool[0] or not any(oks[place] for place in own):
                continue
            settings: GroupDistanceSettings = groups.settings_of(pool[0])
            progress: Group = {"k": settings.k + 1}
            if not settings.is_frozen:
                columns = ([column[place] for place in own] for column in (params, gains, denominators))
                progress |= self._estimate(pool[0], settings, *columns)
            for group in pool:
                group.update(progress)
        self._report(groups, places, oks, shares)

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        super().load(groups, found)
        self._agreed = {}
        self._remember(groups)

    def unpickle(self, groups: Groups, attributes: Mapping[str, Any]) -> None:
        super().unpickle(groups, attributes)
        self._remember(groups)

    def _remember(self, groups: Groups) -> None:
        self._earlier = [(group, list(group["params"])) for group in groups]

    def _start(self, groups: Groups, group: Group) -> None:
        """A group that a host has made from the tensors of an earlier one goes on from there."""
        own = {id(param) for param in group["params"] if groups.state_in_step.get(param)}
        earlier = next((each for each, params in self._earlier if not own.isdisjoint(map(id, params))), {})
        if not (earlier or groups.first.get("split_groups")) and self._earlier and any(groups.state_in_step.values()):
            earlier = self._earlier[0][0]
        d0 = float({**groups.defaults, **group}["d0"])
        fresh = {"d": d0, "d_prev": d0, **dict.fromkeys(_SUMS, 0.0), "shared_d": None, "k": 1}
        group.update({name: earlier.get(name, value) for name, value in fresh.items()}, effective_lr=float(group["lr"]))

    def _follow_first(self, groups: Groups, followers: list[Group], unremarkable: Mapping[str, Any]) -> Group:
        first = {**groups.defaults, **groups.first}
        if first["split_groups"]:
            return follow(first, followers, _FOR_ALL, (), unremarkable)
        return follow(first, followers, (*_FOR_ALL, *_FOR_ONE_D), _PROGRESS, unremarkable)

    def _estimate(
        self,
        group: Group,
        settings: GroupDistanceSettings,
        params: Sequence[Any],
        gains: Sequence[Any],
        denominators: Sequence[Any],
    ) -> Group:
        d, before = settings.d, group["d_numerator"]
        if not (d > settings.d0 or sum(gains) > 0):  # early noise must not leave a debt that d has to work off
            gains = [0.0] * len(gains)
        if settings.use_speed:
            numerator = settings.sum_beta * before + sum(filter(math.isfinite, gains))
            denominator = sum(denominators)
            if numerator >= group["max_d_numerator"] and numerator > 0 and before > 0:
                d = max(d, d * min(LIMITED_GROWTH, math.sqrt(numerator / before)) * settings.d_coef**0.125)
        else:
            numerator, denominator, added = self.advance(params, gains, denominators, settings.k, settings.sum_beta)
            if added:
                highest = d * LIMITED_GROWTH if settings.d_limiter else math.inf
                d = max(d, settings.d_coef * min(numerator / denominator, highest))
        sums = (numerator, denominator, before, max(numerator, group["max_d_numerator"]))
        return {"d": d, "d_prev": settings.d, **dict(zip(_SUMS, sums, strict=True))}

    def _report(
        self, groups: Groups, places: Mapping[int, list[int]], oks: Sequence[float], shares: Sequence[float]
    ) -> None:
        """effective_lr is the share of lr by which the model's weights moved."""
        started = [group for group in groups if "k" in group]
        for group in started:
            if (stepped := next((place for place in places[id(group)] if oks[place]), None)) is not None:
                settings = groups.settings_of(group)
                group["effective_lr"] = settings.lr * (shares[stepped] if settings.use_schedulefree else 1.0)
        if groups.first.get("split_groups") and groups.first.get("split_groups_mean"):
            mean = harmonic_mean([group["d"] for group in started])
            for group in started:
                group["shared_d"] = mean


def _pools(groups: Groups) -> list[list[Group]]:
    return [[group] for group in groups] if groups.first.get("split_groups") else [list(groups)]
