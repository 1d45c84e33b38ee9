"""Decides which parameters step together."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import add, eq, lt
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepforge.engine.backends.generated.built import lies_plainly
from stepforge.engine.batch import Batch, BatchItem, Member, StackedBatch, State, are_same, shape_key_of
from stepforge.engine.freed import require_storage
from stepforge.engine.in_place import InPlaceBatch, can_wait
from stepforge.engine.multi_tensor import in_place_batches
from stepforge.engine.numbers import Numbers
from stepforge.engine.pinned import PinningError
from stepforge.engine.plans import GroupPlan, ShapeKey, ShapePlanner
from stepforge.engine.state import CPU
from stepforge.engine.untouched import exposures
from stepforge.errors import StepError

_FEWEST_WORTH_STACKING = 4  # on a CPU, copying larger tensors costs more than calling for each
_MOST_ATTEMPTS = 10  # the old plan, a new one, and another for each card that runs out of pinned memory

STEP, REHEARSAL, HELD = "step", "rehearsal", "held"  # each has batches of its own


class Members(Protocol):
    members: list[Member]  # a new list whenever a parameter may have changed its place

    def member_of(self, param: Tensor) -> Member: ...


class BatchStep(NamedTuple):
    """A batch with all that its kernel needs for this step."""

    batch: Batch
    numbers: Numbers
    state: Mapping[Tensor, State]
    followed: Any  # what `batch.follow` gave
    checked_at: int  # the count of `exposures` at that time


class _StepPlan:
    """Batches for some groups' parameters. Those that step in place may come and go, and may move in memory."""

    def __init__(self, groups: Sequence[Sequence[Member]], batches: list[Batch], sharers: set[int]) -> None:
        self.batches = batches
        self.in_place = [batch for batch in batches if isinstance(batch, InPlaceBatch)]
        self.group_plans: Sequence[GroupPlan] = ()  # what `numbers` come from
        self.numbers: list[Numbers] = []
        self._groups = [{id(member.param) for member in group} for group in groups]
        with_rows = {id(param) for batch in self.in_place for param in batch.params}
        self._others = [member for member in chain(*groups) if id(member.param) not in with_rows]
        self._signatures = list(map(_signature, self._others))
        self._reaches = {id(member.param): _reach(member) for member in chain(*groups)}
        self._sharers = sharers
        self._due: list[list[Tensor]] | None = None
        self._addresses: list[int] = []  # of the others
        self._moves: list[int] | None = None  # each batch's count, when the sharers were last looked for

    def takes(self, groups: Sequence[Sequence[Tensor]]) -> bool:
        """Make these parameters the ones that are due, unless that needs other batches."""
        is_as_before = self._due is not None and len(groups) == len(self._due) and all(map(are_same, groups, self._due))
        if not (is_as_before or self._choose(groups)):
            return False
        if not all(map(eq, map(_signature, self._others), self._signatures)):
            return False
        addresses = [member.param.data_ptr() for member in self._others]
        if addresses != self._addresses:
            for member in self._others:
                require_storage(member.label, {"weight": member.param})
            self._moves, self._addresses = None, addresses
        return True

    def shares_as_planned(self, groups: Sequence[Sequence[Tensor]]) -> bool:
        """Whether the same weights share memory as before. Ask after the batches have followed their tensors."""
        moves = [batch.weight_moves for batch in self.in_place]
        if moves != self._moves:
            params = list(chain(*groups))
            reaches = list(map(self._reaches.__getitem__, map(id, params)))
            if _sharing_memory(params, reaches) != self._sharers:
                return False
            self._moves = moves
        return True

    def _choose(self, groups: Sequence[Sequence[Tensor]]) -> bool:
        due = [set(map(id, group)) for group in groups]
        if len(due) != len(self._groups) or not all(map(set.issuperset, self._groups, due)):
            return False
        ids = set[int]().union(*due)
        if not all(id(member.param) in ids for member in self._others):
            return False
        self._due = self._moves = None
        for batch in self.in_place:
            batch.choose(ids)
        self._due = list(map(list, groups))
        return True


