"""Runs the batches of a step, in place or as stacks."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.batch import Batch, Rows, StackedBatch, State
from stepforge.engine.exchange import Exchange
from stepforge.engine.in_place import InPlaceBatch
from stepforge.engine.kernel import Tensors, without_autocast
from stepforge.engine.numbers import Numbers
from stepforge.engine.pairs import BatchFactors, prepare_together
from stepforge.engine.passes import NOT_BEGUN, Begun, PassRunner, Supplier
from stepforge.engine.pieces import piece_size, run_in_pieces
from stepforge.engine.planner import BatchStep
from stepforge.engine.shard_kernels import ShardKernel, lean_program
from stepforge.engine.sharded_passes import ShardedPasses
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
        sharded = ShardedPasses(collectives)
        self._transfers, self._passes = Transfers(), PassRunner(supplier, sharded)
        self._stacks = StackRunner(self._passes, self._transfers, sharded)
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

    def run_all(self, batch_steps: Sequence[BatchStep], *, rehearsal: bool = False) -> Iterator[tuple[Batch, Tensors]]:
        """Step the batches in turn, and yield each with its `ok` and its tallies, which have a value for each member.

        A rehearsal works on copies, and raises `StepError` if the result is not finite.
        """
        sums = self._add_up([each for each in batch_steps if each.batch.sums])
        for cohort, together in groupby(batch_steps, lambda each: each.batch.cohort):
            steps = list(together)
            prepared = prepare_together(cohort, list(map(self._factors, steps))) if cohort else []
            for each in steps:
                begun = prepared.pop(0) if cohort else sums.get(each.batch, NOT_BEGUN)
                if not each.batch.is_idle:
                    yield each.batch, self._run(each, begun, rehearsal=rehearsal)

    def _run(self, batch_step: BatchStep, begun: Begun, *, rehearsal: bool) -> Tensors:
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

    def _add_up(self, batch_steps: Sequence[BatchStep]) -> dict[Batch, Begun]:
        """Find the shards' sums over all ranks. Returns those of the stacked batches; the others point at theirs."""
        if not batch_steps:
            return {}
        batches = [each.batch for each in batch_steps]
        exchange = Exchange.begin(batches)
        for number in range(exchange.rounds):
            for position, each in enumerate(batch_steps):
                self._run_round(each, number, exchange, position)
            exchange.add_up(number, self._collectives)
        return {batch: NOT_BEGUN._replace(given=exchange.read(position)) for position, batch in enumerate(batches)}

    def _run_round(self, batch_step: BatchStep, number: int, exchange: Exchange, position: int) -> None:
        batch, numbers, state, *_ = batch_step
        kernel = batch.items[0].recipe.passes[0][0]
        assert isinstance(kernel, ShardKernel)
        if number >= len(kernel.rounds):
            return
        followed = _followed(batch_step)
        if isinstance(batch, InPlaceBatch):
            given = {name: self._supplier(name, batch, partial(batch.steps_done, state)) for name in batch.wants}
            if batch.pinned:
                self._transfers.busy_cards.add(batch.pinned.card)
            self._launches_in_place += batch.rounds[number][0].sweeps
            batch.run_round(number, numbers, given, self.scratch)
            return
        assert isinstance(batch, StackedBatch)
        keys = {"grad", *["step"] * bool(batch.recipe.wants)}
        keys |= {spec.key for spec in lean_program(kernel.rounds[number]).inputs}
        with torch.no_grad(), without_autocast(batch.device):
            stacks = self._stacks.read(batch, _rows(batch, followed), keys, copy=False) | exchange.read(position)
            self._passes.run_round(kernel.rounds[number], batch, numbers, stacks)
            exchange.write(position, number, stacks)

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
        return run(whole) if size is None else run_in_pieces(run, batch, state, size, begun)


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
