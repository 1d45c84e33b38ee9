"""Gives an edited rate to the schedulers that a trainer has reloaded with the old one.

It edits the schedulers rather than scaling the step, so the trainer logs the true rate. A scheduler that already has
the new rate is left alone.
"""

import gc
import weakref
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import CyclicLR, LRScheduler

from stepforge.core.group_reader import Group

RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")  # as torch's schedulers write them


class RateEdit(NamedTuple):
    """A change of a group's base rate, which is its rate before any schedule."""

    old_base: float
    new_base: float
    saved_rate: float  # at the checkpoint's position in the schedule

    def moved(self, rate: float) -> float:
        """A rate from the old base's schedule, scaled to the new base."""
        return rate / self.old_base * self.new_base if self.old_base else self.new_base

    def is_old(self, rate: float) -> bool:
        """Whether the rate is nearer to the old base's schedule than to the new one's."""
        return abs(rate - self.saved_rate) < abs(rate - self.moved(self.saved_rate))


def mend_schedulers(edits: Mapping[tuple[int, float], RateEdit]) -> None:
    """`edits` are keyed by a parameter's id and the old base, since a wrapper may show a scheduler other groups."""
    schedulers = list(filter(None, (each() for each in _schedulers())))
    mended = {key for scheduler in schedulers if hasattr(scheduler, "base_lrs") for key in _mend(scheduler, edits)}
    for scheduler in schedulers:  # also those that only run others, and have no base
        for number, key, group in _groups_of(scheduler):
            if key in mended:
                scheduler._last_lr = _with(scheduler._last_lr, number, float(group["lr"]))


def _mend(scheduler: Any, edits: Mapping[tuple[int, float], RateEdit]) -> Iterator[int]:
    pairs = zip(scheduler._last_lr, scheduler.base_lrs, strict=False)
    position = next((float(rate / base) for rate, base in pairs if base), 1.0)
    for number, key, group in _groups_of(scheduler):
        if edit := edits.get((key, float(scheduler.base_lrs[number]))):
            scheduler.base_lrs = _with(scheduler.base_lrs, number, edit.new_base)
            if isinstance(scheduler, CyclicLR):
                scheduler.max_lrs = _with(scheduler.max_lrs, number, edit.moved(scheduler.max_lrs[number]))
            rate = float(group["lr"])
            if not edit.old_base:  # it was frozen, so only the other groups show where the schedule stands
                group["lr"] = edit.new_base * position
            elif rate == float(scheduler._last_lr[number]) and edit.is_old(rate):  # it has stepped from the old base
                group["lr"] = edit.moved(rate)
            yield key


def _groups_of(scheduler: Any) -> Iterator[tuple[int, int, Group]]:
    """The scheduler's groups, each with its number and the id of a parameter that steps at its rate."""
    for number, group in enumerate(scheduler.optimizer.param_groups[: len(scheduler._last_lr)]):
        if params := getattr(group, "first_part", group)["params"]:
            yield number, id(params[0]), group


def forget_schedulers() -> None:
    _schedulers.cache_clear()


@cache  # a trainer may have an optimizer for each tensor
def _schedulers() -> list[weakref.ref[Any]]:
    """All live schedulers, as an optimizer does not know its own. `isinstance` would trigger libraries' proxies."""
    found = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    return [weakref.ref(each) for each in found if {"optimizer", "_last_lr"} <= vars(each).keys()]


def _with(rates: list[Any], number: int, rate: float) -> list[Any]:
    return [*rates[:number], rate, *rates[number + 1 :]]
