"""Has a resumed run take up what the user has edited in a trainer's config, and nothing else.

A group that follows a config keeps what the config said under `CONFIGURED`, and checkpoints save that. So an edit is
told apart from a scheduler's work, and from a default that has changed.
"""

import gc
import json
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from stepforge.core.checkpoint.newer_keys import CONFIGURED
from stepforge.core.group_reader import Group
from stepforge.notices import note_once

# Among the configured values of a group of Muon's auxiliary AdamW whose rate the user has not given.
FOLLOWS_MUON = "follows_muon"
_KEPT_RATE = "kept_rate"  # there too, if the run began when that rate had a fixed default

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")  # as torch's schedulers write them
_found: list[
    list[weakref.ref[Any]]
] = []  # the schedulers since the last load. A trainer may have an optimizer a tensor


def plain(value: Any) -> Any:
    """As it comes back from a checkpoint's JSON."""
    return json.loads(json.dumps(value, default=lambda each: each.tolist()))


def record_config(group: Group, keys: Iterable[str], *, follows_muon: bool = False) -> None:
    """`keys` are the group's settings, less the new defaults that the user has not chosen."""
    group[CONFIGURED] = plain({key: group[key] for key in keys if key in group}) | {FOLLOWS_MUON: follows_muon}


class ConfigEdits:
    """One load's edits. Trainers reload their scheduler afterwards, so `mend_schedulers` comes before the next step."""

    def __init__(self) -> None:
        self.changes: set[str] = set()
        self._rates: dict[int, tuple[float, float, float]] = {}  # by parameter: the old base, the new, and the old rate

    def applied(self, own: Group, loaded: Group, settings: Collection[str]) -> Group:
        """`loaded`, with those of the optimizer's own `settings` that the config has changed since it was saved."""
        now, recorded = own.get(CONFIGURED), loaded.get(CONFIGURED)
        if not now:  # the trainer has added this group itself
            return loaded
        then = recorded or {key: plain(loaded[key]) for key in now if key in loaded}
        edited = {**loaded, CONFIGURED: dict(now)}
        for key in settings:
            if key != "lr" and key in own and now.get(key) != then.get(key):
                edited[key] = own[key]
                if plain(loaded.get(key)) != plain(own[key]):
                    self.changes.add(f"{key} {loaded.get(key)!r} -> {own[key]!r}")
        if now.get("lr") is None or loaded.get("lr") is None:
            return edited
        old = float(recorded["lr"] if recorded else loaded["initial_lr" if "initial_lr" in loaded else "lr"])
        new = float(now["lr"] if recorded or "initial_lr" not in loaded else own.get("initial_lr", now["lr"]))
        if now[FOLLOWS_MUON] and (not recorded or recorded.get(_KEPT_RATE)) and old != new:
            edited[CONFIGURED] |= {"lr": old, _KEPT_RATE: True}
        elif old != new:
            self.changes.add(f"lr {old:g} -> {new:g}")
            rates = [key for key in _RATES if key in loaded and (key == "lr" or key not in settings)]
            edited |= {key: loaded[key] / old * new if old else new for key in rates}
            if "initial_lr" in loaded:
                bases = (float(loaded["initial_lr"]), float(edited["initial_lr"]), float(loaded["lr"]))
                self._rates |= dict.fromkeys(map(id, own["params"]), bases)
        return edited

    def after(self, earlier: "ConfigEdits") -> "ConfigEdits":
        """Some trainers load the optimizer's own state back into it, while a scheduler still waits to be mended."""
        _found.clear()
        self._rates = earlier._rates | self._rates
        return self

    def tell(self) -> None:
        if self.changes:
            note_once(f"These settings differ from the checkpoint's, and now apply: {', '.join(sorted(self.changes))}.")

    def mend_schedulers(self) -> None:
        """Give the new rate to a scheduler that holds the old one. One that a trainer has mended is left alone."""
        rates, self._rates = self._rates, {}
        for scheduler in _schedulers() if rates else ():
            for place, group in enumerate(scheduler.optimizer.param_groups[: len(scheduler.base_lrs)]):
                if (found := rates.get(id(_first_of(group)))) and float(scheduler.base_lrs[place]) == found[0]:
                    _mend(scheduler, place, group, *found)


def _mend(scheduler: Any, place: int, group: Group, old: float, new: float, saved_rate: float) -> None:
    scheduler.base_lrs[place] = new
    if place >= len(getattr(scheduler, "_last_lr", ())):
        return
    last = float(scheduler._last_lr[place])
    moved = last / old * new if old else new
    if last == float(group["lr"]) and abs(last - saved_rate) < abs(last - (saved_rate / old * new if old else new)):
        group["lr"] = moved  # it has already stepped from the old base
    scheduler._last_lr = [*scheduler._last_lr[:place], float(group["lr"]), *scheduler._last_lr[place + 1 :]]


def _first_of(group: Mapping[str, Any]) -> Tensor | None:
    return next(iter(group["params"]), None)


def _schedulers() -> list[Any]:
    """An optimizer is not told of its schedulers. By type, as isinstance would wake the proxies that libraries keep."""
    if not _found:
        everything = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
        _found.append([weakref.ref(each) for each in everything if {"optimizer", "base_lrs"} <= vars(each).keys()])
    return [scheduler for each in _found[0] if (scheduler := each()) is not None]
