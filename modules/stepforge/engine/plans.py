"""Decides how each kind of tensor is stepped: its recipe, back end, device and size of pieces."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.engine.backends.audit import Runner
from stepforge.engine.backends.compiler import UNASKED, Compiler
from stepforge.engine.backends.generated.built import MOST_ELEMENTS, GeneratedKernel, is_dense
from stepforge.engine.kernel import working_dtype
from stepforge.engine.numbers import Numbers
from stepforge.engine.offload import lane_capacity
from stepforge.engine.pinned import Card, PinnedMemory, has_failed_to_pin, pinned_memory
from stepforge.engine.recipe import Recipe
from stepforge.engine.shard_kernels import ShardKernel
from stepforge.engine.shard_recipes import fit_own_part
from stepforge.engine.shards import Shard
from stepforge.engine.state import CPU, Homes
from stepforge.errors import StepError
from stepforge.notices import note, note_once
from stepforge.options.option import AUTO
from stepforge.stages.additions import WEIGHT_AVERAGE
from stepforge.stages.rule import Rule
from stepforge.stages.settings import Settings, TypedValues
from stepforge.stages.slots import Shape
from stepforge.stages.tags import Tags

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Elements in a batch. Its temporaries should fit a CPU's cache, and stay under 128 MB on an accelerator, where each
# batch costs launches.
_CPU_BATCH = 2**19
_DEVICE_BATCH = 3 * 2**20
_CPU_BATCHES_IN_PAIRS = 4  # a cohort leaves the cache anyway, and each of its batches costs many calls

LEAST_PAGED = 100_000  # weights; bitsandbytes keeps the state of smaller tensors on the card

_GATHERS = (
    "With these settings, the step of some sharded tensors needs more than one rank's rows. Each rank gathers those "
    "tensors in turn, which is right but slower."
)


class ShapeKey(NamedTuple):
    """The properties of a parameter that decide how it is stepped."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    grad_dtype: torch.dtype
    shard: Shard | None
    tags: Tags
    is_usable: bool  # whether a kernel can use the weight and the gradient without a copy

    @classmethod
    def without_gradient(cls, weight: Tensor, shard: Shard | None, tags: Tags) -> "ShapeKey":
        """The key that a dense weight would have, given a gradient like itself."""
        return cls(weight.shape, weight.dtype, weight.device, weight.dtype, shard, tags, True)

    def would_suit(self, weight: Tensor) -> bool:
        """Whether a weight without a gradient would have this key and step in place, given a gradient like itself."""
        return (weight.shape, weight.dtype, weight.device, weight.dtype) == self[:4] and is_dense(weight)


@dataclass(frozen=True)
class Placement:
    """Where and how a recipe runs. Equal placements are the same object."""

    device: torch.device  # does the arithmetic
    homes: Homes
    runners: tuple[Runner | None, ...]  # one for each pass; None is eager
    batch_elements: int
    piece_elements: int  # the largest piece of a tensor that needs no copy
    offload_budget_mb: float
    steps_in_place: bool = False  # its whole step is one generated kernel, and nothing is copied
    pinned: PinnedMemory | None = None  # where such a kernel finds offloaded state
    rounds: tuple[GeneratedKernel, ...] = ()  # find a shard's sums for such a kernel

    @property
    def offloads(self) -> bool:
        """Whether any state is kept away from the device that does the arithmetic."""
        return self.homes != Homes(self.device)


class Execution(TypedValues):
    """The settings that say where and how a group's step runs. No rule sees them."""

    compiled_optimizer: bool | str
    compile_backend: str
    offload_state: bool
    is_paged: bool = False
    card_has_room: bool = False  # if so, `is_paged` leaves the state on the card
    offload_budget_mb: float
    noise_seed: int
    on_nonfinite: str
    ema_decay: float
    ema_offload: bool
    clip_grad_norm: float
    diagnostics: bool
    diagnostics_every: int
    diagnostics_dir: str | None

    @property
    def backends(self) -> str:
        """The choice of back ends to pass to `Compiler.runner`."""
        is_unasked = self.compiled_optimizer == self.compile_backend == AUTO
        return UNASKED if is_unasked else self.compile_backend

    @property
    def may_generate(self) -> bool:
        return bool(self.compiled_optimizer) and self.compile_backend != "inductor"

    def homes(self, device: torch.device, weights: int) -> Homes:
        """Where to keep the state of a parameter on `device` that has this many weights."""
        is_paged_out = self.is_paged and not self.card_has_room and weights >= LEAST_PAGED
        if self.offload_state or is_paged_out or device == CPU:
            return Homes(CPU)
        return Homes(device, (WEIGHT_AVERAGE.name,) if self.ema_decay and self.ema_offload else ())


class ShapePlan(NamedTuple):
    """How a group's tensors of one shape, type and device take this step."""

    recipe: Recipe
    placement: Placement
    numbers: Numbers


class GroupPlan:
    """One group's current settings, with a cache of the shape plans that follow from them."""

    def __init__(
        self, settings: Settings, execution: Execution, rule: Callable[[Any, Shape], Rule], *, is_dry: bool = False
    ) -> None:
        self.settings, self.execution, self.rule, self.is_dry = settings, execution, rule, is_dry
        self.shapes: dict[ShapeKey, ShapePlan] = {}
        self.numbers: dict[Any, Numbers] = {}

    @cached_property
    def dry(self) -> "GroupPlan":
        """The same plan with dry kernels, which measure a step without taking it."""
        return GroupPlan(self.settings, self.execution, self.rule, is_dry=True)

    def rule_for(self, shape: Shape, tags: Tags) -> Rule:
        return self.rule(self.settings.for_tensor(shape, tags), shape)


