"""`warmup_only`, under which a schedule-free optimizer follows a schedule's warm-up and ignores its decay."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stepforge.core.group_keys import CONFIGURED, PEAK
from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.results import StepResults
from stepforge.core.trackers.base import Tracker
from stepforge.notices import note_once


class _Peak(NamedTuple):
    rate: float
    base: float  # the group's rate before any schedule. When that is edited, the peak moves with it


class PeakRate(Tracker):
    """Steps take the highest rate so far. The group's "lr" is left alone, as schedulers compute from it."""

    def __init__(self) -> None:
        self._built_with: dict[int, float] = {}
        self._reached: list[tuple[Group, _Peak]] = []

    def admit(self, groups: Groups, group: Group) -> None:
        self._built_with[id(group)] = float(group["lr"])

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        return {"lr": self._peak(group).rate} if _is_held(group) else {}

    def begin_step(self, groups: Groups) -> None:
        plans = [(group, groups.plan_of(group)) for group in groups]  # they check the rates
        self._reached = [(group, self._peak(group)) for group, _ in plans if _is_held(group)]
        if any(float(group["lr"]) < 0.999 * peak.rate for group, peak in self._reached):
            note_once(
                "The schedule lowers the learning rate, but a schedule-free optimizer needs no decay, so the rate "
                "is held. To follow the schedule, set warmup_only=False."
            )

    def end_step(self, groups: Groups, results: StepResults) -> None:
        for group, peak in self._reached:
            group[PEAK] = list(peak)

    def _peak(self, group: Group) -> _Peak:
        rate, built_with = float(group["lr"]), self._built_with.get(id(group))
        earlier = _Peak(*(group.get(PEAK) or (0.0, built_with or rate)))
        # Without a scheduler, a return to the optimizer's own rate shows that a loaded one has been replaced.
        named = group.get("initial_lr") or (group.get(CONFIGURED) or {}).get("lr")
        base = float(named or (rate if rate == built_with else earlier.base))
        return _Peak(max(rate, earlier.rate if base == earlier.base else earlier.rate / earlier.base * base), base)


def _is_held(group: Group) -> bool:
    """Whether the group steps at its peak rate. A rate of 0 freezes a group, so it is not held."""
    return bool(group.get("warmup_only") and group.get("use_schedulefree", True) and float(group["lr"]) > 0)
