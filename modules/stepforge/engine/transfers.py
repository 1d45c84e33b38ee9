"""Keeps track of the offloaded state that a device may still be using, and waits for it."""

import weakref
from collections.abc import Callable

import torch

from stepforge.engine.ambient import version_of
from stepforge.engine.batch import Rows, StackedBatch
from stepforge.engine.kernel import Tensors
from stepforge.engine.offload import Offloader, shared_offloader
from stepforge.engine.pinned import Card
from stepforge.notices import warn


class Transfers:
    """One optimizer's traffic between host memory and its devices, through buffers or straight from pinned memory."""

    def __init__(self) -> None:
        self.busy_cards: set[Card] = set()  # their kernels may still be writing to pinned state
        self._offloaders: dict[torch.device, Offloader] = {}
        self._in_transit: set[int] = set()  # the ids of parameters whose state may not be back yet
        weakref.finalize(self, _wait_for, self.busy_cards).atexit = False

    @property
    def buffer_bytes(self) -> int:
        """The device memory that the buffers take."""
        return sum(each.nbytes for each in self._offloaders.values())

    def offloader_for(self, batch: StackedBatch) -> Offloader:
        if batch.device not in self._offloaders:
            self._offloaders[batch.device] = shared_offloader(batch.device, batch.placement.offload_budget_mb)
        return self._offloaders[batch.device]

    def guarded(self, step: Callable[[], Tensors], batch: StackedBatch, state: Rows, *, rehearsal: bool) -> Tensors:
        """Call `step` under the offloader's lock, once the batch's state is back from any earlier step.

        If it raises, all transfers are finished first, and a warning says if the batch was partly written.
        """
        if not self._in_transit.isdisjoint(map(id, batch.params)):
            self.flush()
        if not rehearsal:
            self._in_transit.update(map(id, batch.params))
        watched = [batch.params[0], *(own[0] for own in state.values())]
        versions = list(map(version_of, watched))
        try:
            with self.offloader_for(batch).lock:
                return step()
        except BaseException:
            self.flush()
            if list(map(version_of, watched)) != versions:
                others = f" and {len(batch.members) - 1} more" if len(batch.members) > 1 else ""
                warn(
                    f"The step of {batch.members[0].label}{others} was cut short while it was being written, so "
                    "weights and state may be one step apart there. An earlier checkpoint resumes exactly."
                )
            raise

    def copies(self, batch: StackedBatch, state: Rows) -> Tensors:
        """Stacks of offloaded state on the batch's device, which are never written back."""
        offloader = self.offloader_for(batch)

        def copy() -> Tensors:
            try:
                return {key: stack.clone() for key, stack in offloader.lend(state).items()}
            finally:
                offloader.take_back(write_back=False)

        return self.guarded(copy, batch, state, rehearsal=True)

    def flush(self) -> None:
        """Wait until all offloaded state is back in host memory."""
        for offloader in self._offloaders.values():
            offloader.flush()
        self._in_transit.clear()
        _wait_for(self.busy_cards)


def _wait_for(cards: set[Card]) -> None:
    for card in cards:
        card.synchronize()
    cards.clear()
