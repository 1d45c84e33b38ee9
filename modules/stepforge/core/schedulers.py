"""Gives an edited rate to the schedulers that a trainer has reloaded with the old one.

The schedulers themselves are changed, and no factor is hidden in the step. So the trainer logs the true rate, and one
that has put the new rate in by itself is left alone.
"""

import gc
import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LRScheduler


class RateEdit(NamedTuple):
    old_base: float
    new_base: float
    saved_rate: float  # at the checkpoint's place in the schedule

    def moved(self, rate: float) -> float:
        return rate / self.old_base * self.new_base if self.old_base else self.new_base

    def is_old(self, rate: float) -> bool:
        return abs(rate - self.saved_rate) < abs(rate - self.moved(self.saved_rate))


def mend_schedulers(edits: Mapping[int, RateEdit]) -> None:
    """`edits` are by the id of a parameter, since a scheduler may see other groups through a wrapper."""
    concerned = [
        (scheduler, place, group, edits[id(group["params"][0])])
        for scheduler in filter(None, (each() for each in _schedulers()))
        for place, group in enumerate(scheduler.optimizer.param_groups[: len(scheduler._last_lr)])
        if group["params"] and id(group["params"][0]) in edits
    ]
    mended = set()
    for scheduler, place, group, edit in concerned:
        if hasattr(scheduler, "base_lrs") and float(scheduler.base_lrs[place]) == edit.old_base:
            scheduler.base_lrs = _with(scheduler.base_lrs, place, edit.new_base)
            mended.add(id(group["params"][0]))
            rate = float(group["lr"])
            if rate == float(scheduler._last_lr[place]) and edit.is_old(rate):  # it has stepped from the old base
                group["lr"] = edit.moved(rate)
    for scheduler, place, group, _ in concerned:  # also those that only run others, and have no base
        if id(group["params"][0]) in mended:
            scheduler._last_lr = _with(scheduler._last_lr, place, float(group["lr"]))


def forget_schedulers() -> None:
    _schedulers.cache_clear()


@cache  # a trainer may have an optimizer for each tensor
def _schedulers() -> list[weakref.ref[Any]]:
    """An optimizer is not told of its schedulers. By type, as isinstance would wake the proxies that libraries keep."""
    found = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    return [weakref.ref(each) for each in found if {"optimizer", "_last_lr"} <= vars(each).keys()]


def _with(rates: list[Any], place: int, rate: float) -> list[Any]:
    return [*rates[:place], rate, *rates[place + 1 :]]
