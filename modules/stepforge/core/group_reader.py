"""Reads parameter groups, which trainers and schedulers may edit at any time, into checked settings."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from stepforge.notices import warn
from stepforge.options.arguments import as_arguments, check_argument
from stepforge.options.constraints import check_together, overruled
from stepforge.registry.declaration import Declaration

Group = dict[str, Any]

_ABSENT = object()
_ROUNDING = 1e-6  # of the first rate; how far below 0 a schedule's own arithmetic may end


def detached(value: Any) -> Any:
    """A group's value for a checkpoint: loadable with `weights_only=True`, and out of a scheduler's reach."""
    if isinstance(value, Tensor):
        return value.detach().clone() if value.numel() <= 3 else value  # a rate, or betas
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    if type(value) is dict:
        return {key: detached(each) for key, each in value.items()}
    return value.tolist() if type(value).__module__ == "numpy" and hasattr(value, "tolist") else value


def _is_live(value: Any) -> bool:
    """Whether it is, or holds, a tensor or an array, which its owner may go on writing to."""
    if isinstance(value, list | tuple):
        return any(map(_is_live, value))
    return hasattr(value, "item") and not isinstance(value, numbers.Number)


class GroupReader:
    """Keeps one group's checked `settings` up to date. Only the keys that have changed are checked again.

    Only the keys of `defaults` and `extra_keys` are settings. The rest are the trainer's.
    """

    def __init__(
        self,
        group: Group,
        declaration: Declaration,
        defaults: Mapping[str, Any],
        extra_keys: Collection[str] = (),
        *,
        is_new: bool = False,
    ) -> None:
        self.group, self._declaration, self._is_new = group, declaration, is_new
        self._fallbacks = {**defaults, **dict.fromkeys(extra_keys)}
        self.settings: dict[str, Any] = {}
        self.overshoots = False  # whether a schedule has taken the rate clearly below 0
        self._seen: Group = {}
        self._values: Group = {}
        self._live: set[str] = set()  # the keys of tensors and arrays, which can change in place
        self._lists: set[str] = set()  # the keys of lists, which also can
        self.refresh()

    def refresh(self) -> None:
        """Read the group again. Raises `ConfigError` for a bad value."""
        group, settings, live, lists = self.group, dict(self.settings), set(), set()
        values = {key: group.get(key, fallback) for key, fallback in self._fallbacks.items()}
        earlier, mutable = self._values, self._live | self._lists
        for key in [key for key, value in values.items() if value is not earlier.get(key, _ABSENT) or key in mutable]:
            value = values[key]
            settings |= check_argument(key, self._rate(value) if key == "lr" else value, self._declaration.option_for)
            if _is_live(value):
                live.add(key)
            if isinstance(value, list):
                lists.add(key)
        for switch, (off, message) in overruled(settings, self._declaration.clashes).items():
            warn(message)
            settings[switch] = values[switch] = group[switch] = off
        check_together(settings, self._declaration.constraints)
        self.settings, self._values, self._live, self._lists = settings, values, live, lists
        self._seen = group | {key: list(values[key]) for key in lists if key in group}

    def plain_values(self) -> Group:
        """The group's settings as plain Python values. Tensors stay, as their owner may schedule them."""
        plain = {
            key: tuple(each) if isinstance(each, list) else each for key, each in as_arguments(self.settings).items()
        }
        return {key: plain[key] for key in self.group if key in plain and key not in self._live}

    def _rate(self, value: Any) -> Any:
        """Read a negative rate as 0: a schedule may round to just below 0, or be run past its end."""
        rate = value.item() if hasattr(value, "item") and value.reshape(-1).shape == (1,) else value
        self.overshoots = False
        if not (isinstance(rate, numbers.Real) and -float("inf") < float(rate) < 0):
            return value
        self.overshoots = -float(rate) > _ROUNDING * float(self.group.get("initial_lr") or self._fallbacks["lr"] or 0)
        return value if self.overshoots and self._is_new else 0.0

    def is_unchanged(self) -> bool:
        """Whether the group is certain to be as `refresh` last read it."""
        if self._live or not self._values or self.group.get("params") is not self._seen.get("params"):
            return False
        try:
            return self.group == self._seen
        except (RuntimeError, ValueError):  # the trainer keeps an array in the group
            return False
