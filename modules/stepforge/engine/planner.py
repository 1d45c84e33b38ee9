"""Groups the parameters of a step into batches."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepforge.engine.batch import Batch, BatchItem, Cohort, Member, StackedBatch, State, shape_key_of
from stepforge.engine.cohorts import in_cohorts
from stepforge.engine.in_place import InPlaceBatch, can_wait
from stepforge.engine.multi_tensor import in_place_batches
from stepforge.engine.numbers import Numbers
from stepforge.engine.pinned import PinningError
from stepforge.engine.plans import GroupPlan, ShapeKey, ShapePlanner
from stepforge.engine.state import CPU
from stepforge.engine.step_plan import StepPlan, reach_of, sharing_memory
from stepforge.engine.untouched import exposures
from stepforge.errors import StepError
from stepforge.stages.tags import Tags

_FEWEST_WORTH_STACKING = 4  # on a CPU, copying larger tensors costs more than calling for each
_MOST_ATTEMPTS = 10  # the old plan, a new one, and another for each card that runs out of pinned memory

STEP, REHEARSAL, HELD = "step", "rehearsal", "held"  # the names of plans that are cached apart


class Members(Protocol):
    """The optimizer's index of its parameters."""

    members: list[Member]  # replaced by a new list whenever a parameter's index or partner may have changed

    def member_of(self, param: Tensor) -> Member: ...


class Parameters(Protocol):
    """What the optimizer knows of its parameters."""

    takes_pairs: bool

    @property
    def index(self) -> Members: ...
    def tags_of(self, param: Tensor) -> Tags: ...
    def stepped_partner_of(self, param: Tensor) -> Tensor | None: ...
    def plan_for(self, param: Tensor) -> GroupPlan: ...


class BatchStep(NamedTuple):
    """A batch with all that its kernel needs for this step."""

    batch: Batch
    numbers: Numbers
    state: Mapping[Tensor, State]
    followed: Any  # the result of `batch.follow`
    checked_at: int  # the count of `exposures` at that time


