"""A rule fitted to one shape and dtype: its storage formats and its passes."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import groupby

import torch

from stepforge.engine.kernel import STEP, Kernel, working_dtype
from stepforge.rules.chains import Rule
from stepforge.rules.prodigy import DistanceProbe
from stepforge.rules.stage import Kind, Shape, Slot, Stage, matrix_shape
from stepforge.storage.formats import Dense, Extent, Factored, Format, Part, near_square
from stepforge.storage.rounding import DROPPED_BITS

AVERAGES = (Kind.SIGNED, Kind.POSITIVE)


@dataclass(frozen=True)
class Stored:
    """A tensor in a parameter's state. `matrix` is how a kernel sees it."""

    part: Part
    shape: Shape
    matrix: tuple[int, int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.part.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Recipe:
    """Equal recipes are the same object."""

    stages: tuple[Stage, ...]
    shape: Shape
    dtype: torch.dtype
    formats: dict[Slot, Format]
    stored: dict[str, Stored]
    scratch: tuple[Part, ...]  # stand-ins for a frozen probe's slots
    passes: tuple[tuple[Kernel, tuple[int, int]], ...]
    divisible: bool  # may be stepped piece by piece
    stride: int
    wants: tuple[str, ...]

    @property
    def state_bytes(self) -> int:
        return sum(each.nbytes for each in self.stored.values())


def fit(rule: Rule, shape: Shape, dtype: torch.dtype, grad_dtype: torch.dtype) -> tuple[Recipe, tuple[float, ...]]:
    """The recipe, and the values of its kernels' numbers."""
    settings = rule.settings
    numbers = {"lr": settings["lr"]}
    for stage in rule.stages:
        numbers |= stage.numbers(settings, shape)
    recipe = _recipe(
        rule.stages,
        tuple(numbers),
        tuple(shape),
        dtype,
        grad_dtype,
        factor=settings["nnmf_factor"] and (len(shape) != 1 or settings["vector_reshape"]),
        dither=settings["stochastic_rounding"] and dtype in DROPPED_BITS,
        frozen=settings.get("frozen", False),
    )
    return recipe, tuple(numbers.values())


def format_for(slot: Slot, dtype: torch.dtype, *, factored: bool) -> Format:
    if factored and slot.kind in AVERAGES:
        return Factored(slot.name, signed=slot.kind is Kind.SIGNED)
    # Squares of gradients underflow fp16, so its averages are bf16 too.
    average = torch.bfloat16 if dtype in DROPPED_BITS else dtype
    dithered = dtype in DROPPED_BITS
    match slot.kind:
        case Kind.SIGNED | Kind.POSITIVE:
            return Dense(slot.name, Extent.FULL, average, dithered)
        case Kind.SAMPLED_SUM:
            return Dense(slot.name, Extent.SAMPLED, average, dithered)
        case Kind.COPY:
            return Dense(slot.name, Extent.FULL, dtype)
        case Kind.SAMPLED_START:
            return Dense(slot.name, Extent.SAMPLED, dtype, constant=True)
    return Dense(slot.name, Extent[slot.kind.name], working_dtype(dtype))


def lay_out(format: Format, shape: Shape, stride: int) -> dict[str, Stored]:
    """The tensors that hold one slot."""
    matrix = near_square(math.prod(shape)) if isinstance(format, Factored) else matrix_shape(shape)
    layout = {}
    for part in format.parts:
        seen = part.extent.of(*matrix, stride)
        own = {Extent.FULL: shape, Extent.SIGN_BITS: seen, Extent.SCALAR: ()}.get(part.extent, (math.prod(seen),))
        layout[part.key] = Stored(part, own, seen)
    return layout


def _factoring_saves(slots: list[Slot], shape: Shape, dtype: torch.dtype) -> bool:
    """Tiny and prime-sized tensors have no compact factors."""

    def size(*, factored: bool) -> int:
        formats = [format_for(slot, dtype, factored=factored) for slot in slots]
        return sum(each.nbytes for format in formats for each in lay_out(format, shape, 1).values())

    return size(factored=True) < size(factored=False)


@cache
def _recipe(
    stages: tuple[Stage, ...],
    number_names: tuple[str, ...],
    shape: Shape,
    dtype: torch.dtype,
    grad_dtype: torch.dtype,
    *,
    factor: bool,
    dither: bool,
    frozen: bool,
) -> Recipe:
    slots = [slot for stage in stages for slot in stage.slots]
    factored = factor and _factoring_saves(slots, shape, dtype)
    formats = {slot: format_for(slot, dtype, factored=factored) for slot in slots}
    probe = next((stage for stage in stages if isinstance(stage, DistanceProbe)), None)
    stride = probe.stride if probe else 1
    idle = probe.slots if probe and frozen else ()

    runs = [tuple(run) for _, run in groupby(stages, lambda stage: stage if stage.multiplies_matrices else None)]
    handed_on = [
        torch.bfloat16 if before[-1].input_is_bf16 or after[0].input_is_bf16 else working_dtype(dtype)
        for before, after in zip(runs, runs[1:], strict=False)
    ]
    passes, views = [], {}
    for run, update_in, update_out in zip(runs, [None, *handed_on], [*handed_on, None], strict=True):
        own = tuple(formats[slot] for stage in run for slot in stage.slots)
        by_rows = any(stage.needs_rows for stage in run)
        flat = not by_rows and not any(isinstance(format, Factored) for format in own)
        count = math.prod(shape)
        matrix = (1, count) if flat else matrix_shape(shape) if by_rows else near_square(count)
        kernel = Kernel(
            stages=run,
            formats=own,
            number_names=number_names,
            dtype=dtype,
            grad_dtype=grad_dtype if update_in is None else None,
            update_in=update_in,
            update_out=update_out,
            dithers_weight=dither and update_out is None,
            flat=flat,
            stride=stride,
        )
        passes.append((kernel, matrix))
        views |= {part.key: matrix for format in own for part in format.parts if part.extent is Extent.FULL}

    scratch = tuple(part for slot in idle for part in formats.pop(slot).parts)
    stored = {"step": Stored(STEP, (), (1, 1))}
    for format in formats.values():
        for key, each in lay_out(format, shape, stride).items():
            stored[key] = Stored(each.part, each.shape, views.get(key, each.matrix))
    return Recipe(
        stages=stages,
        shape=shape,
        dtype=dtype,
        formats=formats,
        stored=stored,
        scratch=scratch,
        passes=tuple(passes),
        divisible=not factored and all(stage.elementwise for stage in stages),
        stride=stride,
        wants=tuple(name for stage in stages for name in stage.wants),
    )
