"""Parameters of any shapes and groups, which one call of a generated kernel steps together."""

from array import array
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter, is_, ne, not_
from typing import Any

from torch import Tensor

from stepforge.engine.batch import BatchItem, State
from stepforge.engine.freed import LARGEST_STORAGE, is_cut_short, require_dense_storage, require_memory
from stepforge.engine.in_place import (
    Check,
    InPlaceBatch,
    SingleTensorBatch,
    check_for,
    in_memory,
    kernel_of,
    keys_on_host,
    never,
    sizes_of,
)
from stepforge.engine.state import fits

_grad_of = attrgetter("grad")


def in_place_batches(items: Sequence[BatchItem], skips: Tensor) -> Iterator[InPlaceBatch]:
    for together in _split_by_scratch(items):
        yield (MultiTensorBatch if len(together) > 1 else SingleTensorBatch)(together, skips)


def _split_by_scratch(items: Sequence[BatchItem]) -> Iterator[Sequence[BatchItem]]:
    """Batches whose scratch memory is small beside the weights. A rule without row or column sums needs only one."""
    kernel, weights = kernel_of(items[0]), [item.member.param.nbytes for item in items]
    budget = max(kernel.target.scratch_budget, max(weights) // 4, sum(weights) // 512)
    first = used = 0
    for place, item in enumerate(items):
        needed = kernel.frame.geometry(sizes_of(kernel, item.recipe)).scratch_bytes
        if used + needed > budget and place > first:
            yield items[first:place]
            first, used = place, 0
        used += needed
    yield items[first:]


def can_wait(item: BatchItem, state: State | None) -> bool:
    """Whether a member that is not due may keep a row: whether it would pass the checks, given a gradient."""
    if not (state and item.kind[1].would_suit(item.member.param) and fits(state, item.recipe, item.placement.homes)):
        return False
    pinned, tensors = item.placement.pinned, [state[key] for key in item.recipe.stored]
    is_whole = not any(map(is_cut_short, [item.member.param, *tensors]))
    return is_whole and (pinned is None or pinned.holds(state[key] for key in keys_on_host(item)))


class MultiTensorBatch(InPlaceBatch):
    """A card waits for the host, so a step reads each tensor twice only: one call checks the kinds of all, and then
    the addresses are compared. A column of the table is written only if one of its addresses has changed."""

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self._absent: list[int] = []  # the rows that are not due
        self._are_alike: Check = never
        self._addresses = array("q")  # as the table has them, in the order of `_tensors`
        count, width = len(items), len(self.keys)
        self._columns = {"weight": slice(count), "grad": slice(count, 2 * count)}
        self._columns |= {key: slice(2 * count + place, None, width) for place, key in enumerate(self.keys)}

    def choose(self, ids: Container[int]) -> None:
        super().choose(ids)
        self._absent = list(compress(range(len(self._due)), map(not_, self._due)))

    def follow(self, state: Mapping[Tensor, State]) -> Any:
        tensors = self._tensors(state)
        if not (tensors and self._are_alike(*tensors) and self._is_pinned(tensors)):
            if not self._examine(state):
                return None
            tensors = self._tensors(state)
            self._are_alike = check_for(tensors)
        addresses = array("q", map(Tensor.data_ptr, tensors))
        known, self._addresses = self._addresses, array("q")  # after an exception, none is trusted
        zeros: list[Tensor] = []
        for key, column in self._columns.items():
            if (found := addresses[column]) == known[column]:
                continue
            self.weight_moves += key == "weight"
            if key != "grad":
                if not self._have_memory(key, tensors[column], found, known[column]):
                    return None
            elif min(found) < LARGEST_STORAGE:
                require_memory(key, tensors[column], found, self.members)
                if 0 in found:
                    zeros = list(map(in_memory, tensors[column]))
                    addresses[column] = found = array("q", map(Tensor.data_ptr, zeros))
            self._table.point(key, found)
        self._addresses = addresses
        return tensors, zeros

    def _tensors(self, state: Mapping[Tensor, State]) -> tuple[Any, ...]:
        """The weights, the gradients, and then the state row after row. Empty if any state is missing."""
        params = self.params
        grads: Any = map(_grad_of, params)
        if self._absent:
            grads = list(grads)
            for row in self._absent:
                grads[row] = params[row].detach()  # of its gradient's kind, and never read
        in_order = len(state) == len(params) and all(map(is_, state, params))  # hashing a tensor is slow
        states = state.values() if in_order else map(state.get, params)
        try:
            return tuple(chain(params, grads, chain.from_iterable(map(self._state_of, states))))
        except (KeyError, TypeError):
            return ()

    def _is_pinned(self, tensors: Sequence[Tensor]) -> bool:
        pinned = self.pinned
        return pinned is None or all(pinned.holds(tensors[self._columns[key]]) for key in self._on_host)

    def _examine(self, state: Mapping[Tensor, State]) -> bool:
        """Check each row in full, and make its state ready. False if a member needs another batch, or none."""
        self._are_alike = never
        for row, item in enumerate(self.items):
            if not (self._suits(row) if self._due[row] else can_wait(item, state.get(item.member.param))):
                return False
        for row, param in enumerate(self.params):
            self._make_ready(row, state[param])
        return True

    def _have_memory(self, key: str, tensors: Sequence[Tensor], addresses: Sequence[int], known: Sequence[int]) -> bool:
        """A tensor at a new address may have had its memory freed. That is no fault in a row that is not due."""
        rows = range(len(addresses))
        for row in compress(rows, map(ne, addresses, known)) if known else rows:
            if self._due[row]:
                require_dense_storage(self.members[row].label, key, tensors[row])
            elif is_cut_short(tensors[row]):
                return False
        return True
