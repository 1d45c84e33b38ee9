"""How fast a group's weights move, judged by its median matrix, and the limits of a healthy pace."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stepforge.diagnostics.history import Group, History, Layer


@dataclass(frozen=True)
class Limits:
    """A pace is too slow only if the whole run also adds up to little, since a long run may take short steps."""

    most: float  # a step's RMS over that of the weights at the start
    most_growth: float  # of the weights' RMS, over `_GROWTH_STEPS`
    least: float  # as `most`, or the step's own RMS for an adapter, whose weights start at an arbitrary size
    least_in_all: float
    usual: float  # in the unit of `least`


# AdamW's steps have about a quarter of its rate as their RMS, and matrices have an RMS of about 0.03.
ADAPTER = Limits(most=1, most_growth=6, least=5e-6, least_in_all=4e-3, usual=5e-5)
PRETRAINED = Limits(most=0.003, most_growth=1.1, least=5e-6, least_in_all=0.01, usual=1e-4)
NEW_OR_UNKNOWN = Limits(most=0.05, most_growth=6, least=5e-6, least_in_all=0.01, usual=1e-3)
EMBEDDINGS = Limits(most=5, most_growth=100, least=5e-6, least_in_all=0.01, usual=1e-2)

_GROWTH_STEPS = 200
_MOST_TOKENS = 32


class Pace:
    def __init__(self, group: Group, layers: Sequence[Layer], *, is_pretrained: bool) -> None:
        moving = [layer for layer in layers if any(layer.update.values()) or any(layer.grad.values())]
        matrices = [layer for layer in moving if len(layer.shape) > 1] or moving
        starts = {layer: start for layer in matrices if layer.weight and (start := layer.weight[min(layer.weight)])}
        from_zero = len(matrices) - len(starts)
        self.group, self.layers = group, matrices
        self.is_adapter = 4 * max(sum(layer.is_adapter for layer in matrices), from_zero) > len(matrices)
        self.limits = ADAPTER if self.is_adapter else PRETRAINED if is_pretrained else NEW_OR_UNKNOWN
        if not self.is_adapter and all(map(_is_embedding, matrices)):
            self.limits = EMBEDDINGS
        self.relative = _settled(medians(_over(layer.update, start) for layer, start in starts.items()))
        self.growth = medians(_over(layer.weight, start) for layer, start in starts.items())
        self.sizes = _settled(medians(layer.update for layer in matrices)) if self.is_adapter else self.relative

    @property
    def too_large_step(self) -> int | None:
        """A lone first step is several times the later ones."""
        most = self.limits.most
        return next(
            (step for step, size in self.relative.items() if size > (max(1, most) if step == 1 else most)), None
        )

    @property
    def too_grown_by(self) -> int | None:
        """This also shows what happened between records. As in a random walk, the square may grow with the steps."""
        allowed, first = self.limits.most_growth**2 - 1, min(self.growth, default=0)
        grown = self.growth.items()
        return next(
            (step for step, by in grown if by * by - 1 > allowed * max(0.5, (step - first) / _GROWTH_STEPS)), None
        )

    @property
    def is_too_slow(self) -> bool:
        """Only a run whose rate has stopped rising can be judged."""
        if not self.sizes or self.group.is_warming_up:
            return False
        peak = max(self.sizes.values())
        return peak < self.limits.least and peak * max(self.sizes) < self.limits.least_in_all


def _is_embedding(layer: Layer) -> bool:
    """Textual inversion trains a table of tokens, or a few of its rows."""
    return (
        "token" in layer.name or "embedding" in layer.name or (len(layer.shape) == 2 and layer.shape[0] <= _MOST_TOKENS)
    )


def _over(series: Mapping[int, float], divisor: float) -> dict[int, float]:
    return {step: value / divisor for step, value in series.items()}


def paces_of(history: History) -> list[Pace]:
    """Of the groups that move. Biases and norms that have been split off say little about the rate."""
    pretrained = _is_pretrained(history.layers)
    paces = (
        Pace(group, [layer for layer in history.layers if layer.group is group], is_pretrained=pretrained)
        for group in history.groups
    )
    moving = [pace for pace in paces if pace.sizes and pace.group.highest("lr") > 0]
    return [pace for pace in moving if len(pace.layers[0].shape) > 1] or moving


def _is_pretrained(layers: Sequence[Layer]) -> bool:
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
