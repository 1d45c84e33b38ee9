"""Decides which parameters step together, where, and in pieces of what size."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.engine.batch import Batch, Member, Placement, State, unstack
from stepforge.engine.compiler import Compiler
from stepforge.engine.kernel import working_dtype
from stepforge.engine.numbers import Numbers
from stepforge.engine.offload import lane_capacity
from stepforge.engine.recipe import Recipe, fit
from stepforge.engine.shards import Shard
from stepforge.errors import StepError
from stepforge.notices import note
from stepforge.rules.rule import Rule
from stepforge.rules.stage import Settings, Shape

CPU = torch.device("cpu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# Elements in a batch. Eager temporaries should fit a CPU's cache, and stay under 128 MB on an accelerator, where
# each batch costs launches. A compiled batch needs only the buffers that gather its weights and gradients.
_EAGER_CPU_BATCH = 2**19
_COMPILED_CPU_BATCH = 2**21
_EAGER_DEVICE_BATCH = 3 * 2**20
_COMPILED_DEVICE_BATCH = 2**23
_LARGEST_COMPILED = 2**30  # graphs index with 32 bits

Traits = tuple[torch.Size, torch.dtype, torch.device, torch.dtype, Shard | None]  # the second dtype is the gradient's


class Task(NamedTuple):
    """How tensors with the same traits take this step."""

    recipe: Recipe
    placement: Placement
    numbers: Numbers


class Job(NamedTuple):
    batch: Batch
    numbers: Numbers
    first_state: State


class Orders:
    """One group's settings as they stand, and the tasks worked out from them so far."""

    def __init__(self, settings: Settings, rule: Callable[[Settings, Shape], Rule]) -> None:
        self.settings, self.rule = settings, rule
        self.tasks: dict[Traits, Task] = {}
        self.numbers: dict[Any, Numbers] = {}


@dataclass
class _Plan:
    signature: list[Any]
    batches: list[tuple[Traits, Batch]]
    seed: int


