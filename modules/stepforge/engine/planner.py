"""Decides which parameters step together."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import eq
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepforge.engine.backends.generated.built import lies_plainly
from stepforge.engine.batch import Batch, BatchItem, Member, StackedBatch, State
from stepforge.engine.freed import require_storage
from stepforge.engine.multi_tensor import MultiTensorBatch, can_step_in_place, split_by_scratch
from stepforge.engine.numbers import Numbers
from stepforge.engine.plans import DTYPES, GroupPlan, ShapeKey, ShapePlanner
from stepforge.engine.state import CPU
from stepforge.errors import StepError
from stepforge.stages.tags import tags_of

_FEWEST_WORTH_STACKING = 4  # on a CPU, copying larger tensors costs more than calling for each


class Members(Protocol):
    members: list[Member]  # a new list whenever a parameter may have changed its place

    def member_of(self, param: Tensor) -> Member: ...


class BatchStep(NamedTuple):
    """A batch with all that its kernel needs for this step."""

    batch: Batch
    numbers: Numbers
    states: list[State]
    checked_at: int  # the count of `replacements` when the state was checked


class _StepPlan:
    """Batches, which hold for as long as the tensors, their signatures and the recipes stay as they are."""

    def __init__(self, places: Any, signatures: list[tuple[Any, ...]], batches: list[Batch]) -> None:
        self.places, self.signatures, self.batches = places, signatures, batches
        self.group_plans: Sequence[GroupPlan] = ()  # what `numbers` come from
        self.numbers: list[Numbers] = []


class Planner:
    """Batches depend only on the tensors and settings of this step, so a resumed run forms the same ones."""

    def __init__(self, index: Members, skip_counter: Callable[[torch.device, int], Tensor]) -> None:
        self.shapes = ShapePlanner()
        self._index, self._skip_counter = index, skip_counter
        self._listed = index.members
        self._plans: dict[Hashable, _StepPlan] = {}

    def plan(
        self,
        groups: Sequence[Sequence[Tensor]],
        group_plans: Sequence[GroupPlan],
        state: Mapping[Tensor, State],
        *,
        rehearsal: bool = False,
    ) -> list[BatchStep]:
        """Jobs for each group's parameters, which all have gradients, with their state made ready."""
        params = [param for group in groups for param in group]
        places = (list(map(len, groups)), list(map(id, params)), list(map(Tensor.data_ptr, params)))
        plan = self._current("rehearsal" if rehearsal else "step", places, params, groups, group_plans)
        return [_batch_step(batch, numbers, state) for batch, numbers in zip(plan.batches, plan.numbers, strict=True)]

    def plan_single(self, param: Tensor, group_plan: GroupPlan, state: Mapping[Tensor, State]) -> BatchStep:
        params = (param,)
        plan = self._current(id(param), None, params, (params,), (group_plan,))
        return _batch_step(plan.batches[0], plan.numbers[0], state)

    @property
    def table_bytes(self) -> int:
        batches = [
            batch for plan in self._plans.values() for batch in plan.batches if isinstance(batch, MultiTensorBatch)
        ]
        return sum(batch.table_bytes for batch in batches)

    def _current(
        self,
        name: Hashable,
        places: Any,
        params: Sequence[Tensor],
        groups: Sequence[Sequence[Tensor]],
        group_plans: Sequence[GroupPlan],
    ) -> _StepPlan:
        if self._listed is not self._index.members:
            self._listed, self._plans = self._index.members, {}
        plan = self._plans.get(name)
        if not (
            plan is not None
            and plan.places == places
            and all(map(eq, map(_signature, params), plan.signatures))
            and (plan.group_plans == group_plans or self._renumber(plan, group_plans))
        ):
            batches = list(self._form(groups, group_plans, in_place=name != "rehearsal"))
            plan = self._plans[name] = _StepPlan(places, list(map(_signature, params)), batches)
            self._renumber(plan, group_plans)
        return plan

    def _renumber(self, plan: _StepPlan, group_plans: Sequence[GroupPlan]) -> bool:
        """Take the numbers of new group plans, unless those need other batches."""
        numbers = []
        for batch in plan.batches:
            sets = []
            for (group, shape_key), item in batch.kinds.items():
                shape = self.shapes.plan(shape_key, group_plans[group])
                if shape.recipe is not item.recipe or shape.placement is not item.placement:
                    return False
                if group_plans[group].execution.noise_seed != item.seed:
                    return False
                sets.append(shape.numbers)
            numbers.append(Numbers.joined(sets))
        plan.group_plans, plan.numbers = group_plans, numbers
        return True

    def _form(
        self, groups: Sequence[Sequence[Tensor]], group_plans: Sequence[GroupPlan], *, in_place: bool
    ) -> Iterator[Batch]:
        items = [
            self._item(member, group, group_plans[group])
            for group, params in enumerate(groups)
            for member in map(self._index.member_of, dict.fromkeys(params))  # a tied weight may be listed twice
            if member.owner.numel()
        ]
        # Parameters that share memory go alone and in order, or one's update would overwrite the other's.
        sharers = _sharing_memory([item.member for item in items])
        alike: dict[tuple[bool, Hashable], list[BatchItem]] = defaultdict(list)
        for place, item in enumerate(items):
            grad: Any = item.member.param.grad
            is_in_place = in_place and can_step_in_place(item)
            kind = item.placement.runners[0] if is_in_place else (item.kind, grad.device)
            alike[is_in_place, place if place in sharers else kind].append(item)
        for (is_in_place, _), together in alike.items():
            skips = self._skip_counter(together[0].placement.device, len(self._index.members))
            if is_in_place:
                yield from (MultiTensorBatch(spec, skips) for spec in split_by_scratch(together))
            else:
                size = _batch_size(together)
                yield from (
                    StackedBatch(together[start : start + size], skips) for start in range(0, len(together), size)
                )

    def _item(self, member: Member, group: int, group_plan: GroupPlan) -> BatchItem:
        param, grad = member.param, _checked_gradient(member)
        shape_key: ShapeKey = (param.shape, param.dtype, param.device, grad.dtype, member.shard, tags_of(member.owner))
        shape = self.shapes.plan(shape_key, group_plan)
        return BatchItem(member, (group, shape_key), shape.recipe, shape.placement, group_plan.execution.noise_seed)


