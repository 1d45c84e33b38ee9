"""How fast a group's weights move, judged by its median matrix, and the limits of a healthy pace."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from stepforge.diagnostics.history import Group, Layer


@dataclass(frozen=True)
class Limits:
    """A pace is too slow only if the whole run also adds up to little, since a long run may take short steps."""

    most: float  # a step's RMS over that of the weights at the start
    least: float  # the same, or the step's own RMS for an adapter, whose weights start at an arbitrary size
    least_in_all: float
    usual: float  # in the unit of `least`


# AdamW's steps have about a quarter of its rate as their RMS, and matrices have an RMS of about 0.03.
ADAPTER = Limits(most=0.25, least=5e-6, least_in_all=4e-3, usual=5e-5)
PRETRAINED = Limits(most=0.002, least=5e-6, least_in_all=0.01, usual=1e-4)
NEW_OR_UNKNOWN = Limits(most=0.05, least=5e-6, least_in_all=0.01, usual=1e-3)


class Pace:
    def __init__(self, group: Group, layers: Sequence[Layer], *, is_pretrained: bool) -> None:
        moving = [layer for layer in layers if any(layer.update.values()) or any(layer.grad.values())]
        matrices = [layer for layer in moving if len(layer.shape) > 1] or moving
        starts = {layer: start for layer in matrices if layer.weight and (start := layer.weight[min(layer.weight)])}
        from_zero = len(matrices) - len(starts)
        self.group, self.layers = group, matrices
        self.is_adapter = 4 * max(sum(layer.is_adapter for layer in matrices), from_zero) > len(matrices)
        self.limits = ADAPTER if self.is_adapter else PRETRAINED if is_pretrained else NEW_OR_UNKNOWN
        self.relative = _settled(
            medians({step: size / start for step, size in layer.update.items()} for layer, start in starts.items())
        )
        self.sizes = _settled(medians(layer.update for layer in matrices)) if self.is_adapter else self.relative

    @property
    def is_too_fast(self) -> bool:
        # A lone first step is several times the later ones.
        return any(size > (1 if step == 1 else self.limits.most) for step, size in self.relative.items())

    @property
    def is_too_slow(self) -> bool:
        """Only a run whose rate has stopped rising can be judged."""
        if not self.sizes or self.is_warming_up:
            return False
        peak = max(self.sizes.values())
        return peak < self.limits.least and peak * max(self.sizes) < self.limits.least_in_all

    @property
    def is_warming_up(self) -> bool:
        return all(before < after for before, after in pairwise(self.group.series("lr").values()))


def is_pretrained(layers: Sequence[Layer]) -> bool:
    """A new model's norms have weights of exactly 1, and a trained one's do not. Only step 1 shows that."""
    vectors = [layer.weight[1] for layer in layers if len(layer.shape) == 1 and 1 in layer.weight]
    has_norms = any("norm" in layer.name.casefold() for layer in layers)
    return has_norms and bool(vectors) and vectors.count(1.0) < len(vectors) / 10


def medians(series: Iterable[Mapping[int, float]]) -> dict[int, float]:
    by_step = defaultdict(list)
    for each in series:
        for step, value in each.items():
            by_step[step].append(value)
    return {step: statistics.median(values) for step, values in sorted(by_step.items())}


def _settled(series: dict[int, float]) -> dict[int, float]:
    return {step: value for step, value in series.items() if step > 1} or series
