"""All the trackers of one optimizer."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.averages import Averages
from stepforge.core.trackers.base import Tracker
from stepforge.core.trackers.clipping import GlobalNorm, OwnSquares
from stepforge.core.trackers.lora_plus import LoraMatrices
from stepforge.core.trackers.paging import Paging
from stepforge.core.trackers.siblings import Siblings
from stepforge.engine.batch import Batch

T = TypeVar("T", bound=Tracker)


class Trackers:
    """Those that every optimizer has, followed by the algorithm's own. They are called in that order."""

    def __init__(self, own: Iterable[Tracker]) -> None:
        self.averages, self.global_norm, self.siblings = Averages(), GlobalNorm(), Siblings()
        self.all = (
            self.averages,
            self.global_norm,
            OwnSquares(self.global_norm),
            self.siblings,
            LoraMatrices(self.siblings),
            Paging(),
            *own,
        )
        self.group_keys = tuple(key for tracker in self.all for key in tracker.group_keys)
        self.not_shared = {key: text for tracker in self.all for key, text in tracker.not_shared.items()}
        self._suppliers = {tracker.supplies: tracker for tracker in self.all}

    def find(self, kind: type[T]) -> T | None:
        """The first tracker of this class, if there is one."""
        return next((each for each in self.all if isinstance(each, kind)), None)

    def derive(self, groups: Groups, group: Group) -> dict[str, Any]:
        """All the values that trackers add to the group's settings."""
        derived: dict[str, Any] = {}
        for tracker in self.all:
            derived |= tracker.derive(groups, group)
        return derived

    def supply(self, groups: Groups, name: str, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        """The per-tensor value that a stage asks for under `name`."""
        return self._suppliers[name].supply(groups, batch, steps_done)
