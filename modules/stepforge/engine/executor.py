"""Feeds a batch's tensors to its kernels, and puts the results back."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from stepforge.engine import dry
from stepforge.engine.ambient import version_of
from stepforge.engine.backends.audit import Runner
from stepforge.engine.backends.generated.built import GeneratedKernel, is_dense
from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.batch import Batch, StackedBatch, State
from stepforge.engine.freed import require_memory, require_storage
from stepforge.engine.in_place import InPlaceBatch
from stepforge.engine.ir.interpreter import interpreter
from stepforge.engine.ir.trace import trace
from stepforge.engine.kernel import Kernel, without_autocast, working_dtype
from stepforge.engine.numbers import Numbers
from stepforge.engine.offload import Offloader, shared_offloader
from stepforge.engine.pinned import Card
from stepforge.engine.planner import BatchStep
from stepforge.engine.shards import Collectives
from stepforge.engine.untouched import exposures
from stepforge.errors import StepError
from stepforge.notices import warn
from stepforge.stages.maths import SHARD_SUMS, ShardSums
from stepforge.storage.noise import moved_on
from stepforge.storage.specs import Extent, Matrix

Tensors = dict[str, Tensor]
Rows = Mapping[str, Sequence[Tensor]]  # for each key, the members' own tensors
Supplier = Callable[[str, Batch, Callable[[], Tensor]], Tensor]  # a wanted name, the batch, and its step counts

# Every piece reports these alike, and the other tallies add up.
_OF_THE_WHOLE = ("ok", "grad_sq", "y_share", dry.GRAD_SQ)


class Executor:
    """Steps batches. A rehearsal does all of a batch's work on copies, and raises if the result is not finite."""

    def __init__(self, supplier: Supplier, collectives: Collectives) -> None:
        _keep_freed_memory()
        self.launches, self.scratch = 0, Scratch()
        self._supplier, self._collectives = supplier, collectives
        self._offloaders: dict[torch.device, Offloader] = {}
        self._in_transit: set[int] = set()  # the ids of parameters whose state may not be back yet
        self._busy_cards: set[Card] = set()  # whose kernels may still be writing to pinned state
        weakref.finalize(self, _wait_for, self._busy_cards).atexit = False

    def run(self, batch_step: BatchStep, *, rehearsal: bool = False) -> Tensors:
        """Returns `ok` and the tallies, with one value a member."""
        batch, numbers, state, followed, checked_at = batch_step
        if checked_at != exposures():  # a dry run or a rehearsal has been planned since
            again = batch.follow(state)
            if again is None:
                raise StepError(f"{batch.members[0].label} or a parameter near it was changed during the step.")
            followed = again
        if isinstance(batch, InPlaceBatch):
            return self.run_in_place(batch, numbers, state)
        assert isinstance(batch, StackedBatch)
        is_away = batch.placement.offloads or batch.device != batch.params[0].device
        run = self._run_offloaded if is_away else self._run_batch
        with torch.no_grad(), without_autocast(batch.device):
            return run(batch, numbers, {key: [each[key] for each in followed] for key in batch.keys}, rehearsal)

    def run_in_place(self, batch: InPlaceBatch, numbers: Numbers, state: Mapping[Tensor, State]) -> Tensors:
        """Straight after `batch.follow`, while what that gave is held."""
        given = {}
        for name in batch.wants:
            given[name] = self._supplier(name, batch, partial(batch.steps_done, state))
        if batch.pinned:
            self._busy_cards.add(batch.pinned.card)
        self.launches += batch.kernel.sweeps
        return batch.run(numbers, given, self.scratch)

    @property
    def buffer_bytes(self) -> int:
        return sum(each.nbytes for each in self._offloaders.values())

    def flush(self) -> None:
        """Wait until offloaded state is back in host memory."""
        for offloader in self._offloaders.values():
            offloader.flush()
        self._in_transit.clear()
        _wait_for(self._busy_cards)

    def _run_offloaded(self, batch: StackedBatch, numbers: Numbers, state: Rows, rehearsal: bool) -> Tensors:
        """After an exception nothing is in transit, and the batch is as it was unless a warning says otherwise."""
        if not self._in_transit.isdisjoint(map(id, batch.params)):
            self.flush()
        if not rehearsal:
            self._in_transit.update(map(id, batch.params))
        watched = [batch.params[0], *(own[0] for own in state.values())]
        versions = list(map(version_of, watched))
        try:
            with self._offloader_for(batch).lock:
                return self._run_batch(batch, numbers, state, rehearsal)
        except BaseException:
            self.flush()
            if list(map(version_of, watched)) != versions:
                others = f" and {len(batch.members) - 1} more" if len(batch.members) > 1 else ""
                warn(
                    f"The step of {batch.members[0].label}{others} was cut short while it was being written, so "
                    "weights and state may be one step apart there. An earlier checkpoint resumes exactly."
                )
            raise

    def _run_batch(self, batch: StackedBatch, numbers: Numbers, state: Rows, rehearsal: bool) -> Tensors:
        param, placement = batch.params[0], batch.placement
        grads: list[Any] = [each.grad for each in batch.params]
        for key, own in (("weight", batch.params), ("grad", grads), *state.items()):
            require_memory(key, own, list(map(Tensor.data_ptr, own)), batch.members)
        if len(grads) == 1:  # a hook's plan is not made again when its weight moves
            require_storage(batch.members[0].label, {"weight": param})
        if batch.recipe.divisible and len(grads) == 1:
            needs_copy = rehearsal or not (_is_usable(param, batch.device) and _is_usable(grads[0], batch.device))
            most = placement.batch_elements if needs_copy else placement.piece_elements
            if param.numel() > most:
                return self._run_pieces(batch, numbers, state, most, rehearsal)
        matrix = batch.recipe.passes[0][1]
        matrices = {"weight": matrix, **{key: each.matrix for key, each in batch.recipe.stored.items()}}
        return self._run_stacked(batch, numbers, {"weight": batch.params, **state}, grads, matrices, {}, rehearsal)

    def _run_pieces(self, batch: StackedBatch, numbers: Numbers, state: Rows, most: int, rehearsal: bool) -> Tensors:
        recipe, param = batch.recipe, batch.params[0]
        assert param.grad is not None
        dtype = working_dtype(recipe.dtype)
        # The CPU converts all that it is given before it sums.
        small = _cut(param, param.grad, batch.placement.batch_elements, 1)
        norms = torch.stack([torch.linalg.vector_norm(grad.to(dtype)) for _, _, grad in small])
        whole_grad_sq = norms.square().sum().view(1, 1, 1).to(batch.device)
        if batch.shard is not None:
            whole_grad_sq = self._collectives.sum(whole_grad_sq, batch.shard.group)
        kernel, (_, width) = recipe.passes[0]
        results: Tensors = {}
        for start, weight, grad in _cut(param, param.grad, most, recipe.unit):
            stop = start + weight.numel()
            matrix = (1, stop - start) if kernel.flat else ((stop - start) // width, width)
            rows, matrices = {"weight": [weight]}, {"weight": matrix}
            extra = {"key": moved_on(batch.noise_keys, start), "whole_grad_sq": whole_grad_sq}
            if stop < param.numel():  # only the last piece may advance the counters
                extra["skips"] = torch.zeros_like(batch.noise_keys)
            for key, (whole,) in state.items():
                spec = recipe.stored[key].spec
                if spec.extent is Extent.SCALAR:
                    span = whole if stop == param.numel() else whole.clone()
                else:
                    every = width if spec.extent is Extent.ROW else spec.every
                    span = whole.view(-1)[start // every : -(-stop // every)]
                height = spec.matrix(*matrix)[0]
                rows[key], matrices[key] = [span], (height, span.numel() // height)
            latest = self._run_stacked(batch, numbers, rows, [grad], matrices, extra, rehearsal)
            results = latest | {name: results[name] + latest[name] for name in results if name not in _OF_THE_WHOLE}
        return results

    def _run_stacked(
        self,
        batch: StackedBatch,
        numbers: Numbers,
        rows: Rows,
        grads: Sequence[Tensor],
        matrices: Mapping[str, Matrix],
        extra: Tensors,
        rehearsal: bool,
    ) -> Tensors:
        """Stack what cannot be worked on where it lies, run the passes, and copy the stacks back."""
        device, count, homes = batch.device, len(grads), batch.placement.homes
        offloaded = {key: own for key, own in rows.items() if key != "weight" and homes.of(key) != device}
        stacks = {key: _stacked(own, device, copy=rehearsal) for key, own in rows.items() if key not in offloaded}
        offloader = self._offloader_for(batch) if offloaded else None
        version = version_of(rows["weight"][0]) if offloader else 0
        try:
            lent = offloader.lend(offloaded) if offloader else {}
            changing = {key: stack.view(count, *matrices[key]) for key, stack in (stacks | lent).items()}
            grad = _stacked(grads, device, copy=False).view(count, *matrices["weight"])
            skips = batch.skips.index_select(0, batch.index).view(count, 1, 1)
            results = self._run_passes(batch, numbers, {**changing, "grad": grad, "skips": skips, **extra})
            if rehearsal:
                _require_finite(batch, changing)
            elif not batch.recipe.is_dry:
                batch.skips.scatter_(0, batch.index, skips.view(count))
                for key, stack in stacks.items():
                    if stack is not rows[key][0] and key not in batch.recipe.constant_keys:
                        torch._foreach_copy_(list(rows[key]), list(stack.unbind()))
            if offloader:
                offloader.take_back(write_back=not (rehearsal or batch.recipe.is_dry))
        except BaseException:
            if offloader:  # the state follows the weights, which cannot be put back
                offloader.take_back(write_back=version_of(rows["weight"][0]) != version)
            raise
        return results

    def _offloader_for(self, batch: StackedBatch) -> Offloader:
        if batch.device not in self._offloaders:
            self._offloaders[batch.device] = shared_offloader(batch.device, batch.placement.offload_budget_mb)
        return self._offloaders[batch.device]

    def _run_passes(self, batch: StackedBatch, numbers: Numbers, own: Tensors) -> Tensors:
        recipe, count = batch.recipe, len(batch.params)
        tensors = {"key": batch.noise_keys, **own}
        for name in recipe.wants:
            tensors[name] = self._supplier(name, batch, lambda: own["step"])
        if batch.shard is not None and "whole_grad_sq" not in own:
            norms = torch.linalg.vector_norm(own["grad"], dim=(1, 2), keepdim=True, dtype=working_dtype(recipe.dtype))
            tensors["whole_grad_sq"] = self._collectives.sum(norms.square(), batch.shard.group)
        results: Tensors = {}
        for (kernel, matrix), runner in zip(recipe.passes, batch.placement.runners, strict=True):
            if results:
                tensors["weight"] = tensors["weight"].view(count, *matrix)
                tensors["update"] = results.pop("update").reshape(count, *matrix)
                tensors["ok"] = results["ok"]
            results |= self._run_pass(batch, kernel, runner, tensors, numbers)
        return results

    def _run_pass(
        self, batch: StackedBatch, kernel: Kernel, runner: Runner | None, tensors: Tensors, numbers: Numbers
    ) -> Tensors:
        most = batch.placement.batch_elements
        generated = isinstance(runner, GeneratedKernel)
        large = tensors["weight"][0].numel() > most
        in_tiles = large and not generated and kernel.traces and (batch.shard is None or kernel.elementwise)
        if runner is None and not in_tiles:
            if batch.shard is None:
                return kernel(tensors, numbers.by_name)
            return self._run_on_shards(batch, kernel, tensors, numbers)
        if kernel.grad_dtype is not None and "whole_grad_sq" not in tensors:  # to a traced kernel, 0 means untold
            tensors = {**tensors, "whole_grad_sq": numbers.vector.new_zeros(len(batch.params), 1, 1)}
        if runner is None or in_tiles:
            return interpreter(trace(kernel))(tensors, numbers.vector, most)
        if isinstance(runner, GeneratedKernel):
            self.launches += runner.sweeps
        update = {"update": tensors["update"].contiguous()} if "update" in tensors else {}
        return runner(tensors | update, numbers)

    def _run_on_shards(self, batch: StackedBatch, kernel: Kernel, tensors: Tensors, numbers: Numbers) -> Tensors:
        shard = batch.shard
        assert shard is not None
        if kernel.multiplies_matrices:

            def work(whole: Tensor, members: slice) -> Tensor:
                own = {"key": batch.whole_keys[members], "step": tensors["step"][members], "ok": tensors["ok"][members]}
                return kernel({**own, "weight": whole, "update": whole}, numbers.by_name)["update"]

            return {
                "update": self._collectives.on_whole_matrices(tensors["update"], shard, batch.members[0].index, work)
            }
        token = SHARD_SUMS.set(ShardSums(partial(self._collectives.sum, group=shard.group), math.prod(shard.shape)))
        try:
            return kernel(tensors, numbers.by_name)
        finally:
            SHARD_SUMS.reset(token)


def _wait_for(cards: set[Card]) -> None:
    for card in cards:
        card.synchronize()
    cards.clear()


@cache
def _keep_freed_memory() -> None:
    """Free one large, untouched block, as any real model soon does.

    glibc then keeps blocks up to that size. Otherwise it hands each batch's temporaries back to the system, and
    faulting them in again takes longer than the arithmetic.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _is_usable(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device == device and is_dense(tensor) and tensor.data_ptr() != 0


def _stacked(rows: Sequence[Tensor], device: torch.device, *, copy: bool) -> Tensor:
    """A contiguous stack, or the only row itself if that will do."""
    if len(rows) == 1 and not copy and _is_usable(rows[0], device):
        return rows[0]
    return torch.stack(list(rows)).to(device).contiguous()


def _cut(weight: Tensor, grad: Tensor, most: int, unit: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Pieces with their first element's place, which is a multiple of `unit`."""
    if weight.is_contiguous() and grad.is_contiguous():
        weight, grad = weight.view(-1), grad.view(-1)
    row = weight.numel() // len(weight)
    least = unit // math.gcd(unit, row)
    rows = max(1, most // row // least) * least
    for start in range(0, len(weight), rows):
        yield start * row, weight[start : start + rows], grad[start : start + rows]


def _require_finite(batch: StackedBatch, tensors: Tensors) -> None:
    floats = {key: values for key, values in tensors.items() if values.is_floating_point()}
    finite = torch.stack([values.isfinite().flatten(1).all(1) for values in floats.values()]).tolist()
    for key, flags in zip(floats, finite, strict=True):
        if not all(flags):
            raise StepError(
                f"The step would leave NaN or Inf in the {key} of {batch.members[flags.index(False)].label}."
            )
