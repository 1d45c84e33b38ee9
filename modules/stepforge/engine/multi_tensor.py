"""Parameters of any shapes and groups, which one call of a generated kernel steps together."""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter, not_
from typing import Any

from torch import Tensor

from stepforge.engine.batch import BatchItem, State
from stepforge.engine.freed import LARGEST_STORAGE, put_in_memory, require_memory
from stepforge.engine.in_place import InPlaceBatch, SingleTensorBatch, check_for, is_as_planned, kernel_of, sizes_of

_MOST_PINNED = 2**28  # bytes that one launch moves over the bus. Windows resets a card whose kernel takes two seconds
_grad_of = attrgetter("grad")


def in_place_batches(items: Sequence[BatchItem], skips: Tensor) -> Iterator[InPlaceBatch]:
    """Form batches from items that share a generated kernel."""
    for together in _split(items):
        yield (MultiTensorBatch if len(together) > 1 else SingleTensorBatch)(together, skips)


def _split(items: Sequence[BatchItem]) -> Iterator[Sequence[BatchItem]]:
    """Split the items so that one launch needs little scratch memory, and moves a bounded amount of pinned state."""
    kernel, weights = kernel_of(items[0]), [item.member.param.nbytes for item in items]
    budget = max(kernel.target.scratch_budget, max(weights) // 4, sum(weights) // 512)
    first = scratch = pinned = 0
    for place, item in enumerate(items):
        sizes = sizes_of(kernel, item.recipe)
        own_scratch = max(each.frame.geometry(sizes).scratch_bytes for each in (kernel, *item.placement.rounds))
        own_pinned = item.recipe.state_bytes if item.placement.pinned else 0
        if (scratch + own_scratch > budget or pinned + own_pinned > _MOST_PINNED) and place > first:
            yield items[first:place]
            first, scratch, pinned = place, 0, 0
        scratch, pinned = scratch + own_scratch, pinned + own_pinned
    yield items[first:]


class MultiTensorBatch(InPlaceBatch):
    """An in-place batch of several parameters, whose checks each cover all of them in one call."""

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self._absent: list[int] = []  # the rows that are not due

    def choose(self, ids: Container[int]) -> None:
        super().choose(ids)
        self._absent = list(compress(range(len(self._due)), map(not_, self._due)))

    def follow(self, state: Mapping[Tensor, State]) -> Any:
        params = self.params
        grads: list[Any] = list(map(_grad_of, params))
        for row in self._absent:
            grads[row] = params[row].detach()  # passes the gradient's check, and is never read
        if not self._are_alike(*params, *grads):
            for item, is_due in zip(self.items, self._due, strict=True):
                if not (is_as_planned(item) if is_due else item.kind[1].would_suit(item.member.param)):
                    return None
            self._are_alike = check_for([*params, *grads])
        if not self._follow_addresses("weight", params):
            return None
        self._follow_grads(grads)
        return grads if self._untouched.holds() or self._follow_state(state) else None

    def _follow_grads(self, grads: list[Tensor]) -> None:
        addresses = list(map(Tensor.data_ptr, grads))
        if addresses == self._addresses.get("grad"):
            return
        self._addresses.pop("grad", None)
        if min(addresses) < LARGEST_STORAGE:
            require_memory("grad", grads, addresses, self.members)
            if 0 in addresses:
                addresses = put_in_memory(grads)
        self._table.point("grad", addresses)
        self._addresses["grad"] = addresses
