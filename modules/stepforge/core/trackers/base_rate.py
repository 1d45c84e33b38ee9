"""The rate that an optimizer was built with, for settings that are relative to it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.base import Tracker

BASE_RATE, DECAY_RATE = "stepforge_base_lr", "stepforge_decay_lr"


class BaseRate(Tracker):
    """Gives the settings `base_lr`: the constructor's rate, or if that was 0, the group's first rate above 0."""

    key: ClassVar[str] = BASE_RATE
    group_keys = (BASE_RATE,)

    def admit(self, groups: Groups, group: Group) -> None:
        self.derive(groups, group)

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        return {"base_lr": self._rate(groups, group)}

    def _rate(self, groups: Groups, group: Group) -> float:
        if not group.get(self.key):
            given = groups.defaults["lr"]
            if not isinstance(given, float):  # a scheduler overwrites a tensor, but the first group kept its value
                given = groups.first.get(self.key, given)
            group[self.key] = max(0.0, float(given or group.get("initial_lr") or group["lr"]))
        return float(group[self.key])


class DecayRate(BaseRate):
    """Gives the same rate as `decay_lr`, for `scaled_wd`. Other groups, and so their checkpoints, get no key."""

    key = DECAY_RATE
    group_keys = (DECAY_RATE,)

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        return {"decay_lr": self._rate(groups, group) or 1.0} if group.get("scaled_wd") else {}
