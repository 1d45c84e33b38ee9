"""How far a group has changed the model, and the limits of a healthy change."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from stepforge.diagnostics.history import Group, Layer, medians


class ChangeLimits(NamedTuple):
    """The median layer's change over the size of its weights, after `CHANGE_STEPS` at the full rate."""

    least: float
    usual: float  # what a cure aims at
    most: float


CHANGE_STEPS = 200
HEALTHY_CHANGE = (0.01, 0.1)
ADAPTER_CHANGE = ChangeLimits(least=0.002, usual=0.03, most=0.5)
EMBEDDING_CHANGE = ChangeLimits(least=0.01, usual=0.3, most=math.inf)
_MOST_EVER = 4  # times `most`, however long the run


class Change:
    def __init__(self, group: Group, layers: Sequence[Layer], limits: ChangeLimits) -> None:
        self.limits, self._layers, self._full_steps = limits, layers, group.full_steps
        self._is_linear = limits is EMBEDDING_CHANGE or group.takes_pairs  # in the rate
        self._warm_steps = max(group.warm_steps, self._full_steps)  # a decay is no excuse, as the run then ends
        self.series = medians(layer.change for layer in layers)
        self.step, self.latest = max(self.series.items())

    @property
    def is_too_small(self) -> bool:
        """Early on, a healthy change may grow as fast as the square of the steps, since both factors grow."""
        return max(self.series.values()) < self.limits.least * min(1, self._warm_steps / CHANGE_STEPS) ** 2

    @property
    def too_large(self) -> dict[int, float]:
        """What it added at the records where that is too much. Later it grows as a random walk does, by the root."""
        first, start = min(self.series.items())
        found = {}
        for step, change in self.series.items():
            allowed = self.limits.most * min(_MOST_EVER, max(1, math.sqrt(step / CHANGE_STEPS)))
            if change - start > allowed:  # the run may have started from a trained adapter
                found[step] = change - start
            elif first > 1 and change > self.limits.most * _MOST_EVER:
                found[step] = change
        return found

    @property
    def wanted_factor(self) -> float:
        """How many times its change would be the usual one."""
        changes = self.too_large or {self.step: self.latest}
        lengths = {step: step / self.step * self._full_steps / CHANGE_STEPS for step in changes}
        return min(
            self.limits.usual * min(length, math.sqrt(length)) / max(changes[step], 1e-12)
            for step, length in lengths.items()
        )

    def rate_factor(self, factor: float) -> float:
        """What the rate must be multiplied by to multiply the change by `factor`.

        A LoRA's B grows with the rate r, and A moves about as far as B. So BA goes with r sqrt(1 + (r B / A)^2).
        But the loss pulls a ruined run back, so that needs a deeper cut.
        """
        if self._is_linear:
            return factor
        downs, ups = (medians(each.weight for each in self._layers if each.role == role) for role in ("down", "up"))
        between: float = factor**0.75
        if not (downs and ups and (down := downs[min(downs)]) and (up := ups[max(ups)])):
            return between
        goal = factor * math.hypot(1, up / down)
        needed = goal * math.sqrt(2 / (1 + math.hypot(1, 2 * goal * up / down)))
        return needed if factor > 1 else min(needed, between)

    def setting(self, name: str) -> float | None:
        """The adapters' median scale, alpha or rank."""
        values = [layer.adapter[name] for layer in self._layers if name in layer.adapter]
        return statistics.median_low(values) if values else None


def percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