class Planner:
    """Forms the batches of a step, and reuses them for as long as they fit.

    Stacked batches depend only on this step's tensors and settings, so a resumed run forms the same ones. The result of
    a step in place does not depend on its batch.
    """

    def __init__(self, parameters: Parameters, skip_counter: Callable[[torch.device, int], Tensor]) -> None:
        self.shapes = ShapePlanner()
        self._parameters, self._index, self._skip_counter = parameters, parameters.index, skip_counter
        self._listed = self._index.members
        self._plans: dict[Hashable, StepPlan] = {}

    def plan(
        self,
        groups: Sequence[Sequence[Tensor]],
        group_plans: Sequence[GroupPlan],
        state: Mapping[Tensor, State],
        name: Hashable = STEP,
    ) -> list[BatchStep]:
        """The batches for these parameters, which all have gradients, with their state prepared.

        A LoRA's factor whose partner is not among them gets that partner in an idle batch.
        """
        if self._listed is not self._index.members:
            self._listed, self._plans = self._index.members, {}
        in_place, due = name != REHEARSAL, len(groups)
        if self._parameters.takes_pairs and (idle := self._idle_partners(groups)):
            groups, group_plans, name = [*groups, *idle.values()], [*group_plans, *idle], (name, due)
        plan = self._plans.get(name)
        for _ in range(_MOST_ATTEMPTS):
            with suppress(PinningError):
                if plan and (batch_steps := self._followed(plan, groups, group_plans, state)) is not None:
                    return batch_steps
            plan = self._plans[name] = self._form(groups, group_plans, state, plan, due, in_place=in_place)
        raise StepError("The parameters kept changing while their step was planned. Does another thread edit them?")

    def plan_single(self, param: Tensor, group_plan: GroupPlan, state: Mapping[Tensor, State]) -> BatchStep:
        """The batch for one parameter that has no partner, as a gradient hook needs it."""
        return self.plan(((param,),), (group_plan,), state, id(param))[0]

    @property
    def table_bytes(self) -> int:
        return sum(batch.table_bytes for plan in self._plans.values() for batch in plan.in_place)

    def _idle_partners(self, groups: Sequence[Sequence[Tensor]]) -> dict[GroupPlan, list[Tensor]]:
        due = {id(param): param for param in chain(*groups)}
        idle: dict[GroupPlan, list[Tensor]] = {}
        for partner in map(self._parameters.stepped_partner_of, due.values()):
            if partner is not None and id(partner) not in due:
                idle.setdefault(self._parameters.plan_for(partner), []).append(partner)
        return idle

    def _followed(
        self,
        plan: StepPlan,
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

    def _renumber(self, plan: StepPlan, group_plans: Sequence[GroupPlan]) -> bool:
        """Update the plan's hyperparameters from new group plans. False if those need other batches."""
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
        plan.group_plans, plan.numbers = (), numbers  # so a Ctrl-C cannot pair old plans with new numbers
        plan.group_plans = group_plans
        return True

    def _form(
        self,
        groups: Sequence[Sequence[Tensor]],
        group_plans: Sequence[GroupPlan],
        state: Mapping[Tensor, State],
        earlier: StepPlan | None,
        due_groups: int,
        *,
        in_place: bool,
    ) -> StepPlan:
        # A tied weight may be listed twice.
        members = [list(map(self._index.member_of, dict.fromkeys(params))) for params in groups]
        items = [
            self._item(member, group, self._key(member, in_place=in_place), group_plans[group])
            if group < due_groups
            else self._idle_item(member, group, group_plans[group])
            for group, own in enumerate(members)
            for member in own
            if member.owner.numel()
        ]
        due = list(chain(*members))
        params = [member.param for member in due]
        sharers = sharing_memory(params, list(map(reach_of, due)))
        # Keep the rows of parameters without a gradient. Under module dropout they will soon have one again.
        ids = set(map(id, params))
        for member, (group, key), *_ in chain(*(batch.items for batch in earlier.in_place)) if earlier else ():
            if id(member.param) not in ids and group < len(groups) and key.would_suit(member.param):
                item = self._item(member, group, key, group_plans[group])
                if item.placement.steps_in_place and can_wait(item, state.get(member.param)):
                    items.append(item)
                    members[group].append(member)
        return StepPlan(members, list(self._batches(items, sharers)), sharers)

    def _batches(self, items: Sequence[BatchItem], sharers: set[int]) -> Iterator[Batch]:
        """The batches of a cohort follow each other."""
        partner_of = self._parameters.stepped_partner_of
        yield from self._alike_batches([item for item in items if not item.kind[1].tags.is_paired], sharers)
        for together in in_cohorts([item for item in items if item.kind[1].tags.is_paired], partner_of):
            batches = list(self._alike_batches(together, sharers))
            cohort = Cohort(batches, partner_of)
            for batch in batches:
                batch.cohort = cohort
            yield from batches

    def _alike_batches(self, items: Sequence[BatchItem], sharers: set[int]) -> Iterator[Batch]:
        """Parameters that share memory each get a batch, in order, or one's update would overwrite the other's."""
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

    def _key(self, member: Member, *, in_place: bool) -> ShapeKey:
        return shape_key_of(member, self._parameters.tags_of(member.owner), in_place=in_place)

    def _idle_item(self, member: Member, group: int, group_plan: GroupPlan) -> BatchItem:
        key = ShapeKey.without_gradient(member.param, member.shard, self._parameters.tags_of(member.owner))
        return self._item(member, group, key, group_plan)._replace(is_idle=True)

    def _item(self, member: Member, group: int, shape_key: ShapeKey, group_plan: GroupPlan) -> BatchItem:
        shape = self.shapes.plan(shape_key, group_plan)
        return BatchItem(member, (group, shape_key), shape.recipe, shape.placement, group_plan.execution.noise_seed)


def _batch_size(items: Sequence[BatchItem]) -> int:
    """A size that gives about equal batches. Where each rank multiplies whole matrices, all ranks get some."""
    shard, recipe, placement = items[0].member.shard, items[0].recipe, items[0].placement
    size = shard.largest if shard and not recipe.is_gathered else items[0].member.owner.numel()
    most = max(1, placement.batch_elements // size)
    if shard is not None and len(recipe.passes) > 1 and not (placement.offloads or recipe.is_gathered):
        return -(-most // shard.world) * shard.world
    if shard is None and len(recipe.passes) == 1 and placement.device == CPU and most < _FEWEST_WORTH_STACKING:
        return 1
    return math.ceil(len(items) / math.ceil(len(items) / most))
