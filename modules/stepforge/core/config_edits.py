"""Has a resumed run take up what the user has edited in a trainer's config, and nothing else.

A group that follows a config keeps what the config said under `CONFIGURED`, and checkpoints save that. So an edit is
told apart from a scheduler's work, and from a default that has changed.
"""

import json
from collections.abc import Collection, Iterable
from typing import Any, Literal

from stepforge.core.checkpoint.newer_keys import CONFIGURED
from stepforge.core.group_reader import Group
from stepforge.core.schedulers import RateEdit, forget_schedulers, mend_schedulers
from stepforge.notices import note_once

# A group's rate is the config's, follows Muon's, or is only where each weight's own rate starts.
RateKind = Literal["given", "following", "start"]

_KIND = "rate_kind"
_KEPT = "kept"  # the kind of a following rate, in a run that began when that had a fixed default
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")  # as torch's schedulers write them


def record_config(group: Group, keys: Iterable[str], rate_kind: RateKind) -> None:
    """`keys` are the group's settings, less the new defaults that the user has not chosen."""
    group[CONFIGURED] = _plain({key: group[key] for key in keys if key in group}) | {_KIND: rate_kind}


class ConfigEdits:
    """One load's edits. Trainers reload their scheduler afterwards, so `mend_schedulers` comes before the next step."""

    def __init__(self) -> None:
        self.changes: dict[str, set[str]] = {}  # by setting, such as "0.1 -> 0.2"
        self._rates: dict[int, RateEdit] = {}  # by parameter
        self._has_idle_rate = False

    def applied(self, own: Group, loaded: Group, settings: Collection[str]) -> Group:
        """`loaded`, with those of the optimizer's own `settings` that the config has changed since it was saved."""
        now = own.get(CONFIGURED)
        if not now:  # the trainer has added this group itself
            return loaded
        then = loaded.get(CONFIGURED) or {key: _plain(loaded[key]) for key in now if key in loaded}
        edited = {**loaded, CONFIGURED: dict(now)}
        for key in settings:
            if key != "lr" and key in own and now.get(key) != then.get(key):
                edited[key] = own[key]
                if key in loaded and _plain(loaded[key]) != _plain(own[key]):
                    self.changes.setdefault(key, set()).add(f"{loaded[key]!r} -> {own[key]!r}")
        has_rates = now.get("lr") is not None and loaded.get("lr") is not None
        return edited | (self._rate_edit(own, loaded, settings) if has_rates else {})

    def tell(self) -> None:
        if changes := sorted(f"{key} {change}" for key, found in self.changes.items() for change in found):
            note_once(f"These settings differ from the checkpoint's, and now apply: {', '.join(changes)}.")
        if self._has_idle_rate:
            note_once("The new learning rate has no effect, as it is only where each weight's own rate starts.")

    def after(self, earlier: "ConfigEdits") -> "ConfigEdits":
        """Some trainers load the optimizer's own state back into it, while a scheduler still waits to be mended."""
        forget_schedulers()
        self._rates = earlier._rates | self._rates
        return self

    def mend_schedulers(self) -> None:
        if self._rates:
            rates, self._rates = self._rates, {}
            mend_schedulers(rates)

    def _rate_edit(self, own: Group, loaded: Group, settings: Collection[str]) -> Group:
        """The run keeps its place in the schedule. Without a record, a scheduler's base tells the configured rate."""
        now, then = own[CONFIGURED], loaded.get(CONFIGURED)
        if then or "initial_lr" not in loaded:
            old, new = float((then or loaded)["lr"]), float(now["lr"])
        else:
            old, new = float(loaded["initial_lr"]), float(own.get("initial_lr", now["lr"]))
        if old == new:
            return {}
        if now[_KIND] == "following" and (not then or then[_KIND] == _KEPT):
            return {CONFIGURED: {**now, "lr": old, _KIND: _KEPT}}
        if now[_KIND] == "start":
            self._has_idle_rate = True
        else:
            self.changes.setdefault("lr", set()).add(f"{old:g} -> {new:g}")
        keys = [key for key in _RATES if key in loaded and (key == "lr" or key not in settings)]
        rates = {key: loaded[key] / old * new if old else new for key in keys}
        if "initial_lr" in loaded:
            edit = RateEdit(float(loaded["initial_lr"]), float(rates["initial_lr"]), float(loaded["lr"]))
            self._rates |= dict.fromkeys(map(id, own["params"]), edit)
        return rates


def _plain(value: Any) -> Any:
    """As it comes back from a checkpoint's JSON."""
    return json.loads(json.dumps(value, default=lambda each: each.tolist()))
