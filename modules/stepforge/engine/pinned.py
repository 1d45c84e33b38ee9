"""Pinned host memory that a card's kernels access directly, so that offloaded state needs no copies."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.backends.generated.target import ToolchainError
from stepforge.engine.state import replace_entries
from stepforge.engine.untouched import expose
from stepforge.notices import note

_ALIGNMENT = 64
# Pinning is slow, so small tensors share blocks. A larger tensor would leave too much of a block unused.
_SHARED_BLOCK = 16 * 2**20
_LARGEST_SHARER = _SHARED_BLOCK // 16


class PinningError(RuntimeError):
    """Pinned memory has run out. The step must be planned again, with offloading buffers."""


@runtime_checkable
class Card(Protocol):
    """A target whose kernels can access pinned host memory."""

    def pinned(self, size: int) -> Any:
        """Allocate a pinned buffer. It is freed once nothing refers to it and the card has finished with it."""

    def synchronize(self) -> None: ...


class PinnedMemory:
    """One card's pinned blocks. Each lives as long as a tensor in it, so dropping the state frees the memory."""

    def __init__(self, card: Card) -> None:
        self.card, self.has_failed = card, False
        self._addresses: set[int] = set()  # of the tensors in live blocks
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._shared: Callable[[], Any] = lambda: None

    def holds(self, tensors: Iterable[Tensor]) -> bool:
        """Whether all of these tensors are in this memory."""
        return self._addresses.issuperset(map(Tensor.data_ptr, tensors))

    @lasting_tensors()
    def pin(self, state: dict[str, Any], keys: Iterable[str]) -> None:
        """Move these contiguous host tensors into pinned memory. After one failure, it always raises `PinningError`."""
        try:
            if not self.has_failed:
                moved = {key: self._copy_of(state[key]) for key in keys if not self.holds([state[key]])}
                replace_entries(state, moved)
                return
        except ToolchainError:
            self._give_up()
        raise PinningError

    def _give_up(self) -> None:
        """Unpin every optimizer's state, since the offloading buffers and the trainer need pinned memory too."""
        self.has_failed = True
        self.card.synchronize()
        expose()
        for tensor in self._tensors.values():
            if tensor.is_cpu and self.holds([tensor]):
                tensor.data = tensor.clone()
        note("There is too little pinned memory for the offloaded state, so it goes through buffers, more slowly.")

    def _copy_of(self, tensor: Tensor) -> Tensor:
        size = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        block = self._shared() if size <= _LARGEST_SHARER else self._new_block(size)
        if block is None or block.used + size > len(block):
            block = self._new_block(_SHARED_BLOCK)
            self._shared = weakref.ref(block)
        # Each tensor gets its own storage, because saving a tensor writes its whole storage.
        copy = torch.frombuffer(block, dtype=tensor.dtype, count=tensor.numel(), offset=block.used)
        copy = copy.view(tensor.shape).data  # no longer a view, whose base would keep the block alive
        block.used += size
        block.addresses.append(copy.data_ptr())
        self._addresses.add(copy.data_ptr())
        self._tensors[copy.data_ptr()] = copy
        return copy.copy_(tensor)

    def _new_block(self, size: int) -> Any:
        block = self.card.pinned(size)
        block.used, block.addresses = 0, []
        weakref.finalize(block, self._addresses.difference_update, block.addresses)
        return block


_by_device: dict[torch.device, PinnedMemory] = {}


def pinned_memory(device: torch.device, card: Card) -> PinnedMemory:
    """The pinned memory of a device, which all optimizers share."""
    return _by_device.get(device) or _by_device.setdefault(device, PinnedMemory(card))


def has_failed_to_pin(device: torch.device) -> bool:
    return device in _by_device and _by_device[device].has_failed
