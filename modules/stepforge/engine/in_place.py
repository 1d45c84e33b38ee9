"""Parameters that one generated kernel steps where they lie.

The kernel writes through bare addresses, so each step must first check the tensors that they come from.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards

from stepforge.engine.backends.generated.built import GeneratedKernel
from stepforge.engine.backends.generated.frame import Sizes
from stepforge.engine.backends.generated.table import Table
from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.batch import Batch, BatchItem, State, make_ready, shape_key_of
from stepforge.engine.freed import LARGEST_STORAGE, require_dense_storage, require_memory
from stepforge.engine.ir.trace import RESULT
from stepforge.engine.numbers import Numbers
from stepforge.engine.recipe import Recipe
from stepforge.engine.state import CPU

Check = Callable[..., bool]


class InPlaceBatch(Batch):
    """Each member has a row in the kernel's table, and keeps it through steps in which it is not due."""

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self.kernel = kernel = kernel_of(items[0])
        self.wants, self.pinned = items[0].recipe.wants, items[0].placement.pinned
        self.due_params = self.params
        self.weight_moves = 0  # how often a weight may have been found at another address
        self._due, self._ids = [True] * len(items), list(map(id, self.params))
        self._state_of = _getter(*self.keys)
        self._on_host = keys_on_host(items[0])
        self._specs = {spec.key: spec for spec in kernel.frame.specs}
        self._sizes = [sizes_of(kernel, item.recipe) for item in items]
        stride = len(items[0].recipe.passes[0][0].number_names)
        offsets = {kind: place * stride for place, kind in enumerate(self.kinds)}
        self._table = table = Table(kernel.frame, self._sizes, [offsets[item.kind] for item in items])
        self._results = kernel.new_results(len(items), (1, 1))
        self._untold = torch.zeros(1, dtype=kernel.program.dtype, device=self.device)
        kernel.require(self._specs["skips"], skips, max(len(skips), 1 + max(member.index for member in self.members)))
        table.point("skips", [skips.data_ptr() + member.index * skips.itemsize for member in self.members])
        table.point("whole_grad_sq", [self._untold.data_ptr()] * len(items))
        self._point_along({"key": self.noise_keys, **{RESULT + name: each for name, each in self._results.items()}})

    @property
    def table_bytes(self) -> int:
        return len(self._table.cells) * self._table.cells.itemsize

    def choose(self, ids: Container[int]) -> None:
        """From now on, only the parameters with these ids are due."""
        self._due = list(map(ids.__contains__, self._ids))
        self.due_params = list(compress(self.params, self._due))
        self._table.choose(self._due)

    def steps_done(self, state: Mapping[Tensor, State]) -> Tensor:
        """A row that is not due gets another's count."""
        rows = (param if is_due else self.due_params[0] for param, is_due in zip(self.params, self._due, strict=True))
        return torch.stack([state[param]["step"] for param in rows]).to(self.device)

    def run(self, numbers: Numbers, given: Mapping[str, Tensor], scratch: Scratch) -> dict[str, Tensor]:
        """After `follow`, while what that gave is held. The results last until the next run, and are 0 if not due."""
        if given:
            self._point_along(given)
        due = self.due_params
        if len(due) < self._table.count:
            for values in self._results.values():
                values.zero_()
        self.kernel.launch(self._table, numbers.vector, scratch)
        torch._C._increment_version(due)
        return self._results

    def _suits(self, row: int) -> bool:
        """Whether its weight and gradient are still of the kind that was planned for."""
        item = self.items[row]
        return shape_key_of(item.member, in_place=True) == item.kind[1]

    def _make_ready(self, row: int, state: State) -> None:
        item, sizes = self.items[row], self._sizes[row]
        make_ready(item, state)
        if self.pinned:
            self.pinned.pin(state, self._on_host)
        for key in self.keys:
            self.kernel.require(self._specs[key], state[key], sizes.of(self._specs[key]), item.placement.homes.of(key))

    def _point_along(self, stacks: Mapping[str, Tensor]) -> None:
        for key, stack in stacks.items():
            self.kernel.require(self._specs[key], stack, len(self.params))
            self._table.point_along(key, stack)


class SingleTensorBatch(InPlaceBatch):
    """For a hook, which comes a thousand times a step. It reads each tensor's kind and address, and little else."""

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self._param, self._grad_cell = self.params[0], self._table.starts["grad"]
        self._are_alike: Check = never
        self._addresses: list[int] = []  # of the weight and the state

    def follow(self, state: Mapping[Tensor, State]) -> list[Any] | None:
        param, table = self._param, self._table
        grad: Any = param.grad
        try:
            tensors = [param, *self._state_of(state[param])]
        except KeyError:
            tensors = []
        if not (tensors and self._are_alike(*tensors, grad)):
            if not self._suits(0):
                return None
            tensors = self._examine(state[param], grad)
        elif (addresses := list(map(Tensor.data_ptr, tensors))) != self._addresses:
            self._repoint(tensors, addresses)
        if (address := grad.data_ptr()) < LARGEST_STORAGE:
            require_memory("grad", [grad], [address], self.members)
            grad = in_memory(grad)
            address = grad.data_ptr()
        table.uploaded, table.cells[self._grad_cell] = None, address
        tensors.append(grad)
        return tensors

    def _examine(self, state: State, grad: Tensor) -> list[Any]:
        self._are_alike = never
        self._make_ready(0, state)
        tensors = [self._param, *self._state_of(state)]
        self._repoint(tensors, list(map(Tensor.data_ptr, tensors)))
        self._are_alike = are_alike = check_for([*tensors, grad])
        if pinned := self.pinned:
            on_host = _getter(*(1 + self.keys.index(key) for key in self._on_host))
            self._are_alike = lambda *tensors: are_alike(*tensors) and pinned.holds(on_host(tensors))
        return tensors

    def _repoint(self, tensors: Sequence[Tensor], addresses: list[int]) -> None:
        keys, self._addresses = ("weight", *self.keys), []
        self.weight_moves += 1
        for key, tensor, address in zip(keys, tensors, addresses, strict=True):
            require_dense_storage(self.members[0].label, key, tensor)
            self._table.point(key, (address,))
        self._addresses = addresses


def check_for(tensors: Sequence[Tensor]) -> Check:
    """Tells whether other tensors have the class, type, device, shape, strides and flags of these, which it lets go.

    It is the check that torch.compile makes of its inputs. Torch's public calls would take four times as long.
    """
    sizes: Any = [list(each.shape) for each in tensors]
    strides: Any = [list(each.stride()) for each in tensors]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def never(*_: Any) -> bool:
    return False


def in_memory(grad: Tensor) -> Tensor:
    """Autograd has a zero that takes no memory."""
    return grad if grad.data_ptr() else grad.clone()


def keys_on_host(item: BatchItem) -> list[str]:
    """The state that the kernel finds in pinned memory."""
    return [key for key in item.recipe.stored if item.placement.pinned and item.placement.homes.of(key) == CPU]


def kernel_of(item: BatchItem) -> GeneratedKernel:
    (kernel,) = item.placement.runners
    assert isinstance(kernel, GeneratedKernel)
    return kernel


@cache
def sizes_of(kernel: GeneratedKernel, recipe: Recipe) -> Sizes:
    return kernel.sizes(recipe.passes[0][1], {key: each.matrix for key, each in recipe.stored.items()})


@cache
def _getter(*keys: Any) -> Callable[[Any], tuple[Any, ...]]:
    """As `itemgetter`, which gives no tuple for a single key."""
    return itemgetter(*keys) if len(keys) > 1 else lambda items: (items[keys[0]],)