class Planner:
    """Stacked batches depend only on the tensors and settings of this step, so a resumed run forms the same ones.

    What a tensor gives in place does not depend on its batch.
    """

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
        name: Hashable = STEP,
    ) -> list[BatchStep]:
        """Jobs for each group's parameters, which all have gradients, with their state made ready."""
        if self._listed is not self._index.members:
            self._listed, self._plans = self._index.members, {}
        plan = self._plans.get(name)
        for _ in range(_MOST_ATTEMPTS):
            with suppress(PinningError):
                if plan and (batch_steps := self._followed(plan, groups, group_plans, state)) is not None:
                    return batch_steps
            plan = self._plans[name] = self._form(groups, group_plans, state, plan, in_place=name != REHEARSAL)
        raise StepError("The parameters kept changing while their step was planned. Does another thread edit them?")

    def plan_single(self, param: Tensor, group_plan: GroupPlan, state: Mapping[Tensor, State]) -> BatchStep:
        return self.plan(((param,),), (group_plan,), state, id(param))[0]

    @property
    def table_bytes(self) -> int:
        return sum(batch.table_bytes for plan in self._plans.values() for batch in plan.in_place)

    def _followed(
        self,
        plan: _StepPlan,
        groups: Sequence[Sequence[Tensor]],
        group_plans: Sequence[GroupPlan],
        state: Mapping[Tensor, State],
    ) -> list[BatchStep] | None:
        if not (plan.takes(groups) and self._renumber(plan, group_plans)):
            return None
        batch_steps = []
        for batch, numbers in zip(plan.batches, plan.numbers, strict=True):
            if not isinstance(batch, InPlaceBatch) or batch.due_params:
                if (followed := batch.follow(state)) is None:
                    return None
                batch_steps.append(BatchStep(batch, numbers, state, followed, exposures()))
        return batch_steps if plan.shares_as_planned(groups) else None

    def _renumber(self, plan: _StepPlan, group_plans: Sequence[GroupPlan]) -> bool:
        """Take the numbers of new group plans, unless those need other batches."""
        if plan.group_plans == group_plans:
            return True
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
        plan.group_plans, plan.numbers = (), numbers
        plan.group_plans = group_plans
        return True

    def _form(
        self,
        groups: Sequence[Sequence[Tensor]],
        group_plans: Sequence[GroupPlan],
        state: Mapping[Tensor, State],
        earlier: _StepPlan | None,
        *,
        in_place: bool,
    ) -> _StepPlan:
        # A tied weight may be listed twice.
        members = [list(map(self._index.member_of, dict.fromkeys(params))) for params in groups]
        items = [
            self._item(member, group, shape_key_of(member, in_place=in_place), group_plans[group])
            for group, own in enumerate(members)
            for member in own
            if member.owner.numel()
        ]
        due = list(chain(*members))
        params = [member.param for member in due]
        sharers = _sharing_memory(params, list(map(_reach, due)))
        # Under module dropout, those that have no gradient now will have one soon.
        ids = set(map(id, params))
        for member, (group, key), *_ in chain(*(batch.items for batch in earlier.in_place)) if earlier else ():
            if id(member.param) not in ids and group < len(groups) and key.would_suit(member.param):
                item = self._item(member, group, key, group_plans[group])
                if item.placement.steps_in_place and can_wait(item, state.get(member.param)):
                    items.append(item)
                    members[group].append(member)
        return _StepPlan(members, list(self._batches(items, sharers)), sharers)

    def _batches(self, items: Sequence[BatchItem], sharers: set[int]) -> Iterator[Batch]:
        """Parameters that share memory go alone and in order, or one's update would overwrite the other's."""
        alike: dict[Hashable, list[BatchItem]] = defaultdict(list)
        for item in items:
            param, placement = item.member.param, item.placement
            if id(param) in sharers:
                alike[id(param)].append(item)
            elif placement.steps_in_place:
                alike[placement.runners[0], placement.homes].append(item)
            else:
                alike[item.kind, getattr(param.grad, "device", None)].append(item)
        for together in alike.values():
            skips = self._skip_counter(together[0].placement.device, len(self._index.members))
            if together[0].placement.steps_in_place:
                yield from in_place_batches(together, skips)
            else:
                size = _batch_size(together)
                yield from (
                    StackedBatch(together[start : start + size], skips) for start in range(0, len(together), size)
                )

    def _item(self, member: Member, group: int, shape_key: ShapeKey, group_plan: GroupPlan) -> BatchItem:
        shape = self.shapes.plan(shape_key, group_plan)
        return BatchItem(member, (group, shape_key), shape.recipe, shape.placement, group_plan.execution.noise_seed)


def _signature(member: Member) -> tuple[Any, ...]:
    """All that a stacked batch assumes of a parameter and its gradient."""
    p = member.param
    grad: Any = p.grad
    if grad.layout is not torch.strided:
        return ()
    is_plain = lies_plainly(p) and lies_plainly(grad)
    return p.shape, p.stride(), p.dtype, p.device, grad.shape, grad.dtype, grad.device, is_plain


def _reach(member: Member) -> int:
    """The bytes from its first element to the end of its last. 0 for a shard, as ranks could not agree on sharing."""
    param = member.param
    if member.shard is not None or not param.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
    return (1 + last) * param.element_size()


def _sharing_memory(params: Sequence[Tensor], reaches: Sequence[int]) -> set[int]:
    """The ids of those whose span of memory meets another's."""
    addresses = list(map(Tensor.data_ptr, params))
    if not any(map(lt, sorted(addresses)[1:], sorted(map(add, addresses, reaches)))):  # far quicker, and the usual case
        return set()
    spans: dict[torch.device, set[tuple[int, int, int]]] = defaultdict(set)
    for param, address, reach in zip(params, addresses, reaches, strict=True):
        if reach:
            spans[param.device].add((address, address + reach, id(param)))
    sharers: set[int] = set()
    for on_device in spans.values():
        furthest, owner = 0, 0
        for start, stop, own in sorted(on_device):
            if start < furthest:
                sharers |= {own, owner}
            furthest, owner = max((furthest, owner), (stop, own))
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
