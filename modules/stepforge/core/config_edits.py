"""Applies to a resumed run the settings that the user has edited in a trainer's config, and no others.

Each group keeps the config's values under `CONFIGURED`, and checkpoints save them. Comparing those tells an edit from
a scheduler's work, and from a default that has changed.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from stepforge.core.group_keys import CONFIGURED, PEAK
from stepforge.core.group_reader import Group
from stepforge.core.schedulers import RATE_KEYS, RateEdit, forget_schedulers, mend_schedulers
from stepforge.notices import note_once
from stepforge.options.defaults import FIRST_VALUES

# A group's rate is given by the config, is stepforge's default, or is only the start of each weight's own rate.
RateKind = Literal["given", "default", "start"]

_KIND = "rate_kind"
_KEPT = "kept"  # the kind of a default rate, in a run that began when the default was another
_OUTER = "outer"  # settings that no group holds, such as a wrapper's
_TAKEN_OVER = "taken_over"  # the path of the class that ours runs in place of, and the arguments that shape its state
_UNMENDED = "unmended"  # until the first step: the old base rates that a scheduler saved meanwhile may still hold


def remember_config(group: Group, keys: Iterable[str], rate_kind: RateKind, outer: Mapping[str, Any]) -> None:
    """Keep the config's values in the group. `keys` are its settings, less the new defaults that the user left."""
    group[CONFIGURED] = _plain({key: group[key] for key in keys if key in group} | {_KIND: rate_kind, _OUTER: outer})


def remember_class(group: Group, path: str, arguments: Mapping[str, Any]) -> None:
    """Add the class that was taken over to what `remember_config` has kept."""
    group[CONFIGURED][_TAKEN_OVER] = _plain([path, arguments])


