"""The batches of one step, and the checks of whether the next step can reuse them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import add, eq, lt
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.backends.generated.built import is_dense
from stepforge.engine.batch import Batch, Member, are_same
from stepforge.engine.freed import require_storage
from stepforge.engine.in_place import InPlaceBatch
from stepforge.engine.numbers import Numbers
from stepforge.engine.plans import GroupPlan


class StepPlan:
    """The batches for some groups' parameters.

    It stays valid when parameters that step in place lose or regain their gradients, or move in memory.
    """

    def __init__(self, groups: Sequence[Sequence[Member]], batches: list[Batch], sharers: set[int]) -> None:
        self.batches = batches
        self.in_place = [batch for batch in batches if isinstance(batch, InPlaceBatch)]
        self.group_plans: Sequence[GroupPlan] = ()  # the source of `numbers`
        self.numbers: list[Numbers] = []
        self._groups = [{id(member.param) for member in group} for group in groups]
        with_rows = {id(param) for batch in self.in_place for param in batch.params}
        self._others = [member for member in chain(*groups) if id(member.param) not in with_rows]
        self._signatures = list(map(_signature, self._others))
        self._reaches = {id(member.param): reach_of(member) for member in chain(*groups)}
        self._sharers = sharers
        self._due: list[list[Tensor]] | None = None
        self._addresses: list[int] = []  # of `_others`, the members that do not step in place
        self._moves: list[int] | None = None  # each batch's `weight_moves` at the last search for shared memory

    def takes(self, groups: Sequence[Sequence[Tensor]]) -> bool:
        """Mark these parameters as due. False if they need other batches."""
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
        """Whether the same weights overlap in memory as when it was formed. Call it after each batch's `follow`."""
        moves = [batch.weight_moves for batch in self.in_place]
        if moves != self._moves:
            params = list(chain(*groups))
            reaches = list(map(self._reaches.__getitem__, map(id, params)))
            if sharing_memory(params, reaches) != self._sharers:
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


def _signature(member: Member) -> tuple[Any, ...]:
    """All that a stacked batch assumes of a parameter and its gradient."""
    p = member.param
    grad = p if p.grad is None else p.grad  # an idle factor of a LoRA has none
    if grad.layout is not torch.strided:
        return ()
    are_dense = is_dense(p) and is_dense(grad)
    return p.shape, p.stride(), p.dtype, p.device, grad.shape, grad.dtype, grad.device, are_dense


def reach_of(member: Member) -> int:
    """The bytes that a weight spans in memory. It is 0 for a shard, because ranks could disagree about overlaps."""
    param = member.param
    if member.shard is not None or not param.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
    return (1 + last) * param.element_size()


def sharing_memory(params: Sequence[Tensor], reaches: Sequence[int]) -> set[int]:
    """The ids of the parameters that overlap another in memory."""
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
