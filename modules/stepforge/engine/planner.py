"""Decides which parameters step together."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import eq
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from stepforge.engine.fleet import Fleet, can_sail, split_by_scratch
from stepforge.engine.generated.built import lies_plainly
from stepforge.engine.numbers import Numbers
from stepforge.engine.party import Batch, Member, Party, Seat, State
from stepforge.engine.tasks import CPU, DTYPES, Foreman, Orders, Traits
from stepforge.errors import StepError

_FEWEST_WORTH_STACKING = 4  # on a CPU, copying larger tensors costs more than calling for each


class Listing(Protocol):
    members: list[Member]  # a new list whenever a parameter may have changed its place

    def member_of(self, param: Tensor) -> Member: ...


class Job(NamedTuple):
    party: Party
    numbers: Numbers
    states: list[State]


class _Plan:
    """Parties, which hold for as long as the tensors, their signatures and the recipes stay as they are."""

    def __init__(self, places: Any, signatures: list[tuple[Any, ...]], parties: list[Party]) -> None:
        self.places, self.signatures, self.parties = places, signatures, parties
        self.orders: Sequence[Orders] = ()  # what `numbers` come from
        self.numbers: list[Numbers] = []


class Planner:
    """Parties depend only on the tensors and settings of this step, so a resumed run forms the same ones."""

    def __init__(self, listing: Listing, skip_counter: Callable[[torch.device, int], Tensor]) -> None:
        self.foreman = Foreman()
        self._listing, self._skip_counter = listing, skip_counter
        self._listed = listing.members
        self._plans: dict[Hashable, _Plan] = {}

    def plan(
        self,
        groups: Sequence[Sequence[Tensor]],
        orders: Sequence[Orders],
        state: Mapping[Tensor, State],
        *,
        rehearsal: bool = False,
    ) -> list[Job]:
        """Jobs for each group's parameters, which all have gradients, with their state made ready."""
        params = [param for group in groups for param in group]
        places = (list(map(len, groups)), list(map(id, params)), list(map(Tensor.data_ptr, params)))
        plan = self._current("rehearsal" if rehearsal else "step", places, params, groups, orders)
        return [_job(party, numbers, state) for party, numbers in zip(plan.parties, plan.numbers, strict=True)]

    def plan_single(self, param: Tensor, orders: Orders, state: Mapping[Tensor, State]) -> Job:
        params = (param,)
        plan = self._current(id(param), None, params, (params,), (orders,))
        return _job(plan.parties[0], plan.numbers[0], state)

    @property
    def table_bytes(self) -> int:
        fleets = [party for plan in self._plans.values() for party in plan.parties if isinstance(party, Fleet)]
        return sum(fleet.table_bytes for fleet in fleets)

    def _current(
        self,
        name: Hashable,
        places: Any,
        params: Sequence[Tensor],
        groups: Sequence[Sequence[Tensor]],
        orders: Sequence[Orders],
    ) -> _Plan:
        if self._listed is not self._listing.members:
            self._listed, self._plans = self._listing.members, {}
        plan = self._plans.get(name)
        if not (
            plan is not None
            and plan.places == places
            and all(map(eq, map(_signature, params), plan.signatures))
            and (plan.orders == orders or self._renumber(plan, orders))
        ):
            parties = list(self._form(groups, orders, fleets=name != "rehearsal"))
            plan = self._plans[name] = _Plan(places, list(map(_signature, params)), parties)
            self._renumber(plan, orders)
        return plan

    def _renumber(self, plan: _Plan, orders: Sequence[Orders]) -> bool:
        """Take the numbers of new orders, unless those need other parties."""
        numbers = []
        for party in plan.parties:
            sets = []
            for (group, traits), seat in party.kinds.items():
                task = self.foreman.task(traits, orders[group])
                if task.recipe is not seat.recipe or task.placement is not seat.placement:
                    return False
                if orders[group].settings["noise_seed"] != seat.seed:
                    return False
                sets.append(task.numbers)
            numbers.append(Numbers.joined(sets))
        plan.orders, plan.numbers = orders, numbers
        return True

    def _form(self, groups: Sequence[Sequence[Tensor]], orders: Sequence[Orders], *, fleets: bool) -> Iterator[Party]:
        seats = [
            self._seat(member, group, orders[group])
            for group, params in enumerate(groups)
            for member in map(self._listing.member_of, dict.fromkeys(params))  # a tied weight may be listed twice
            if member.owner.numel()
        ]
        # Parameters that share memory go alone and in order, or one's update would overwrite the other's.
        sharers = _sharing_memory([seat.member for seat in seats])
        alike: dict[tuple[bool, Hashable], list[Seat]] = defaultdict(list)
        for place, seat in enumerate(seats):
            grad: Any = seat.member.param.grad
            sails = fleets and can_sail(seat)
            kind = seat.placement.runners[0] if sails else (seat.kind, grad.device)
            alike[sails, place if place in sharers else kind].append(seat)
        for (sails, _), together in alike.items():
            skips = self._skip_counter(together[0].placement.device, len(self._listing.members))
            if sails:
                yield from (Fleet(part, skips) for part in split_by_scratch(together))
            else:
                size = _batch_size(together)
                yield from (Batch(together[start : start + size], skips) for start in range(0, len(together), size))

    def _seat(self, member: Member, group: int, orders: Orders) -> Seat:
        param = member.param
        traits: Traits = (param.shape, param.dtype, param.device, _checked_gradient(member).dtype, member.shard)
        task = self.foreman.task(traits, orders)
        return Seat(member, (group, traits), task.recipe, task.placement, orders.settings["noise_seed"])


def _job(party: Party, numbers: Numbers, state: Mapping[Tensor, State]) -> Job:
    states = [state[param] for param in party.params]
    if not party.is_current(states):
        party.adopt(states)
    return Job(party, numbers, states)


def _signature(p: Tensor) -> tuple[Any, ...]:
    """All that a party assumes of a parameter and its gradient."""
    grad: Any = p.grad
    if grad.layout is not torch.strided:
        return ()
    return p.shape, p.dtype, p.device, grad.shape, grad.dtype, grad.device, lies_plainly(p) and lies_plainly(grad)


def _checked_gradient(member: Member) -> Tensor:
    """The gradient, if this is a kind of tensor that can be stepped."""
    param, grad, label = member.param, member.param.grad, member.label
    assert grad is not None
    if grad.layout is not torch.strided:
        raise StepError(f"{label} has a sparse gradient. Make it dense, as with nn.Embedding(sparse=False).")
    if param.dtype not in DTYPES or grad.dtype not in DTYPES:
        cure = " Train torch.view_as_real of it instead." if param.is_complex() else ""
        raise StepError(f"{label} is {param.dtype}. Only fp64, fp32, bf16 and fp16 can be trained.{cure}")
    if grad.shape != param.shape:
        raise StepError(f"{label} has a gradient of shape {tuple(grad.shape)}.")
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


def _batch_size(seats: Sequence[Seat]) -> int:
    """Batches of about equal size. Where ranks take a matrix each, a batch has enough for all of them."""
    shard, recipe, placement = seats[0].member.shard, seats[0].recipe, seats[0].placement
    most = max(1, placement.batch_elements // (shard.largest if shard else math.prod(recipe.shape)))
    if shard is not None and len(recipe.passes) > 1 and placement.home == placement.device:
        return -(-most // shard.world) * shard.world
    if shard is None and len(recipe.passes) == 1 and placement.device == CPU and most < _FEWEST_WORTH_STACKING:
        return 1
    return math.ceil(len(seats) / math.ceil(len(seats) / most))