def _batch_step(batch: Batch, numbers: Numbers, state: Mapping[Tensor, State]) -> BatchStep:
    states = [state[param] for param in batch.params]
    return BatchStep(batch, numbers, states, batch.follow(states))


def _signature(p: Tensor) -> tuple[Any, ...]:
    """All that a batch assumes of a parameter and its gradient."""
    grad: Any = p.grad
    if grad.layout is not torch.strided:
        return ()
    return p.shape, p.dtype, p.device, grad.shape, grad.dtype, grad.device, lies_plainly(p) and lies_plainly(grad)


def _checked_gradient(member: Member) -> Tensor:
    """The gradient, if this is a kind of tensor that can be stepped."""
    param, grad, label = member.param, member.param.grad, member.label
    assert grad is not None
    if type(param.data) is not Tensor:
        raise StepError(f"{label} is a {type(param.data).__name__}, which cannot be trained. Keep it frozen.")
    if grad.layout is not torch.strided:
        raise StepError(f"{label} has a sparse gradient. Make it dense, as with nn.Embedding(sparse=False).")
    if param.dtype not in DTYPES or grad.dtype not in DTYPES:
        cure = " Train torch.view_as_real of it instead." if param.is_complex() else ""
        raise StepError(f"{label} is {param.dtype}. Only fp64, fp32, bf16 and fp16 can be trained.{cure}")
    if grad.shape != param.shape:
        raise StepError(f"{label} has a gradient of shape {tuple(grad.shape)}.")
    require_storage(label, {"weight": param, "grad": grad})
    return grad


def _sharing_memory(members: Sequence[Member]) -> set[int]:
    """The places of those whose span of memory meets another's. Ranks could not agree on that for shards."""
    spans: dict[torch.device, list[tuple[int, int, int]]] = defaultdict(list)
    for place, member in enumerate(members):
        if member.shard is None:
            param = member.param
            reach = 1 + sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
            spans[param.device].append((param.data_ptr(), param.data_ptr() + reach * param.element_size(), place))
    sharers: set[int] = set()
    for on_device in spans.values():
        furthest, owner = 0, 0
        for start, stop, place in sorted(on_device):
            if start < furthest:
                sharers |= {place, owner}
            furthest, owner = max((furthest, owner), (stop, place))
    return sharers


def _batch_size(items: Sequence[BatchItem]) -> int:
    """Batches of about equal size. Where ranks take a matrix each, a batch has enough for all of them."""
    shard, recipe, placement = items[0].member.shard, items[0].recipe, items[0].placement
    most = max(1, placement.batch_elements // (shard.largest if shard else math.prod(recipe.shape)))
    if shard is not None and len(recipe.passes) > 1 and not placement.offloads:
        return -(-most // shard.world) * shard.world
    if shard is None and len(recipe.passes) == 1 and placement.device == CPU and most < _FEWEST_WORTH_STACKING:
        return 1
    return math.ceil(len(items) / math.ceil(len(items) / most))
