"""How fast a group's weights move, judged by its median matrix, and the limits of a healthy pace."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stepforge.diagnostics import format_1
from stepforge.diagnostics.change import ADAPTER_CHANGE, EMBEDDING_CHANGE, Change
from stepforge.diagnostics.history import Group, History, Layer, medians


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

# Where an adapter's effect is not known, only steps that would suit no scale get a verdict.
UNMEASURED = replace(ADAPTER, most_growth=100, least=1e-7, least_in_all=1e-4)

_GROWTH_STEPS = 200
_CLIMB_STEPS = 2000  # Automagic's rates begin far too low, and rise by themselves
_LEAST_VISIBLE = 2e-7  # a step over the size of a table of tokens, few of which are in a caption
_MOST_DRIFT = 1e-4  # of an embedding whose length a trainer restores, and so rounds, after each step


class Pace:
    """`change` is there if it was measured, and then it decides in place of the steps."""

    def __init__(self, group: Group, layers: Sequence[Layer], *, is_pretrained: bool) -> None:
        moving = [layer for layer in layers if layer.has_had_slope and not has_learnt_nothing(layer)]
        matrices = [layer for layer in moving if layer.is_matrix] or moving
        self.group, self.layers, has_roles = group, matrices, all(layer.role for layer in matrices)
        adapters = sum(layer.is_adapter for layer in matrices)
        self.is_adapter = 4 * adapters > len(matrices) if has_roles else format_1.is_adapter(matrices)
        self.limits = PRETRAINED if is_pretrained else NEW_OR_UNKNOWN
        measured, self.change = [layer for layer in matrices if layer.change], None
        if self.is_adapter:
            self.limits = UNMEASURED if has_roles else ADAPTER
            if measured:
                self.change = Change(group, measured, ADAPTER_CHANGE)
        elif all(is_embedding(layer) or layer.has_few_rows for layer in matrices):  # a bare tensor may be one
            self.limits = EMBEDDINGS
            if measured and 1 in measured[0].change:  # after a resume, it holds only the later steps
                self.change = Change(group, measured, EMBEDDING_CHANGE)
        steps = (layer.learning for layer in measured or matrices)
        self.sizes = _settled(medians(steps)) if self.is_adapter else self.relative

    @cached_property
    def _starts(self) -> dict[Layer, float]:
        return {layer: start for layer in self.layers if layer.weight and (start := layer.weight[min(layer.weight)])}

    @cached_property
    def relative(self) -> dict[int, float]:
        return _settled(medians(_over(layer.learning, start) for layer, start in self._starts.items()))

    @cached_property
    def growth(self) -> dict[int, float]:
        return medians(_over(layer.weight, start) for layer, start in self._starts.items())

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
        if self.change:
            is_climbing = self.group.highest("lr_bump") and peak > ADAPTER.least and self.change.step < _CLIMB_STEPS
            return self.change.is_too_small and not is_climbing
        return peak < self.limits.least and peak * max(self.sizes) < self.limits.least_in_all

    @property
    def is_unmeasured(self) -> bool:
        return self.is_adapter and not self.change


def is_embedding(layer: Layer) -> bool:
    return layer.role == "embedding" if layer.role else format_1.is_embedding(layer)


def has_learnt_nothing(layer: Layer) -> bool:
    """Whether it is an embedding that no caption has used.

    A whole table gets gradients and steps from the other words, which the trainer then undoes. So its rows decide,
    if the steps were long enough to show in them.
    """
    if layer.role != "embedding" or not layer.change:
        return bool(layer.grad) and not layer.has_had_slope and is_embedding(layer)
    if not layer.has_had_slope:
        return bool(layer.grad) and max(layer.change.values()) < _MOST_DRIFT
    last = max(layer.change)
    steps = ((step, size) for step, size in layer.learning.items() if step < last and layer.lost[step] < 0.5)
    return not any(layer.change.values()) and any(size > _LEAST_VISIBLE * layer.weight[step] for step, size in steps)


def _over(series: Mapping[int, float], divisor: float) -> dict[int, float]:
    return {step: value / divisor for step, value in series.items()}


def paces_of(history: History) -> list[Pace]:
    """Of the groups that move. Biases and norms that have been split off say little about the rate."""
    pretrained, by_group = _is_pretrained(history.layers), defaultdict(list)
    for layer in history.layers:
        by_group[layer.group].append(layer)
    paces = (Pace(group, layers, is_pretrained=pretrained) for group, layers in by_group.items())
    moving = [pace for pace in paces if pace.sizes and pace.group.highest("lr") > 0]
    return [pace for pace in moving if pace.layers[0].is_matrix] or moving


def _is_pretrained(layers: Sequence[Layer]) -> bool:
    """A new model's norms have weights of exactly 1, and a trained one's do not. Only step 1 shows that."""
    vectors = [layer.weight[1] for layer in layers if len(layer.shape) == 1 and 1 in layer.weight]
    has_norms = any("norm" in layer.name.casefold() for layer in layers)
    return has_norms and bool(vectors) and vectors.count(1.0) < len(vectors) / 10


def _settled(series: dict[int, float]) -> dict[int, float]:
    return {step: value for step, value in series.items() if step > 1} or series
