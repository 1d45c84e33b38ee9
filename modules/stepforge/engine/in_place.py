"""Batches that a generated kernel steps in place, with no copies.

The kernel writes through raw addresses, so each step first checks the tensors behind them. One call checks the types
and shapes of many tensors, and a column of the launch table is rewritten only if an address in it has changed.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache
from itertools import chain, compress
from operator import itemgetter, ne
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.backends.generated.built import GeneratedKernel
from stepforge.engine.backends.generated.frame import Sizes
from stepforge.engine.backends.generated.launch_table import LaunchTable
from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.batch import Batch, BatchItem, State, make_ready, shape_key_of
from stepforge.engine.freed import LARGEST_STORAGE, in_memory, is_cut_short, require_dense_storage, require_memory
from stepforge.engine.ir.trace import RESULT
from stepforge.engine.numbers import Numbers
from stepforge.engine.plans import ShapeKey
from stepforge.engine.recipe import Recipe
from stepforge.engine.state import CPU, fits
from stepforge.engine.untouched import Untouched
from stepforge.stages.tags import tags_of

Check = Callable[..., bool]

_checks_by_kind: dict[ShapeKey, Check] = {}  # shared between hooks, so that they stay in the CPU's cache


class InPlaceBatch(Batch):
    """Members that each have a row in one kernel's launch table.

    A member is *due* if it has a gradient in this step. One that is not due keeps its row, which is switched off.
    """

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self.kernel = kernel = kernel_of(items[0])
        self.wants, self.pinned = items[0].recipe.wants, items[0].placement.pinned
        self.weight_moves = 0  # grows whenever a weight's address may have changed
        self._due, self._ids = [True] * len(items), list(map(id, self.params))
        self._state_of = _getter(*self.keys)
        self._untouched = Untouched(self.params, self._state_of)
        self._are_alike: Check = never  # for the weights and gradients
        self._state_is_alike: Check = never
        self._addresses: dict[str, list[int]] = {}  # as last written to the table
        self._on_host = [key for key in self.keys if self.pinned and items[0].placement.homes.of(key) == CPU]
        self._specs = {spec.key: spec for spec in kernel.frame.specs}
        self._sizes = [sizes_of(kernel, item.recipe) for item in items]
        stride = len(items[0].recipe.passes[0][0].number_names)
        offsets = {kind: place * stride for place, kind in enumerate(self.kinds)}
        starts, rounds = [offsets[item.kind] for item in items], items[0].placement.rounds
        self._table = table = LaunchTable(kernel.frame, self._sizes, starts)
        self.rounds = [(each, LaunchTable(each.frame, self._sizes, starts)) for each in rounds]
        self._sums: Mapping[str, Sequence[int]] = {}  # their addresses
        with lasting_tensors():
            self._results = kernel.new_results(len(items), (1, 1))
        # A `whole_grad_sq` of 0 makes the kernel compute the sum itself.
        self._zero_grad_sq = torch.zeros(1, dtype=kernel.program.dtype, device=self.device)
        kernel.require(self._specs["skips"], skips, max(len(skips), 1 + max(member.index for member in self.members)))
        table.point("skips", [skips.data_ptr() + member.index * skips.itemsize for member in self.members])
        if "whole_grad_sq" in self._specs:
            table.point("whole_grad_sq", [self._zero_grad_sq.data_ptr()] * len(items))
        self._point_along({"key": self.noise_keys, **{RESULT + name: each for name, each in self._results.items()}})

    @property
    def table_bytes(self) -> int:
        tables = [self._table, *(table for _, table in self.rounds)]
        return sum(len(table.cells) * table.cells.itemsize for table in tables)

    def choose(self, ids: Container[int]) -> None:
        """Mark the parameters with these ids as due, and all others as not due."""
        self._due = list(map(ids.__contains__, self._ids))
        self.due_params = self.params if all(self._due) else list(compress(self.params, self._due))
        self._table.choose(self._due)

    def steps_done(self, state: Mapping[Tensor, State]) -> Tensor:
        """Each member's step count. A member that is not due may lack state, so it gets a due member's count."""
        rows = (param if is_due else self.due_params[0] for param, is_due in zip(self.params, self._due, strict=True))
        return torch.stack([state[param]["step"] for param in rows]).to(self.device)

    def run(self, numbers: Numbers, given: Mapping[str, Tensor], scratch: Scratch) -> dict[str, Tensor]:
        """Launch the kernel. Call it after `follow`, and keep that call's result alive meanwhile.

        The results are 0 for members that are not due, and the next run overwrites them.
        """
        if given:
            self._point_along(given)
        due = self.due_params
        if due is not self.params:
            for values in self._results.values():
                values.zero_()
        self.kernel.launch(self._table, numbers.vector, scratch)
        torch._C._increment_version(due)
        return self._results

    def point_at_sums(self, addresses: Mapping[str, Sequence[int]]) -> None:
        """Set where each member's sums over the ranks lie."""
        if addresses is not self._sums:
            for key, own in addresses.items():
                self._table.point(key, own)
            self._sums = addresses

    def run_round(self, number: int, numbers: Numbers, given: Mapping[str, Tensor], scratch: Scratch) -> None:
        """Like `run`, but it only writes this rank's part of one round's sums."""
        self._point_along(given)
        kernel, table = self.rounds[number]
        table.follow(self._table)
        kernel.launch(table, numbers.vector, scratch)

    def _follow_state(self, state: Mapping[Tensor, State]) -> bool:
        """Check the state and update its addresses. False if a member that is not due cannot keep its row."""
        if not self._check_state(state):
            return False
        self._untouched.checked(state)
        return True

    def _check_state(self, state: Mapping[Tensor, State]) -> bool:
        tensors = self._state_tensors(state)
        if not (tensors and self._state_is_alike(*tensors) and self._is_pinned(tensors)):
            self._state_is_alike, tensors = never, ()  # so that converting a tensor frees the old one
            for item, is_due in zip(self.items, self._due, strict=True):
                if not (is_due or can_wait(item, state.get(item.member.param))):
                    return False
            for row, param in enumerate(self.params):
                self._make_ready(row, state[param])
            tensors = self._state_tensors(state)
            self._state_is_alike = check_for(tensors)
        width = len(self.keys)
        return all(self._follow_addresses(key, tensors[place::width]) for place, key in enumerate(self.keys))

    def _state_tensors(self, state: Mapping[Tensor, State]) -> tuple[Tensor, ...]:
        """All state tensors, member by member, or nothing if any is missing."""
        try:
            return tuple(chain.from_iterable(map(self._state_of, map(state.get, self.params))))
        except (KeyError, TypeError):
            return ()

    def _is_pinned(self, tensors: Sequence[Tensor]) -> bool:
        pinned, width = self.pinned, len(self.keys)
        return pinned is None or all(pinned.holds(tensors[self.keys.index(key) :: width]) for key in self._on_host)

    def _make_ready(self, row: int, state: State) -> None:
        item, sizes = self.items[row], self._sizes[row]
        make_ready(item, state)
        if self.pinned:
            self.pinned.pin(state, self._on_host)
        for key in self.keys:
            self.kernel.require(self._specs[key], state[key], sizes.of(self._specs[key]), item.placement.homes.of(key))

    def _follow_addresses(self, key: str, tensors: Sequence[Tensor]) -> bool:
        """Write changed addresses to the table. Freed memory raises for a due member, and gives False for another."""
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses == self._addresses.get(key):
            return True
        known, rows = self._addresses.pop(key, None), range(len(addresses))  # an exception leaves none cached
        self.weight_moves += key == "weight"
        for row in compress(rows, map(ne, addresses, known)) if known else rows:
            if self._due[row]:
                require_dense_storage(self.members[row].label, key, tensors[row])
            elif is_cut_short(tensors[row]):
                return False
        self._table.point(key, addresses)
        self._addresses[key] = addresses
        return True

    def _point_along(self, stacks: Mapping[str, Tensor]) -> None:
        for key, stack in stacks.items():
            self.kernel.require(self._specs[key], stack, len(self.params))
            self._table.point_along(key, stack)


