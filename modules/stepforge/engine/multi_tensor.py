"""Parameters of any shapes and groups, which one generated kernel steps where they lie."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.backends.generated.built import MOST_ELEMENTS, GeneratedKernel, lies_plainly
from stepforge.engine.backends.generated.frame import Sizes
from stepforge.engine.backends.generated.table import Table
from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.batch import Batch, BatchItem, State
from stepforge.engine.freed import require_memory, require_storage
from stepforge.engine.ir.trace import RESULT
from stepforge.engine.numbers import Numbers
from stepforge.engine.recipe import Recipe


def can_step_in_place(item: BatchItem) -> bool:
    """Whether its whole step is one generated kernel, and nothing of it must be copied first."""
    param, placement = item.member.param, item.placement
    grad: Any = param.grad
    return (
        len(placement.runners) == 1
        and isinstance(placement.runners[0], GeneratedKernel)
        and item.member.shard is None
        and not placement.offloads
        and placement.device == param.device == grad.device
        and lies_plainly(param)
        and lies_plainly(grad)
        and param.numel() <= MOST_ELEMENTS
    )


def split_by_scratch(items: Sequence[BatchItem]) -> Iterator[Sequence[BatchItem]]:
    """Batches whose scratch memory is small beside the weights. A rule without row or column sums needs only one."""
    kernel, weights = _kernel_of(items[0]), [item.member.param.nbytes for item in items]
    budget = max(kernel.target.scratch_budget, max(weights) // 4, sum(weights) // 512)
    first = used = 0
    for place, item in enumerate(items):
        needed = kernel.frame.geometry(_sizes(kernel, item.recipe)).scratch_bytes
        if used + needed > budget and place > first:
            yield items[first:place]
            first, used = place, 0
        used += needed
    yield items[first:]


class MultiTensorBatch(Batch):
    """The kernel writes through bare addresses, so each step must first check the tensors that they come from.

    The planner's signature covers weights and gradients, and `is_current` covers the state.
    """

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self.kernel = kernel = _kernel_of(items[0])
        self.wants = items[0].recipe.wants
        self._specs = {spec.key: spec for spec in kernel.frame.specs}
        self._sizes = [_sizes(kernel, item.recipe) for item in items]
        stride = len(items[0].recipe.passes[0][0].number_names)
        offsets = {kind: place * stride for place, kind in enumerate(self.kinds)}
        self._table = table = Table(kernel.frame, self._sizes, [offsets[item.kind] for item in items])
        self._addresses: dict[str, list[int]] = {}
        self._results = kernel.new_results(len(items), (1, 1))
        self._untold = torch.zeros(1, dtype=kernel.program.dtype, device=self.device)
        kernel.require(self._specs["skips"], skips, max(len(skips), 1 + max(member.index for member in self.members)))
        table.point("skips", [skips.data_ptr() + member.index * skips.itemsize for member in self.members])
        table.point("whole_grad_sq", [self._untold.data_ptr()] * len(items))
        self._point_along({"key": self.noise_keys, **{RESULT + name: each for name, each in self._results.items()}})

    @property
    def table_bytes(self) -> int:
        return len(self._table.cells) * self._table.cells.itemsize

    def run(self, numbers: Numbers, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The results hold until the next run."""
        params = self.params
        grads: list[Any] = [param.grad for param in params]
        self._follow("weight", params)
        self._follow("grad", grads)
        if given:
            self._point_along(given)
        self.kernel.launch(self._table, numbers.vector, Scratch())
        torch.autograd.graph.increment_version(params)
        return self._results

    def _follow(self, key: str, tensors: list[Tensor]) -> None:
        addresses = list(map(Tensor.data_ptr, tensors))
        if addresses == self._addresses.get(key):
            return
        require_memory(key, tensors, addresses, self.members)
        if key == "weight" and key in self._addresses:  # it has moved since the planner looked
            for member in self.members:
                require_storage(member.label, {key: member.param})
        while 0 in addresses:  # autograd has a zero that takes no memory
            place = addresses.index(0)
            tensors[place] = tensors[place].clone()
            addresses[place] = tensors[place].data_ptr()
        self._table.point(key, addresses)
        self._addresses[key] = addresses

    def _adopted(self, states: Sequence[State]) -> None:
        for key in self.keys:
            spec, held = self._specs[key], [state[key] for state in states]
            addresses = list(map(Tensor.data_ptr, held))
            for tensor, sizes in zip(held, self._sizes, strict=True):
                self.kernel.require(spec, tensor, sizes.of(spec))
            self._table.point(key, addresses)

    def _point_along(self, stacks: Mapping[str, Tensor]) -> None:
        for key, stack in stacks.items():
            self.kernel.require(self._specs[key], stack, len(self.params))
            self._table.point_along(key, stack)


def _kernel_of(item: BatchItem) -> GeneratedKernel:
    (kernel,) = item.placement.runners
    assert isinstance(kernel, GeneratedKernel)
    return kernel


@cache
def _sizes(kernel: GeneratedKernel, recipe: Recipe) -> Sizes:
    return kernel.sizes(recipe.passes[0][1], {key: each.matrix for key, each in recipe.stored.items()})
