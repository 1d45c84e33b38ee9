"""The tracker of d, the step size that the Prodigy family estimates. Each algorithm gives it an `Estimator`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.results import StepResults
from stepforge.core.stalls import CoreWatch
from stepforge.core.trackers.base import Tracker
from stepforge.engine.batch import State
from stepforge.notices import warn
from stepforge.optimizers.prodigy.sums import DistanceSums, Saved, Totals, parse_remark, with_sums
from stepforge.stages.settings import Settings

LIMITED_GROWTH = 2**0.25  # the most that `d_limiter` lets d grow by in a step

# `DistanceSums.advance` for this step. It takes the parameters, their gains and their denominators.
AddUp = Callable[[Sequence[Tensor | None], Sequence[float], Sequence[float]], Totals]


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
        """The factor by which the sums decay in a step."""
        return math.sqrt(self.beta2) if self.beta3 is None else float(self.beta3)

    @property
    def is_frozen(self) -> bool:
        return 0 < self.prodigy_steps <= self.k

    @property
    def rate_d(self) -> float:
        """The d that multiplies the rate."""
        return self.d


class Tallies:
    """What the kernels reported in one step. Nothing is read back from the GPU until `columns` is used."""

    def __init__(self, groups: Groups, results: StepResults, names: Sequence[str]) -> None:
        self._groups, self._results, self._names = groups, results, names
        self.params = groups.index.first_listings

    @cached_property
    def columns(self) -> list[list[float]]:
        """For each name, one value a parameter."""
        return self._groups.over_shards(self._results.tables(self._names, len(self.params))).tolist()

    @cached_property
    def indices(self) -> dict[int, list[int]]:
        """By a group's id, where its parameters are in the columns."""
        indices: dict[int, list[int]] = {id(group): [] for group in self._groups}
        for index, param in enumerate(self.params):
            if param is not None:
                indices.get(id(self._groups.index.group_of(param)), []).append(index)
        return indices


class Estimator:
    """What differs between the algorithms that estimate d. A pool is a list of groups that share one d."""

    progress: ClassVar[tuple[str, ...]]  # the keys that carry the estimate from step to step
    read_by_settings: ClassVar[tuple[str, ...]]  # those of them that the settings have fields for
    tallies: ClassVar[tuple[str, ...]]  # what it reads back from the GPU for each tensor
    per_group: ClassVar[bool] = False  # whether each group can keep its own progress

    def fresh(self, values: Mapping[str, Any]) -> Group:
        """The keys that a group with these values starts with."""
        raise NotImplementedError

    def is_split(self, first: Mapping[str, Any]) -> bool:
        """Whether the first group's values make each group a pool of its own."""
        return False

    def shared(self, groups: Groups, *, is_split: bool) -> Iterable[str]:
        """The settings that all groups take from the first."""
        raise NotImplementedError

    def advance(self, groups: Groups, pool: list[Group], settings: Any, tallies: Tallies, add_up: AddUp) -> Group:
        """The pool's new progress. `settings` are its first group's."""
        raise NotImplementedError

    def report(self, groups: Groups, tallies: Tallies) -> None:
        """Write further keys into the groups, once all pools have advanced."""