class ShapePlanner:
    """Works out a `ShapePlan` for each kind of tensor, and builds its kernels."""

    def __init__(self) -> None:
        self.compiler = Compiler()
        self._placements: dict[Placement, Placement] = {}
        self._runners: dict[Hashable, tuple[Runner | None, ...]] = {}
        self._rounds: dict[Hashable, tuple[GeneratedKernel, ...] | None] = {}
        self._told_of_host_steps = False
        self.attempts = 0

    def plan(self, key: ShapeKey, group: GroupPlan) -> ShapePlan:
        plan = group.shapes.get(key)
        if plan is None or (plan.placement.pinned and plan.placement.pinned.has_failed):
            plan = group.shapes[key] = self._work_out(key, group)
        return plan

    def _work_out(self, key: ShapeKey, group: GroupPlan) -> ShapePlan:
        shape, dtype, device, grad_dtype, shard, tags, is_usable = key
        execution, whole = group.execution, shard.shape if shard else shape
        rule = group.rule_for(whole, tags)
        recipe, values = fit_own_part(rule, whole, dtype, grad_dtype, shard, is_dry=group.is_dry)
        first = recipe.passes[0][0]

        def numbers_on(device: torch.device) -> Numbers:
            key = (first.number_names, values, working_dtype(dtype), device)
            return group.numbers.get(key) or group.numbers.setdefault(key, Numbers(*key))

        uncut = recipe.division.whole if recipe.division else recipe  # the same on every rank
        if recipe.is_gathered:
            note_once(_GATHERS)
        seen = uncut if recipe.is_gathered else recipe  # by the kernels
        size = math.prod(seen.shape)
        compiles = bool(execution.compiled_optimizer) and (recipe.divisible or size <= MOST_ELEMENTS)
        compiles = compiles and size > 0 and all(each.nbytes for each in seen.stored.values())
        in_place = is_usable and not recipe.is_gathered and len(recipe.passes) == 1 and size <= MOST_ELEMENTS
        in_place, rounds = in_place and compiles and execution.may_generate and first.traces, None
        if in_place and isinstance(first, ShardKernel):
            rounds = self._generated_rounds(recipe, first, numbers_on(device))
            in_place = rounds is not None
        homes, most, pinned = execution.homes(device, math.prod(whole)), MOST_ELEMENTS, None
        if homes != Homes(device):
            if in_place and not has_failed_to_pin(device):
                kernel = self.compiler.generated(first, numbers_on(device))
                pinned = pinned_memory(device, kernel.target) if kernel and isinstance(kernel.target, Card) else None
            in_place = pinned is not None
            if not in_place:
                most = min(most, _elements_within(execution.offload_budget_mb, uncut, homes))
                if most < (recipe.unit if recipe.divisible else shard.largest if shard else shape.numel()):
                    self._tell_of_host_steps(recipe, shard)
                    device, homes, most, compiles = CPU, Homes(CPU), MOST_ELEMENTS, False
        numbers = numbers_on(device)
        choice = (recipe, device, compiles and execution.backends)
        if choice not in self._runners:  # keyed by recipe, which hashes far faster than its kernels
            self._runners[choice] = tuple(
                self.compiler.runner(kernel, numbers, execution.backends) if compiles and kernel.traces else None
                for kernel, _ in recipe.passes
            )
        runners = self._runners[choice]
        is_generated = isinstance(runners[0], GeneratedKernel)
        on_cpu = _CPU_BATCH * (_CPU_BATCHES_IN_PAIRS if tags.is_paired else 1)
        batch = min(most, on_cpu if device == CPU else _DEVICE_BATCH)
        piece, budget = most if is_generated else batch, execution.offload_budget_mb
        placement = Placement(
            device, homes, runners, batch, piece, budget, in_place and is_generated, pinned, rounds or ()
        )
        return ShapePlan(recipe, self._placements.setdefault(placement, placement), numbers)

    def _generated_rounds(
        self, recipe: Recipe, kernel: ShardKernel, numbers: Numbers
    ) -> tuple[GeneratedKernel, ...] | None:
        if (key := (recipe, numbers.device)) not in self._rounds:
            built = [self.compiler.generated(each, numbers) for each in kernel.rounds]
            self._rounds[key] = tuple(filter(None, built)) if all(built) else None
        return self._rounds[key]

    def retry_building(self) -> None:
        """Retry builds that ran out of memory. Call it once a step, and replan whenever `attempts` has grown."""
        if self.compiler.is_due_to_retry():
            self._runners.clear()
            self._rounds.clear()
            self.attempts += 1

    def _tell_of_host_steps(self, recipe: Recipe, shard: Shard | None) -> None:
        if shard is not None:
            raise StepError(f"A shard of a {shard.shape} tensor has too much state for offload_budget_mb. Raise it.")
        if not self._told_of_host_steps:
            self._told_of_host_steps = True
            note(
                f"The state of a {recipe.shape} tensor is over half of offload_budget_mb, and its rule needs it whole. "
                "Such tensors step on the CPU, which is slow. A larger budget avoids that."
            )


def _elements_within(budget_mb: float, recipe: Recipe, homes: Homes) -> int:
    """How many weights' state fits one offload lane."""
    travelling = sum(each.nbytes for key, each in recipe.stored.items() if homes.of(key) == CPU)
    return lane_capacity(budget_mb, 2 * len(recipe.stored)) * math.prod(recipe.shape) // max(1, travelling)
