"""Optimizers that each train a block or a tensor of one model.

Hosts step them from gradient hooks, and that is how they are known: their first `step()` comes in one backward pass.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from stepforge.core.backward import BackwardEnd
from stepforge.core.group_reader import Group
from stepforge.core.trackers.base import Tracker
from stepforge.engine.plans import ShapePlanner
from stepforge.notices import warn

if TYPE_CHECKING:
    from stepforge.core.diagnostics import Recording
    from stepforge.core.groups import Groups

NUMBER = "stepforge_sibling"  # in the groups of all but the first, so a checkpoint keeps it
_SEEDS = 2**33  # more than noise_seed has, so no sibling's noise is another run's
_NOT_SHARED = {
    "d": "They do not share Prodigy's d, so each part finds its own rate. A single optimizer would find one for all.",
    "clip_grad_norm": "They do not share a norm: clip_grad_norm limits the gradients of each by itself.",
}


@dataclass
class Family:
    shapes: ShapePlanner  # with the kernels, and what has been said of them
    recording: "Recording"
    told: set[str] = field(default_factory=set)
    size: int = 0
    numbered: int = 0


class _Gathering(BackwardEnd):
    """A backward pass's family. Only autograd holds it, so it also goes with a pass that raises."""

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
    """Every sibling numbers its parameters from 0, so its own number goes into the seed of its noise."""

    group_keys = (NUMBER,)

    def __init__(self, groups: "Groups") -> None:
        self.has_joined = False

    def join(self, groups: "Groups", own: Family) -> Family:
        """Call it inside the backward pass. The first to come founds the family."""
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
        for key, sentence in _NOT_SHARED.items():
            if family.size > 1 and key not in family.told and any(group.get(key) for group in groups):
                family.told.add(key)
                warn(f"The model is split among several optimizers. {sentence}")
        return family

    def derive(self, groups: "Groups", group: Group) -> Mapping[str, Any]:
        number = group.get(NUMBER)
        return {"noise_seed": int(group.get("noise_seed", 0)) + number * _SEEDS} if number else {}
