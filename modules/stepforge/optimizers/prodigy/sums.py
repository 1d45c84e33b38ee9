"""The two sums, r and |s|_1, from whose ratio the Prodigy family estimates d."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter, contains

import torch
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.engine.batch import are_same
from stepforge.engine.kernel import working_dtype
from stepforge.engine.untouched import expose
from stepforge.errors import StateError
from stepforge.stages.distance import PROBE_SLOTS, SUM

Saved = tuple[float, float, float]  # a term's numerator, denominator and k
Totals = tuple[float, float, int]  # r, |s|_1, and how many tensors added to them in this step


@dataclass(slots=True)
class _Term:
    """One tensor's part of both sums. It is updated in place, because the GPU waits while each step does so."""

    param: Tensor
    numerator: float
    denominator: float
    k: float  # the step in which it last advanced

    @property
    def saved(self) -> Saved:
        return self.numerator, self.denominator, self.k


class DistanceSums:
    """Keeps one term for each tensor, which advances together with that tensor's s.

    Both sums therefore cover the same tensors and steps, even if some are skipped, frozen, added, removed or reset.
    """

    def __init__(self, saved: Mapping[Tensor, Saved | None]) -> None:
        self._terms = {id(param): _Term(param, *values) for param, values in saved.items() if values is not None}

    def saved(self) -> dict[Tensor, Saved]:
        """The terms as plain numbers, in the form that the constructor takes."""
        return {term.param: term.saved for term in self._terms.values()}

    def release(self, groups: Groups, params: Iterable[Tensor]) -> None:
        """Free the state that these tensors kept for the estimate, once it is frozen."""
        states = groups.state_in_step
        for param in params:
            self._terms.pop(id(param), None)
            for slot in PROBE_SLOTS if param in states else ():
                if states[param].pop(slot.name, None) is not None:
                    expose()

    def match(self, groups: Groups, pools: Iterable[Sequence[Group]]) -> None:
        """Keep a term for each tensor whose state has an s, and for no other. The groups of a pool share one d.

        Other libraries' checkpoints, and Prodigy's of format 1, hold only each pool's r. It is divided among the
        pool's tensors in proportion to their |s|_1.
        """
        states = groups.state_in_step
        known = list(map(attrgetter("param"), self._terms.values()))
        if are_same(list(states), known) and all(map(contains, states.values(), repeat(SUM.name))):
            return  # the usual case, found quickly
        summing = {id(param): param for param in with_sums(groups)}
        self._terms = {key: self._terms[key] for key in summing if key in self._terms}
        if len(self._terms) == len(summing):
            return
        for pool in pools:
            params = {id(param): param for group in pool for param in group["params"] if id(param) in summing}
            lacking = [param for param in params.values() if id(param) not in self._terms]
            numerator = pool[0]["d_numerator"] if len(lacking) == len(params) else 0.0
            sizes = _sizes(groups, lacking)
            total = sum(sizes)
            for param, size in zip(lacking, sizes, strict=True):
                own = numerator * size / total if total else 0.0
                self._terms[id(param)] = _Term(param, own, size, pool[0]["k"] - 1.0)

    def advance(
        self,
        k: int,
        beta3: float,
        params: Sequence[Tensor | None],
        gains: Sequence[float],
        denominators: Sequence[float],
    ) -> Totals:
        """Take in the tallies of step `k`, and add up these parameters' terms.

        A tensor that took no part has tallied a denominator of 0. Its term decays as if its gradient had been zero.
        """
        terms, now, infinity = self._terms, float(k), math.inf
        above = below = 0.0
        added = 0
        for param, gain, denominator in zip(params, gains, denominators, strict=True):
            if param is None:
                continue
            term = terms.get(id(param))
            if denominator > 0.0 and -infinity < gain + denominator < infinity:
                if term is None:
                    terms[id(param)] = _Term(param, gain, denominator, now)
                else:
                    term.numerator = gain = beta3 * term.numerator + gain
                    term.denominator, term.k = denominator, now
                above, below, added = above + gain, below + denominator, added + 1
            elif term is not None:
                weight = beta3 ** max(0, k - term.k)
                above, below = above + weight * term.numerator, below + weight * term.denominator
        return above, below, added

    def remark(self, groups: Groups, param: Tensor) -> str:
        """The parameter's term as text for a checkpoint. Empty if it has none."""
        has_term = id(param) in self._terms and SUM.name in groups.state_in_step.get(param, ())
        return " ".join(map(repr, self._terms[id(param)].saved)) if has_term else ""


def parse_remark(remark: str) -> Saved:
    """Read what `DistanceSums.remark` wrote."""
    with suppress(ValueError):
        numerator, denominator, k = values = list(map(float, remark.split()))
        if all(map(math.isfinite, values)):
            return numerator, denominator, k
    raise StateError(f"its share of d is {remark!r}, and not three finite numbers")


def with_sums(groups: Groups) -> list[Tensor]:
    """The tensors whose state has an s, including those that have left the groups."""
    return [param for param, state in groups.state_in_step.items() if isinstance(param, Tensor) and SUM.name in state]


def _sizes(groups: Groups, params: Sequence[Tensor]) -> list[float]:
    """Each whole tensor's |s|_1."""
    if not params:
        return []
    indices = [groups.index.member_of(param).index for param in params]
    sizes = torch.zeros(len(groups.index.members), dtype=torch.float64, device="cpu")
    for param, index in zip(params, indices, strict=True):
        summed = groups.state_in_step[param][SUM.name]
        sizes[index] = summed.abs().sum(dtype=working_dtype(summed.dtype)).item()
    whole: list[float] = groups.over_shards(sizes)[indices].tolist()
    return whole