class SingleTensorBatch(InPlaceBatch):
    """A batch of one parameter. It avoids lists, because gradient hooks run a thousand of these in a step."""

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self._param, self._grad_cell = self.params[0], self._table.starts["grad"]
        self._weight_address = -1
        self.kind_number = -1  # set by the caller, to the same number for batches that are planned alike

    def follow(self, state: Mapping[Tensor, State]) -> Any:
        param, table = self._param, self._table
        grad: Any = param.grad
        if not self._are_alike(param, grad):
            if not is_as_planned(self.items[0]):
                return None
            key = self.items[0].kind[1]
            self._are_alike = _checks_by_kind.get(key, never)
            if not self._are_alike(param, grad):
                self._are_alike = _checks_by_kind[key] = check_for([param, grad])
        if (address := param.data_ptr()) != self._weight_address:
            self._weight_address = -1
            self._follow_addresses("weight", self.params)
            self._weight_address = address
        if (address := grad.data_ptr()) < LARGEST_STORAGE:
            require_memory("grad", [grad], [address], self.members)
            grad = in_memory(grad)
            address = grad.data_ptr()
        table.uploaded, table.cells[self._grad_cell] = None, address
        return grad if self._untouched.holds() or self._follow_state(state) else None


def can_wait(item: BatchItem, state: State | None) -> bool:
    """Whether a member without a gradient may keep its row, because it would pass the checks if it had one."""
    if not (state and item.kind[1].would_suit(item.member.param) and fits(state, item.recipe, item.placement.homes)):
        return False
    return not any(map(is_cut_short, [item.member.param, *(state[key] for key in item.recipe.stored)]))


def check_for(tensors: Sequence[Tensor]) -> Check:
    """A function that tells whether other tensors have the class, dtype, device, shape, strides and flags of these.

    It keeps no reference to them. This is torch.compile's guard on its inputs, which is four times as fast as torch's
    public calls.
    """
    sizes: Any = [list(each.shape) for each in tensors]
    strides: Any = [list(each.stride()) for each in tensors]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def never(*_: Any) -> bool:
    """A `Check` that always fails."""
    return False


def is_as_planned(item: BatchItem) -> bool:
    """Whether a member's weight and gradient are still of the kind that its batch was formed for."""
    return shape_key_of(item.member, tags_of(item.member.owner), in_place=True) == item.kind[1]


def kernel_of(item: BatchItem) -> GeneratedKernel:
    """The generated kernel of an item that steps in place."""
    (kernel,) = item.placement.runners
    assert isinstance(kernel, GeneratedKernel)
    return kernel


@cache
def sizes_of(kernel: GeneratedKernel, recipe: Recipe) -> Sizes:
    """The sizes that the kernel's launch table needs for a tensor with this recipe."""
    return kernel.sizes(recipe.passes[0][1], recipe.matrices)


@cache
def _getter(*keys: Any) -> Callable[[Any], tuple[Any, ...]]:
    """Like `itemgetter`, but it returns a tuple for a single key too."""
    return itemgetter(*keys) if len(keys) > 1 else lambda items: (items[keys[0]],)