class Planner:
    """Batches depend only on the tensors and settings of this step, so a resumed run forms the same ones."""

    def __init__(self, member_of: Callable[[Tensor], Member]) -> None:
        self.compiler = Compiler()
        self._member_of = member_of
        self._plans: dict[int, _Plan] = {}
        self._singles: dict[int, tuple[Batch, int]] = {}
        self._placements: dict[Placement, Placement] = {}
        self._told_of_host_steps = False

    def plan_group(
        self, group_index: int, params: Sequence[Tensor], orders: Orders, state: Mapping[Tensor, State]
    ) -> list[Job]:
        """Jobs for parameters that all have gradients, with their state made ready."""
        signature = [
            (id(p), p.data_ptr(), p.shape, p.dtype, p.device, (grad := p.grad).dtype, grad.layout)  # type: ignore[union-attr]
            for p in params
        ]
        plan = self._plans.get(group_index)
        if plan is None or plan.signature != signature or not self._still_holds(plan, orders):
            plan = self._plans[group_index] = _Plan(
                signature, self._form_batches(params, orders, plan, state), orders.settings["noise_seed"]
            )
        jobs = []
        for traits, batch in plan.batches:
            states = [state[p] for p in batch.params]
            if not batch.is_current(states):
                batch.adopt(states)
            jobs.append(Job(batch, orders.tasks[traits].numbers, states[0]))
        return jobs

    def plan_single(self, param: Tensor, orders: Orders, state: Mapping[Tensor, State]) -> Job:
        grad: Any = param.grad
        traits = (param.shape, param.dtype, param.device, grad.dtype, self._member_of(param).shard)
        task = orders.tasks.get(traits)
        if task is None or grad.layout is not torch.strided or grad.shape != traits[0]:
            self._check(param)
            task = self._task(traits, orders)
        batch, seed = self._singles.get(id(param), (None, None))
        if batch is None or not _serves(batch, task) or seed != orders.settings["noise_seed"]:
            seed = orders.settings["noise_seed"]
            batch = Batch([self._member_of(param)], task.recipe, task.placement, seed)
            self._singles[id(param)] = (batch, seed)
        states = (state[param],)
        if not batch.is_current(states):
            batch.adopt(states)
        return Job(batch, task.numbers, states[0])

    def _still_holds(self, plan: _Plan, orders: Orders) -> bool:
        return plan.seed == orders.settings["noise_seed"] and all(
            _serves(batch, self._task(traits, orders)) for traits, batch in plan.batches
        )

    def _form_batches(
        self, params: Sequence[Tensor], orders: Orders, old: _Plan | None, state: Mapping[Tensor, State]
    ) -> list[tuple[Traits, Batch]]:
        members = {id(param): self._member_of(param) for param in params}
        params = [member.param for member in members.values() if member.owner.numel()]
        # Parameters that share memory go alone: gathered together, one's update would overwrite the other's.
        sharers = Counter(param.data_ptr() for param in params)
        alike: dict[tuple[Traits, int], list[Tensor]] = defaultdict(list)
        for param in params:
            shard = members[id(param)].shard
            traits = (param.shape, param.dtype, param.device, self._check(param).dtype, shard)
            alike[traits, id(param) if shard is None and sharers[param.data_ptr()] > 1 else 0].append(param)

        seed = orders.settings["noise_seed"]
        previous = {tuple(map(id, batch.params)): batch for _, batch in old.batches} if old else {}
        batches = []
        for (traits, _), tensors in alike.items():
            task = self._task(traits, orders)
            size = _batch_size(len(tensors), task, traits[-1])
            for start in range(0, len(tensors), size):
                together = tensors[start : start + size]
                key = tuple(map(id, together))
                if old and old.seed == seed and key in previous and _serves(previous[key], task):
                    batches.append((traits, previous.pop(key)))
                else:
                    batches.append((traits, Batch([members[each] for each in key], task.recipe, task.placement, seed)))

        stacked = {id(param) for _, batch in batches if len(batch.params) > 1 for param in batch.params}
        for dissolved in previous.values():
            for param in dissolved.params:
                if id(param) not in stacked and param in state:
                    unstack(state[param])
        return batches

    def _check(self, param: Tensor) -> Tensor:
        """The gradient, if this is a kind of tensor that can be stepped."""
        grad, label = param.grad, self._member_of(param).label
        assert grad is not None
        if grad.layout is not torch.strided:
            raise StepError(f"{label} has a sparse gradient. Make it dense, as with nn.Embedding(sparse=False).")
        if param.dtype not in DTYPES or grad.dtype not in DTYPES:
            cure = " Train torch.view_as_real of it instead." if param.is_complex() else ""
            raise StepError(f"{label} is {param.dtype}. Only fp64, fp32, bf16 and fp16 can be trained.{cure}")
        if grad.shape != param.shape:
            raise StepError(f"{label} has a gradient of shape {tuple(grad.shape)}.")
        return grad

    def _task(self, traits: Traits, orders: Orders) -> Task:
        if traits in orders.tasks:
            return orders.tasks[traits]
        shape, dtype, device, grad_dtype, shard = traits
        settings, whole = orders.settings, shard.shape if shard else shape
        recipe, values = fit(orders.rule(for_shard(settings, shard), whole), whole, dtype, grad_dtype, shard)
        home, most, compiles = device, _LARGEST_COMPILED, settings["compiled_optimizer"]
        if settings["offload_state"] and device != CPU:
            sized = fit(orders.rule(settings, whole), whole, dtype, grad_dtype)[0]  # the same on every rank
            home, most = CPU, _elements_within(settings["offload_budget_mb"], sized)
            if most < (recipe.unit if recipe.divisible else shard.largest if shard else shape.numel()):
                self._tell_of_host_steps(recipe, shard)
                device, most, compiles = CPU, _LARGEST_COMPILED, False
        key = (recipe.passes[0][0].number_names, values, working_dtype(dtype), device)
        numbers = orders.numbers.get(key) or orders.numbers.setdefault(key, Numbers(*key))
        compiles = compiles and (recipe.divisible or shape.numel() <= _LARGEST_COMPILED)
        compiles = compiles and shape.numel() > 0 and all(each.nbytes for each in recipe.stored.values())
        runners = tuple(
            # A sum over a whole sharded tensor is a collective call, which has no place in a graph.
            self.compiler.runner(kernel, numbers)
            if compiles and kernel.compiles and (shard is None or all(stage.elementwise for stage in kernel.stages))
            else None
            for kernel, _ in recipe.passes
        )
        batch = piece = _EAGER_CPU_BATCH if device == CPU else _EAGER_DEVICE_BATCH
        compiled_batch = _COMPILED_CPU_BATCH if device == CPU else _COMPILED_DEVICE_BATCH
        if runners[0] is not None:  # a block's peak makes a compiled kernel keep its values in between
            piece = _LARGEST_COMPILED if recipe.passes[0][0].flat else compiled_batch
        # Ranks must form the same batches, even if compiling failed on one of them.
        if settings["compiled_optimizer"] if shard else runners[0] is not None:
            batch = compiled_batch
        placement = Placement(device, home, runners, min(batch, most), min(piece, most))
        task = orders.tasks[traits] = Task(recipe, self._placements.setdefault(placement, placement), numbers)
        return task

    def _tell_of_host_steps(self, recipe: Recipe, shard: Shard | None) -> None:
        if shard is not None:
            raise StepError(f"A shard of a {shard.shape} tensor has too much state for offload_budget_mb. Raise it.")
        if not self._told_of_host_steps:
            self._told_of_host_steps = True
            note(
                f"The state of a {recipe.shape} tensor is over half of offload_budget_mb, and its rule needs it whole. "
                "Such tensors step on the CPU, which is slow. A larger budget avoids that."
            )


def for_shard(settings: Settings, shard: Shard | None) -> Settings:
    return settings if shard is None else {**settings, "shard_start": shard.start}


def _batch_size(count: int, task: Task, shard: Shard | None) -> int:
    """Batches of about equal size. Where ranks take a matrix each, a batch has enough for all of them."""
    placement = task.placement
    most = max(1, placement.batch_elements // (shard.largest if shard else math.prod(task.recipe.shape)))
    if shard is not None and len(task.recipe.passes) > 1 and placement.home == placement.device:
        return -(-most // shard.world) * shard.world
    return math.ceil(count / math.ceil(count / most))


def _serves(batch: Batch, task: Task) -> bool:
    return batch.recipe is task.recipe and batch.placement is task.placement


def _elements_within(budget_mb: float, recipe: Recipe) -> int:
    """How many weights' state fits one offload lane."""
    return lane_capacity(budget_mb, 2 * len(recipe.stored)) * math.prod(recipe.shape) // recipe.state_bytes
