"""Feeds a batch's tensors to its kernels, and puts the results back."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepforge.engine.batch import Batch
from stepforge.engine.kernel import Kernel, working_dtype
from stepforge.engine.numbers import Numbers
from stepforge.engine.offload import ALIGNMENT, Offloader
from stepforge.engine.planner import Job
from stepforge.engine.shards import Peers
from stepforge.errors import StepError
from stepforge.rules.stage import SPREAD, Spread
from stepforge.storage.noise import moved_on
from stepforge.storage.parts import Extent

Tensors = dict[str, Tensor]
Supplier = Callable[[str, Batch, Tensor], Tensor]  # a wanted name, the batch, and its step counts

_SUMMED_OVER_PIECES = ("d_numerator", "d_denominator")


class _Gathered:
    """A batch's weights and gradients inside the shared buffer, with a view for each member."""

    def __init__(self, batch: Batch, buffer: Tensor) -> None:
        kernel, matrix = batch.recipe.passes[0]
        assert kernel.grad_dtype is not None
        count, (weight_bytes, grad_bytes) = len(batch.params), self.sizes(batch)
        start = -(-weight_bytes // ALIGNMENT) * ALIGNMENT
        self.weight = buffer[:weight_bytes].view(kernel.dtype).view(count, *matrix).data
        self.grad = buffer[start : start + grad_bytes].view(kernel.grad_dtype).view(count, *matrix).data
        self.weights = list(self.weight.view(count, *batch.recipe.shape).unbind())
        self.grads = list(self.grad.view(count, *batch.recipe.shape).unbind())

    @staticmethod
    def sizes(batch: Batch) -> tuple[int, int]:
        kernel, matrix = batch.recipe.passes[0]
        elements = len(batch.params) * math.prod(matrix)
        return elements * kernel.dtype.itemsize, elements * (kernel.grad_dtype or kernel.dtype).itemsize


class Executor:
    """Runs jobs. A rehearsal does all of a job's work on copies, and raises if the result is not finite."""

    def __init__(self, supplier: Supplier, peers: Peers) -> None:
        _keep_freed_memory()
        self._supplier, self._peers = supplier, peers
        self._buffers: dict[torch.device, Tensor] = {}
        self._gathered: WeakKeyDictionary[Batch, _Gathered] = WeakKeyDictionary()
        self._offloaders: dict[torch.device, Offloader] = {}

    def run(self, job: Job, *, rehearsal: bool = False) -> Tensors:
        """Returns `ok` and the tallies, with one value a member."""
        batch, numbers, first_state = job
        stacks = batch.stacks(first_state)
        if len(batch.params) > 1:
            return self._run_gathered(batch, numbers, stacks, rehearsal)
        param = batch.params[0]
        grad: Any = param.grad
        placement, size = batch.placement, param.numel()
        if batch.recipe.divisible and size > placement.batch_elements:
            needs_copy = rehearsal or not (
                param.is_contiguous() and grad.is_contiguous() and grad.device == param.device
            )
            most = placement.batch_elements if needs_copy else placement.piece_elements
            if size > most:
                return self._run_pieces(batch, numbers, stacks, most, rehearsal)
        return self._run_alone(batch, numbers, stacks, param, grad, batch.recipe.passes[0][1], rehearsal)

    @property
    def buffer_bytes(self) -> int:
        return sum(each.nbytes for held in (self._buffers, self._offloaders) for each in held.values())

    def flush(self) -> None:
        """Wait until offloaded state is back in host memory."""
        for offloader in self._offloaders.values():
            offloader.flush()

    def _run_gathered(self, batch: Batch, numbers: Numbers, stacks: Tensors, rehearsal: bool) -> Tensors:
        gathered = self._gathered.get(batch) or self._make_room(batch)
        torch._foreach_copy_(gathered.weights, batch.params)
        torch._foreach_copy_(gathered.grads, [param.grad for param in batch.params])  # type: ignore[misc]
        results = self._run_placed(
            batch, numbers, stacks, {"weight": gathered.weight, "grad": gathered.grad}, rehearsal
        )
        if not rehearsal:
            torch._foreach_copy_(batch.params, gathered.weights)
        return results

    def _make_room(self, batch: Batch) -> _Gathered:
        device, size = batch.placement.device, sum(_Gathered.sizes(batch)) + ALIGNMENT
        if device not in self._buffers or self._buffers[device].numel() < size:
            self._gathered.clear()
            self._buffers.pop(device, None)
            self._buffers[device] = torch.empty(size, dtype=torch.uint8, device=device)
        gathered = self._gathered[batch] = _Gathered(batch, self._buffers[device])
        return gathered

    def _run_alone(
        self,
        batch: Batch,
        numbers: Numbers,
        stacks: Tensors,
        weight: Tensor,
        grad: Tensor,
        matrix: tuple[int, int],
        rehearsal: bool,
        **extra: Tensor,
    ) -> Tensors:
        device = batch.placement.device
        in_place = not rehearsal and weight.is_contiguous() and weight.device == device
        working = weight if in_place else weight.to(device, memory_format=torch.contiguous_format, copy=True)
        if grad.device != device or not grad.is_contiguous():
            grad = grad.to(device).contiguous()
        tensors = {"weight": working.view(1, *matrix), "grad": grad.view(1, *matrix), **extra}
        results = self._run_placed(batch, numbers, stacks, tensors, rehearsal)
        if not (in_place or rehearsal):
            weight.copy_(working)
        return results

    def _run_pieces(self, batch: Batch, numbers: Numbers, stacks: Tensors, most: int, rehearsal: bool) -> Tensors:
        recipe, param = batch.recipe, batch.params[0]
        assert param.grad is not None
        pieces = list(_cut(param, param.grad, most, recipe.unit))
        dtype = working_dtype(recipe.dtype)
        norms = torch.stack([torch.linalg.vector_norm(grad.to(dtype)) for _, _, grad in pieces])
        whole_grad_sq = norms.square().sum().view(1, 1, 1).to(batch.placement.device)
        if batch.shard is not None:
            whole_grad_sq = self._peers.sum(whole_grad_sq, batch.shard.group)
        kernel, (_, width) = recipe.passes[0]
        results: Tensors = {}
        for start, weight, grad in pieces:
            stop = start + weight.numel()
            matrix = (1, stop - start) if kernel.flat else ((stop - start) // width, width)
            own = {}
            for key, stack in stacks.items():
                part = recipe.stored[key].part
                if part.extent is Extent.SCALAR:  # only the last piece may advance the counters
                    own[key] = stack if stop == param.numel() else stack.clone()
                else:
                    every = width if part.extent is Extent.ROW else part.every
                    span = stack.view(-1)[start // every : -(-stop // every)]
                    own[key] = span.view(1, part.matrix(*matrix)[0], -1)
            extra = {"key": moved_on(batch.constants["key"], start), "whole_grad_sq": whole_grad_sq}
            latest = self._run_alone(batch, numbers, own, weight, grad, matrix, rehearsal, **extra)
            results = latest | {name: results[name] + latest[name] for name in _SUMMED_OVER_PIECES if name in results}
        return results

    def _run_placed(
        self, batch: Batch, numbers: Numbers, stacks: Tensors, tensors: Tensors, rehearsal: bool
    ) -> Tensors:
        device = batch.placement.device
        if batch.placement.home != device:
            offloader = self._offloaders.get(device) or self._offloaders.setdefault(device, Offloader(device))
            with offloader.lend(stacks, write_back=not rehearsal) as lent:
                return self._run_passes(batch, numbers, lent, tensors, rehearsal)
        if rehearsal:
            stacks = {key: stack.clone() for key, stack in stacks.items()}
        return self._run_passes(batch, numbers, stacks, tensors, rehearsal)

    def _run_passes(self, batch: Batch, numbers: Numbers, stacks: Tensors, own: Tensors, rehearsal: bool) -> Tensors:
        recipe = batch.recipe
        tensors = {**batch.constants, **stacks, **own}
        for name in recipe.wants:
            tensors[name] = self._supplier(name, batch, stacks["step"])
        if batch.shard is not None and "whole_grad_sq" not in own:
            norms = torch.linalg.vector_norm(own["grad"], dim=(1, 2), keepdim=True, dtype=working_dtype(recipe.dtype))
            tensors["whole_grad_sq"] = self._peers.sum(norms.square(), batch.shard.group)
        results: Tensors = {}
        for (kernel, matrix), runner in zip(recipe.passes, batch.placement.runners, strict=True):
            if results:
                tensors["weight"] = tensors["weight"].view(len(batch.params), *matrix)
                tensors["update"] = results.pop("update").reshape(len(batch.params), *matrix)
                tensors["ok"] = results["ok"]
            if runner is not None:
                results |= runner(tensors, numbers)
                continue
            with _without_autocast(batch.placement.device):
                if batch.shard is None:
                    results |= kernel(tensors, numbers.by_name)
                else:
                    results |= self._run_on_shards(batch, kernel, tensors, numbers)
        if rehearsal:
            _require_finite(batch, {"weight": tensors["weight"], **stacks})
        return results

    def _run_on_shards(self, batch: Batch, kernel: Kernel, tensors: Tensors, numbers: Numbers) -> Tensors:
        shard = batch.shard
        assert shard is not None
        if any(stage.multiplies_matrices for stage in kernel.stages):

            def work(whole: Tensor, members: slice) -> Tensor:
                own = {"key": batch.whole_key[members], "step": tensors["step"][members], "ok": tensors["ok"][members]}
                return kernel({**own, "weight": whole, "update": whole}, numbers.by_name)["update"]

            return {"update": self._peers.on_whole_matrices(tensors["update"], shard, batch.members[0].index, work)}
        token = SPREAD.set(Spread(partial(self._peers.sum, group=shard.group), math.prod(shard.shape)))
        try:
            return kernel(tensors, numbers.by_name)
        finally:
            SPREAD.reset(token)


@cache
def _keep_freed_memory() -> None:
    """Free one large, untouched block, as any real model soon does.

    glibc then keeps blocks up to that size. Otherwise it hands each batch's temporaries back to the system, and
    faulting them in again takes longer than the arithmetic.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _cut(weight: Tensor, grad: Tensor, most: int, unit: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Pieces with their first element's place, which is a multiple of `unit`."""
    if weight.is_contiguous() and grad.is_contiguous():
        weight, grad = weight.view(-1), grad.view(-1)
    row = weight.numel() // len(weight)
    least = unit // math.gcd(unit, row)
    rows = max(1, most // row // least) * least
    for start in range(0, len(weight), rows):
        yield start * row, weight[start : start + rows], grad[start : start + rows]


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if device.type in ("cpu", "cuda", "xpu", "mps") and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def _require_finite(batch: Batch, tensors: Tensors) -> None:
    floats = {key: values for key, values in tensors.items() if values.is_floating_point()}
    finite = torch.stack([values.isfinite().flatten(1).all(1) for values in floats.values()]).tolist()
    for key, flags in zip(floats, finite, strict=True):
        if not all(flags):
            raise StepError(
                f"The step would leave NaN or Inf in the {key} of {batch.members[flags.index(False)].label}."
            )
