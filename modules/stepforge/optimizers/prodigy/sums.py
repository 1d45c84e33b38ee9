"""Keeps each tensor's part of the two sums from which the Prodigy family estimates d."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter, contains
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.base import Tracker
from stepforge.engine.batch import State, are_same
from stepforge.engine.kernel import working_dtype
from stepforge.engine.untouched import expose
from stepforge.errors import StateError
from stepforge.notices import warn
from stepforge.stages.distance import PROBE_SLOTS, SUM
from stepforge.stages.settings import Settings

LIMITED_GROWTH = 2**0.25


class EstimateSettings(Settings):
    beta2: float
    beta3: float | None
    d0: float
    d_coef: float
    prodigy_steps: int = 0
    d_limiter: bool = False
    # The estimate's progress, which the groups hold
    d: float
    k: int

    @property
    def sum_beta(self) -> float:
        return math.sqrt(self.beta2) if self.beta3 is None else float(self.beta3)

    @property
    def is_frozen(self) -> bool:
        return 0 < self.prodigy_steps <= self.k


class Share(NamedTuple):
    """One tensor's part of r and of |s|_1.

    Both advance together with its sum s. So the totals cover the same tensors and the same steps, whichever of them
    are skipped, frozen, added, removed or reset.
    """

    numerator: float
    denominator: float
    k: float  # the step in which it last advanced


@dataclass(slots=True)
class _Running:
    """A share that is updated where it lies. Each step does that for every tensor, while a card waits."""

    param: Tensor
    numerator: float
    denominator: float
    k: float

    @property
    def share(self) -> Share:
        return Share(self.numerator, self.denominator, self.k)


class DistanceSums(Tracker):
    """The base of the trackers that estimate d."""

    def __init__(self, groups: Groups) -> None:
        self._shares: dict[int, _Running] = {}  # by the parameter's id

    def summing(self, groups: Groups) -> Iterator[Tensor]:
        states = groups.state_in_step
        return (param for param, state in states.items() if isinstance(param, Tensor) and SUM.name in state)

    def release(self, groups: Groups, params: Iterable[Tensor]) -> None:
        """Free what these tensors kept for an estimate that is now frozen."""
        states = groups.state_in_step
        for param in params:
            self._shares.pop(id(param), None)
            for slot in PROBE_SLOTS if param in states else ():
                if states[param].pop(slot.name, None) is not None:
                    expose()

    def match(self, groups: Groups, pools: Iterable[Sequence[Group]]) -> None:
        """Give a share to each tensor that has a sum, and to no other. The groups of a pool have one d.

        Other libraries' checkpoints, and Prodigy's of format 1, hold only each pool's total.
        """
        states = groups.state_in_step
        sharing = list(map(attrgetter("param"), self._shares.values()))
        if are_same(list(states), sharing) and all(map(contains, states.values(), repeat(SUM.name))):
            return  # the usual case, found quickly
        summing = {id(param): param for param in self.summing(groups)}
        self._shares = {key: self._shares[key] for key in summing if key in self._shares}
        if len(self._shares) == len(summing):
            return
        for pool in pools:
            params = {id(param): param for group in pool for param in group["params"] if id(param) in summing}
            lacking = [param for param in params.values() if id(param) not in self._shares]
            numerator = pool[0]["d_numerator"] if len(lacking) == len(params) else 0.0
            sizes = _sizes(groups, lacking)
            total = sum(sizes)
            for param, size in zip(lacking, sizes, strict=True):
                own = numerator * size / total if total else 0.0
                self._shares[id(param)] = _Running(param, own, size, pool[0]["k"] - 1.0)

    def advance(
        self,
        params: Sequence[Tensor | None],
        gains: Sequence[float],
        denominators: Sequence[float],
        k: int,
        beta3: float,
    ) -> tuple[float, float, int]:
        """The two totals, and how many tensors took part in step `k`. One that did not has tallied a denominator of 0.

        Its share then fades as if its gradient had been zero.
        """
        shares, now, infinity = self._shares, float(k), math.inf
        above = below = 0.0
        added = 0
        for param, gain, denominator in zip(params, gains, denominators, strict=True):
            if param is None:
                continue
            share = shares.get(id(param))
            if denominator > 0.0 and -infinity < gain + denominator < infinity:
                if share is None:
                    shares[id(param)] = _Running(param, gain, denominator, now)
                else:
                    share.numerator = gain = beta3 * share.numerator + gain
                    share.denominator, share.k = denominator, now
                above, below, added = above + gain, below + denominator, added + 1
            elif share is not None:
                weight = beta3 ** max(0, k - share.k)
                above, below = above + weight * share.numerator, below + weight * share.denominator
        return above, below, added

    def saved_remark(self, groups: Groups, param: Tensor) -> str:
        has_share = id(param) in self._shares and SUM.name in groups.state_in_step.get(param, ())
        return " ".join(map(repr, self._shares[id(param)].share)) if has_share else ""

    def read(self, state: State, remark: str) -> Share | None:
        if not remark:
            return None
        with suppress(TypeError, ValueError):
            share = Share(*map(float, remark.split()))
            if all(map(math.isfinite, share)):
                return share
        raise StateError(f"its share of d is {remark!r}, and not three finite numbers")

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        self._shares = _running(found)

    def pickled(self) -> dict[str, Any]:
        return {"_shares": {each.param: each.share for each in self._shares.values()}}

    def unpickle(self, groups: Groups, attributes: Mapping[str, Any]) -> None:
        self._shares = _running(attributes.get("_shares", {}))


def _running(shares: Mapping[Tensor, Share | None]) -> dict[int, _Running]:
    return {id(param): _Running(param, *share) for param, share in shares.items() if share is not None}


def _sizes(groups: Groups, params: Sequence[Tensor]) -> list[float]:
    """Each whole tensor's |s|_1."""
    if not params:
        return []
    places = [groups.index.member_of(param).index for param in params]
    sizes = torch.zeros(len(groups.index.members), dtype=torch.float64, device="cpu")
    for param, place in zip(params, places, strict=True):
        summed = groups.state_in_step[param][SUM.name]
        sizes[place] = summed.abs().sum(dtype=working_dtype(summed.dtype)).item()
    whole: list[float] = groups.over_shards(sizes)[places].tolist()
    return whole


def follow(
    first: Group,
    followers: Iterable[Group],
    settings: Iterable[str],
    progress: Iterable[str],
    unremarkable: Mapping[str, Any],
) -> Group:
    """Give groups that share one d the first one's progress, and its settings for d, which are returned."""
    shared, reached = {name: first[name] for name in settings}, {name: first[name] for name in progress}
    for group in followers:
        for name, value in shared.items():
            if group.get(name, value) not in (value, unremarkable.get(name, value)):
                warn(f"All groups share one d, so the first group's {name} ({value}) replaces {group[name]}.")
        group.update(shared, **reached)
    return shared
