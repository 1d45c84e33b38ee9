"""A rule fitted to one shape and dtype: its storage formats and its passes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import torch

from stepforge.engine.kernel import STEP, Kernel, working_dtype
from stepforge.engine.layout import Storage, TensorLayout, lay_out
from stepforge.stages.divided import divided_by_root
from stepforge.stages.rule import Rule
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Stage
from stepforge.storage.formats import Factored
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.storage.specs import Format, Matrix

_MASTER = Slot("master", Kind.MASTER)
_CONSTANT = (Kind.SAMPLED_START, Kind.ANCHOR)


class Division(NamedTuple):
    """How a sharded tensor and its state lie on the ranks."""

    whole: "Recipe"
    parts: Mapping[str, tuple[int, ...]]  # each rank's elements, by key. Every rank has the state of other keys whole
    rank: int
    is_gathered: bool  # every rank gathers the whole tensor for its step, and keeps its own part of the result

    def span(self, key: str) -> slice:
        """This rank's elements among the whole tensor's."""
        sizes, rank = self.parts.get(key), self.rank
        return slice(None) if sizes is None else slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))


@dataclass(frozen=True, eq=False)
class Recipe:
    """How tensors of one shape and dtype are stored and stepped.

    Equal recipes are the same object. For a shard, `shape` is the local one.
    """

    stages: tuple[Stage, ...]
    shape: Shape
    storage: Storage
    formats: dict[Slot, tuple[Format, Matrix]]
    stored: dict[str, TensorLayout]
    passes: tuple[tuple[Kernel, Matrix], ...]
    divisible: bool  # may be stepped piece by piece
    unit: int  # a piece begins at a multiple of this
    wants: tuple[str, ...]
    first_sample: int = 0  # a shard need not begin with a sample
    division: Division | None = None  # of a shard

    @property
    def is_gathered(self) -> bool:
        return self.division is not None and self.division.is_gathered

    @cached_property
    def matrices(self) -> Mapping[str, Matrix]:
        """The shape in which the weight, the gradient and each of the state's tensors are stacked."""
        first = (1, math.prod(self.shape)) if self.is_gathered else self.passes[0][1]
        return {"weight": first, "grad": first, **{key: each.matrix for key, each in self.stored.items()}}

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.dtype

    @property
    def is_dry(self) -> bool:
        return self.passes[0][0].is_dry

    @cached_property
    def constant_keys(self) -> frozenset[str]:
        """The stored tensors that a step only reads."""
        constant = [format for slot, (format, _) in self.formats.items() if slot.kind in _CONSTANT]
        return frozenset(spec.key for format in constant for spec in format.specs)

    @property
    def state_bytes(self) -> int:
        return sum(each.nbytes for each in self.stored.values())


def fit(
    rule: Rule, shape: Shape, dtype: torch.dtype, grad_dtype: torch.dtype, *, is_dry: bool = False
) -> tuple[Recipe, tuple[float, ...]]:
    """Fit a rule to a tensor. Returns the recipe, and the values of its kernels' numbers."""
    settings = rule.settings.storage
    storage = Storage.chosen(settings, shape, dtype)
    numbers = {"lr": rule.settings.lr}
    for stage in rule.stages:
        for name, value in stage.numbers().items():
            if (kept := numbers.setdefault(name, value)) is not value and kept != value:
                raise ValueError(
                    f"Two stages give the number {name!r} different values. Rename {type(stage).__name__}'s."
                )
    if storage.positive == "int8_sr":
        storage = replace(storage, divided=divided_by_root(rule.stages, numbers))
    recipe = _recipe(
        rule.stages,
        tuple(numbers),
        tuple(shape),
        storage,
        grad_dtype,
        dither=settings.stochastic_rounding and dtype in DROPPED_BITS and not storage.master,
        is_dry=is_dry,
    )
    return recipe, tuple(numbers.values())


@cache
def _recipe(
    stages: tuple[Stage, ...],
    number_names: tuple[str, ...],
    shape: Shape,
    storage: Storage,
    grad_dtype: torch.dtype,
    *,
    dither: bool,
    is_dry: bool,
) -> Recipe:
    stages = tuple(stage.without_numbers() for stage in stages)
    names = [slot.name for stage in stages for slot in stage.slots]
    if len(set(names)) < len(names):
        raise ValueError(f"Two stages keep the slot {max(names, key=names.count)!r}. Give one of them another slot.")
    runs = [tuple(run) for _, run in groupby(stages, lambda stage: stage if stage.multiplies_matrices else None)]
    if len(runs) > 1 and all(stage.prepares_gradient for stage in runs[0]):  # only the first pass sees the gradient
        runs[:2] = [runs[0] + runs[1]]
    handed_on = [
        torch.bfloat16 if before[-1].input_is_bf16 or after[0].input_is_bf16 else working_dtype(storage.dtype)
        for before, after in pairwise(runs)
    ]
    passes: list[tuple[Kernel, Matrix]] = []
    formats: dict[Slot, tuple[Format, Matrix]] = {}
    for run, update_in, update_out in zip(runs, [None, *handed_on], [*handed_on, None], strict=True):
        slots = [slot for stage in run for slot in stage.slots] + [_MASTER] * bool(storage.master and not update_out)
        own, matrix = storage.arrange(slots, shape, by_rows=any(stage.needs_rows for stage in run))
        kernel = Kernel(
            stages=run,
            formats=tuple(own.values()),
            constant=frozenset(slot.name for slot in slots if slot.kind in _CONSTANT),
            number_names=number_names,
            dtype=storage.dtype,
            grad_dtype=grad_dtype if update_in is None else None,
            update_in=update_in,
            update_out=update_out,
            dithers_weight=dither and update_out is None,
            flat=matrix is None,
            is_dry=is_dry,
        )
        passes.append((kernel, matrix or (1, math.prod(shape))))
        formats |= {slot: (format, passes[-1][1]) for slot, format in own.items()}

    stored = {"step": TensorLayout(STEP, (), (1, 1))}
    for format, matrix in formats.values():
        stored |= lay_out(format, shape, matrix)
    factored = any(isinstance(format, Factored) for format, _ in formats.values())
    first_kernel, (_, width) = passes[0]
    return Recipe(
        stages=stages,
        shape=shape,
        storage=storage,
        formats=formats,
        stored=stored,
        passes=tuple(passes),
        divisible=not factored and all(stage.elementwise for stage in stages),
        unit=math.lcm(1 if first_kernel.flat else width, *(each.spec.every for each in stored.values())),
        wants=tuple(name for stage in stages for name in stage.wants),
    )