class Distance(Tracker):
    """Advances d once a step, and writes it into the groups as a plain number, because trainers log it."""

    not_shared: ClassVar[Mapping[str, str]] = {
        "d": "They do not share Prodigy's d, so each part finds its own rate. "
        "A single optimizer would find one for all."
    }

    keeps_all_state: ClassVar[Mapping[str, Any]] = {"prodigy_steps": 0}

    def __init__(self, estimator: Estimator) -> None:
        self.group_keys = estimator.read_by_settings
        self._estimator, self._sums = estimator, DistanceSums({})
        self._leader: Group = {}  # the group that was last seen in first position
        self._earlier: list[tuple[Group, list[Tensor]]] = []  # the groups at the last step, if each keeps its progress
        self._agreed: Group = {}  # the shared settings at the last step
        self._beta3: float | None = None  # of the open step, if all groups must use the first one's

    def tidy(self, groups: Groups, edited: Iterable[Group]) -> None:
        if edited is groups:
            self._start_inserted(groups, groups)

    def admit(self, groups: Groups, group: Group) -> None:
        self._start_inserted(groups, (each for each in groups if each is not group))
        self._start(groups, group)
        self._follow_first(groups, [group], groups.defaults)

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        return {} if self._beta3 is None or group is groups.first else {"beta3": self._beta3}

    def begin_step(self, groups: Groups) -> None:
        listed = list(groups)
        if self._estimator.per_group:
            self._remember(groups)
        self._agreed = self._follow_first(groups, listed[1:], self._agreed or groups.defaults)
        if self._estimator.per_group:
            for group in listed:
                if groups.settings_of(group).is_frozen:
                    self._sums.release(groups, group["params"])
        else:
            settings: EstimateSettings = groups.settings_of(listed[0])
            if settings.sum_beta != self._beta3:
                self._beta3 = settings.sum_beta
                groups.forget_plans()
            if settings.is_frozen:
                self._sums.release(groups, with_sums(groups))
                return
        self._sums.match(groups, self._pools(groups))

    def end_step(self, groups: Groups, results: StepResults) -> None:
        tallies = Tallies(groups, results, self._estimator.tallies)
        for pool in self._pools(groups):
            if "k" in pool[0]:  # or the trainer has put it in during the step
                settings: EstimateSettings = groups.settings_of(pool[0])
                beta3 = settings.sum_beta if self._beta3 is None else self._beta3
                add_up = partial(self._sums.advance, settings.k, beta3)
                progress = self._estimator.advance(groups, pool, settings, tallies, add_up)
                for group in pool:
                    group.update(progress)
        self._estimator.report(groups, tallies)

    def diagnostics(self, groups: Groups, group: Group) -> Mapping[str, float]:
        return {"d": float(groups.settings_of(group).rate_d)}

    def saved_remark(self, groups: Groups, param: Tensor) -> str:
        return self._sums.remark(groups, param)

    def read(self, state: State, remark: str) -> Saved | None:
        return parse_remark(remark) if remark else None

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        self._sums, self._agreed = DistanceSums(found), {}
        if self._estimator.per_group:
            self._remember(groups)
        else:  # a trainer may have put a new group among the saved ones
            furthest = max(groups, key=lambda group: group.get("k", 0))
            for group in groups:
                group.update({name: furthest[name] for name in self._estimator.progress})

    def pickled(self) -> dict[Tensor, Saved]:
        return self._sums.saved()

    def unpickle(self, groups: Groups, pickled: dict[Tensor, Saved]) -> None:
        self._sums = DistanceSums(pickled)
        self._remember(groups)

    def _remember(self, groups: Groups) -> None:
        self._leader = next(iter(groups), {})
        if self._estimator.per_group:
            self._earlier = [(group, list(group["params"])) for group in groups]

    def _start_inserted(self, groups: Groups, among: Iterable[Group]) -> None:
        """Give their progress to groups that a trainer has put into the list without `add_param_group`."""
        for group in among:
            if "k" in group:
                continue
            if self._estimator.per_group:
                self._start(groups, group)
            else:
                group.update({name: self._leader[name] for name in self._estimator.progress if name not in group})

    def _start(self, groups: Groups, group: Group) -> None:
        """Give a new group its progress. One that a trainer builds during a run continues from an earlier group."""
        states = groups.state_in_step
        trained = {id(param) for param in group["params"] if states.get(param)}
        earlier = next((each for each, params in self._earlier if not trained.isdisjoint(map(id, params))), {})
        if not (earlier or self._estimator.is_split(groups.first)) and any(states.values()):
            earlier = self._leader
        inherited = {name: earlier[name] for name in self._estimator.progress if name in earlier}
        group.update(self._estimator.fresh({**groups.defaults, **group}) | inherited)

    def _first(self, groups: Groups) -> Group:
        """Where there is only one progress, a group that a trainer has put in front takes it over."""
        first = groups.first
        if first is not self._leader and not self._estimator.per_group:
            first.update({name: self._leader[name] for name in self._estimator.progress if name not in first})
            self._leader = first
        return first

    def _pools(self, groups: Groups) -> list[list[Group]]:
        return [[group] for group in groups] if self._estimator.is_split(self._first(groups)) else [list(groups)]

    def _follow_first(self, groups: Groups, followers: Iterable[Group], expected: Mapping[str, Any]) -> Group:
        """Copy the first group's shared settings, and its progress unless they are split. Returns those settings.

        A follower's own value is replaced with a warning, unless it is the `expected` one.
        """
        first = {**groups.defaults, **self._first(groups)}
        is_split = self._estimator.is_split(first)
        shared = {name: first[name] for name in self._estimator.shared(groups, is_split=is_split)}
        progress = {} if is_split else {name: first[name] for name in self._estimator.progress}
        for group in followers:
            for name, value in shared.items():
                if group.get(name, value) not in (value, expected.get(name, value)):
                    warn(f"All groups share one d, so the first group's {name} ({value}) replaces {group[name]}.")
            group.update(shared, **progress)
        return shared


class DistanceWatch(CoreWatch[EstimateSettings]):
    """Judges stalls by lr times d."""

    def estimate(self, settings: EstimateSettings) -> float:
        return float(settings.d)
