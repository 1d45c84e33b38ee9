"""Runs the batches of a step, in place or as stacks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.batch import Batch, Rows, StackedBatch, State
from stepforge.engine.in_place import InPlaceBatch
from stepforge.engine.kernel import Tensors, without_autocast
from stepforge.engine.numbers import Numbers
from stepforge.engine.pairs import BatchFactors, prepare_together
from stepforge.engine.passes import NOT_BEGUN, Begun, PassRunner, Supplier
from stepforge.engine.pieces import piece_size, run_in_pieces
from stepforge.engine.planner import BatchStep
from stepforge.engine.shards import Collectives
from stepforge.engine.stacking import StackRunner, operands_of
from stepforge.engine.transfers import Transfers
from stepforge.engine.untouched import exposures
from stepforge.errors import StepError


class Executor:
    """Steps one optimizer's batches. `flush()` waits until their offloaded state is back in host memory."""

    def __init__(self, supplier: Supplier, collectives: Collectives) -> None:
        _keep_freed_memory()
        self.scratch = Scratch()
        self._supplier, self._collectives = supplier, collectives
        self._transfers, self._passes = Transfers(), PassRunner(supplier, collectives)
        self._stacks = StackRunner(self._passes, self._transfers)
        self._launches_in_place = 0
        self.flush = self._transfers.flush  # every step calls it, so it has no method in between

    @property
    def launches(self) -> int:
        """How many sweeps of generated kernels have been launched so far."""
        return self._launches_in_place + self._passes.launches

    @property
    def buffer_bytes(self) -> int:
        """The device memory that the offloading buffers take."""
        return self._transfers.buffer_bytes

    def run_all(self, batch_steps: Iterable[BatchStep], *, rehearsal: bool = False) -> Iterator[tuple[Batch, Tensors]]:
        """Step the batches in turn, and yield each with the result of `run`."""
        for cohort, together in groupby(batch_steps, lambda each: each.batch.cohort):
            steps = list(together)
            prepared = prepare_together(cohort, list(map(self._factors, steps))) if cohort else []
            for each in steps:
                begun = prepared.pop(0) if cohort else NOT_BEGUN
                if not each.batch.is_idle:
                    yield each.batch, self.run(each, begun=begun, rehearsal=rehearsal)

    def run(self, batch_step: BatchStep, *, begun: Begun = NOT_BEGUN, rehearsal: bool = False) -> Tensors:
        """Step a batch, and return `ok` and the tallies, with one value for each member.

        A rehearsal works on copies, and raises `StepError` if the result is not finite.
        """
        batch, numbers, state, *_ = batch_step
        followed = _followed(batch_step)
        if isinstance(batch, InPlaceBatch):
            return self.run_in_place(batch, numbers, state)
        assert isinstance(batch, StackedBatch)
        rows = _rows(batch, followed)
        step = partial(self._run_stacked, batch, numbers, rows, begun, rehearsal=rehearsal)
        with torch.no_grad(), without_autocast(batch.device):
            if batch.placement.offloads or batch.device != batch.params[0].device:
                return self._transfers.guarded(step, batch, rows, rehearsal=rehearsal)
            return step()

    def run_in_place(self, batch: InPlaceBatch, numbers: Numbers, state: Mapping[Tensor, State]) -> Tensors:
        """Launch a batch's kernel. Call it right after `batch.follow`, and keep that call's result alive meanwhile."""
        given = {}
        for name in batch.wants:
            given[name] = self._supplier(name, batch, partial(batch.steps_done, state))
        if batch.pinned:
            self._transfers.busy_cards.add(batch.pinned.card)
        self._launches_in_place += batch.kernel.sweeps
        return batch.run(numbers, given, self.scratch)

    def _factors(self, batch_step: BatchStep) -> BatchFactors:
        batch = batch_step.batch
        assert isinstance(batch, StackedBatch)
        return BatchFactors(batch, batch_step.numbers, _rows(batch, _followed(batch_step)), self._stacks, self._passes)

    def _run_stacked(
        self, batch: StackedBatch, numbers: Numbers, state: Rows, begun: Begun, *, rehearsal: bool
    ) -> Tensors:
        whole = operands_of(batch, state)._replace(begun=begun)
        run = partial(self._stacks.run, batch, numbers, rehearsal=rehearsal)
        size = piece_size(batch, rehearsal=rehearsal)
        return run(whole) if size is None else run_in_pieces(run, batch, state, size, self._collectives)


def _followed(batch_step: BatchStep) -> Any:
    batch, _, state, followed, checked_at = batch_step
    if checked_at != exposures():  # planning a dry run or a rehearsal may have replaced the state
        followed = batch.follow(state)
        if followed is None:
            raise StepError(f"{batch.members[0].label} or a parameter near it was changed during the step.")
    return followed


def _rows(batch: StackedBatch, states: Sequence[State]) -> Rows:
    return {key: [each[key] for each in states] for key in batch.keys}


@cache
def _keep_freed_memory() -> None:
    """Allocate and free one large block, which makes glibc keep freed blocks up to that size.

    Otherwise it returns each batch's temporaries to the system, and faulting them in again takes longer than the
    arithmetic. Any real model soon has the same effect.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