def remembered_class(group: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """What `remember_class` was given, or None and no arguments."""
    path, arguments = (group.get(CONFIGURED) or {}).get(_TAKEN_OVER, (None, {}))
    return path, arguments


def outer_settings(group: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config's settings that no group holds. Empty if the optimizer followed no config."""
    outer: Mapping[str, Any] = (group.get(CONFIGURED) or {}).get(_OUTER, {})
    return outer


class ConfigEdits:
    """One load's edits. Trainers reload their scheduler afterwards, so `mend_schedulers` comes before the next step."""

    def __init__(self) -> None:
        self.changes: dict[str, set[str]] = {}  # by setting, such as "0.1 -> 0.2"
        self._rates: dict[tuple[int, float], RateEdit] = {}
        self._remarks: set[str] = set()
        self._awaits_step = False

    def applied(self, own: Group, loaded: Group, settings: Collection[str]) -> Group:
        """`loaded`, with those of the optimizer's own `settings` that the config has changed since it was saved."""
        now = own.get(CONFIGURED)
        if not now:  # the trainer has added this group itself
            return loaded
        then = loaded.get(CONFIGURED) or _presumed_config(now, loaded)
        edited = {**loaded, CONFIGURED: dict(now)}
        for key in (key for key in settings if key != "lr" and key in own and now.get(key) != then.get(key)):
            if key in FIRST_VALUES and key in loaded:
                self._remarks.add(f"The new {key} has no effect, as it is only where a run starts.")
                continue
            edited[key] = own[key]
            self._list_change(key, loaded.get(key, own[key]), own[key])
        for key, earlier in then.get(_OUTER, {}).items():
            self._list_change(key, earlier, now[_OUTER].get(key, earlier))
        if now.get("lr") is not None and loaded.get("lr") is not None:
            self._edit_rate(own, loaded, edited, settings)
            if edited.get("warmup_only") and not loaded.get("warmup_only") and edited["lr"]:
                edited[PEAK] = [float(edited["lr"]), float(edited.get("initial_lr") or edited[CONFIGURED]["lr"])]
        return edited

    def tell(self) -> None:
        """Tell the user which edits apply."""
        if changes := sorted(f"{key} {change}" for key, found in self.changes.items() for change in found):
            note_once(f"These settings differ from the checkpoint's, and now apply: {', '.join(changes)}.")
        for remark in sorted(self._remarks):
            note_once(remark)

    def after(self, earlier: "ConfigEdits") -> "ConfigEdits":
        """Take over an earlier load's pending rates, as some trainers load again before their scheduler is mended."""
        forget_schedulers()
        self._rates = earlier._rates | self._rates
        return self

    def mend_schedulers(self) -> None:
        """Give the edited rates to the schedulers, once."""
        if self._rates:
            rates, self._rates = self._rates, {}
            mend_schedulers(rates)

    def begin_step(self, groups: Iterable[Group]) -> None:
        self.mend_schedulers()
        for group in groups if self._awaits_step else ():
            (group.get(CONFIGURED) or {}).pop(_UNMENDED, None)
        self._awaits_step = False

    def _list_change(self, key: str, old: Any, new: Any) -> None:
        if _plain(old) != _plain(new):
            self.changes.setdefault(key, set()).add(f"{old!r} -> {new!r}")

    def _edit_rate(self, own: Group, loaded: Group, edited: Group, settings: Collection[str]) -> None:
        """Scale the saved rates to an edited one, so that the run keeps its position in the schedule."""
        old, new = self._configured_rates(own, loaded, edited[CONFIGURED])
        if old != new:
            if own[CONFIGURED][_KIND] == "start":
                self._remarks.add("The new rate has no effect, as it is only where each weight's own rate starts.")
            else:
                self.changes.setdefault("lr", set()).add(f"{old:g} -> {new:g}")
            keys = [key for key in RATE_KEYS if key in loaded and (key == "lr" or key not in settings)]
            edited |= {key: loaded[key] / old * new if old else new for key in keys}
        if "initial_lr" not in loaded:
            return
        saved_base, new_base = float(loaded["initial_lr"]), float(edited["initial_lr"])
        position = float(loaded["lr"]) / saved_base if saved_base else 1.0
        if bases := {saved_base, *(loaded.get(CONFIGURED) or {}).get(_UNMENDED, ())} - {new_base}:
            edited[CONFIGURED][_UNMENDED], self._awaits_step = sorted(bases), True
            for base in bases:
                edit = RateEdit(base, new_base, base * position)
                self._rates |= {(id(param), base): edit for param in own["params"]}

    def _configured_rates(self, own: Group, loaded: Group, configured: dict[str, Any]) -> tuple[float, float]:
        """The config's rate when the run was saved, and now. They are equal where the run is to keep its own."""
        then, new = loaded.get(CONFIGURED), float(configured["lr"])
        if then or "initial_lr" not in loaded:
            old = float((then or loaded)["lr"])
        else:  # a scheduler's base tells the configured rate
            old, new = float(loaded["initial_lr"]), float(own.get("initial_lr", new))
        if old != new and configured[_KIND] == "default" and (not then or then[_KIND] == _KEPT):
            configured |= {"lr": old, _KIND: _KEPT}
            self._remarks.add(f"The run began with a rate of {old:g} where the default is now {new:g}, and keeps it.")
            return old, old
        if not then and old != new and _may_be_scheduled(own, loaded, new):
            self._remarks.add(
                f"The checkpoint does not tell whether the config's rate of {new:g} is new, so the run goes on at its "
                f"own {float(loaded['lr']):g}. From its next checkpoint on, an edited rate applies."
            )
            return old, old
        return old, new


def _presumed_config(now: Mapping[str, Any], loaded: Group) -> dict[str, Any]:
    """Guess the config of a checkpoint from release 0.1 or another library, which did not save it."""
    cycled = ("betas", "momentum") if "base_momentum" in loaded else ()  # by a scheduler
    return {key: now[key] if key in cycled else _plain(loaded[key]) for key in now if key in loaded}


def _may_be_scheduled(own: Group, loaded: Group, rate: float) -> bool:
    """Whether a scheduler may explain why the saved rate is not `rate`.

    Cyclic schedulers take no base rate from the optimizer. ReduceLROnPlateau lowers the rate and saves no base rate.
    """
    if "initial_lr" in loaded:
        return "initial_lr" not in own and not {"max_lr", "base_momentum"}.isdisjoint(loaded.keys() - own.keys())
    return float(loaded["lr"]) < rate


def _plain(value: Any) -> Any:
    """The value as it would come back from a checkpoint's JSON."""
    return json.loads(json.dumps(value, default=lambda each: each.tolist()))
