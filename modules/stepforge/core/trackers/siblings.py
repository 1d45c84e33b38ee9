"""Sibling optimizers, which each train a block or a tensor of one model.

Trainers step them from gradient hooks, so optimizers whose first `step()` comes in one backward pass are siblings.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from stepforge.core.backward import BackwardEnd
from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.base import Tracker
from stepforge.engine.plans import ShapePlanner
from stepforge.notices import warn

NUMBER = "stepforge_sibling"  # kept in the groups, so that checkpoints save it. The first sibling has none
_SEEDS = 2**33  # more than noise_seed has, so no sibling's noise is another run's


@dataclass
class Family:
    """What siblings share."""

    shapes: ShapePlanner  # holds the compiled kernels
    told: set[str] = field(default_factory=set)  # the warnings that have been given
    size: int = 0
    numbered: int = 0  # how many siblings have been given a number


class _Gathering(BackwardEnd):
    """The family of the running backward pass. Only autograd holds it, so it is freed even if the pass raises."""

    lock = threading.Lock()
    running: ClassVar[Callable[[], "_Gathering | None"]] = lambda: None

    def __init__(self, family: Family) -> None:
        super().__init__(_Gathering.close)
        self.family = family
        _Gathering.running = weakref.ref(self)

    @staticmethod
    def close() -> None:
        _Gathering.running = lambda: None


class Siblings(Tracker):
    """Gives each sibling its own seed for noise, since all of them number their parameters from 0."""

    group_keys = (NUMBER,)

    def __init__(self) -> None:
        self.has_joined = False

    def join(self, groups: Groups, own: Family, not_shared: Mapping[str, str]) -> Family:
        """Join the family of the running backward pass, or start it as `own`. Warns of what is `not_shared`."""
        self.has_joined = True
        with _Gathering.lock:
            gathering = _Gathering.running() or _Gathering(own)
            gathering.watch()
            family = gathering.family
            family.size += 1
            if not any(groups.state_in_step.values()):  # a resumed one has its number
                for group in groups if family.numbered else ():
                    group[NUMBER] = family.numbered
                family.numbered += 1
        for key, sentence in not_shared.items():
            if family.size > 1 and key not in family.told and any(group.get(key) for group in groups):
                family.told.add(key)
                warn(f"The model is split among several optimizers. {sentence}")
        return family

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        number = group.get(NUMBER)
        return {"noise_seed": int(group.get("noise_seed", 0)) + number * _SEEDS} if number else {}
