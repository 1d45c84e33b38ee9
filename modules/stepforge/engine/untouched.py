"""Proves that an optimizer's state has not changed, so that a step can skip checking it.

Reading each tensor's address misses the CPU's cache, and for a LoRA that takes longer than the card's step. But state
can be changed only through a reference. Either the trainer has kept one, which reference counts show, or it gets one
from `optimizer.state`, which calls `expose`.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

StateOf = Callable[[Any], Iterable[Tensor]]

COUNTS_ALIASES = hasattr(torch._C, "_storage_Use_Count")  # without it, as in older CPU builds, every step checks

_PATIENCE = 50  # checks to wait before the next attempt at a proof, once a trainer was found holding state
_exposures = 0


def expose() -> None:
    """Note that some optimizer's state has been changed or handed out, which voids all proofs."""
    global _exposures
    _exposures += 1


def exposures() -> int:
    """The count of `expose` calls. Addresses that were checked at another count may be stale."""
    return _exposures


def expose_if_held(optimizer: Any) -> None:
    """Call `expose` if anyone else holds the `state` mapping, and so could edit it. Use it before each step."""
    if _mapping_references(optimizer) != _OWN_MAPPING_REFERENCES:
        expose()


class Untouched:
    """The proof for one batch. `holds` is true if its state is certainly as it was at the last `checked`."""

    def __init__(self, params: Sequence[Tensor], state_of: StateOf) -> None:
        self._params, self._state_of = params, state_of
        self._checked_at = self._proven_at = -1
        self._waits = 0
        self._watches: list[weakref.ref[Any]] = []
        self._freed: list[weakref.ref[Any]] = []

    def holds(self) -> bool:
        return self._proven_at == _exposures and not self._freed

    def checked(self, state: Mapping[Tensor, Any]) -> None:
        """Attempt a proof. Call it after the state has passed a check, while holding no reference to the state."""
        was_quiet, self._checked_at, self._proven_at = self._checked_at == _exposures, _exposures, -1
        self._watches = []
        self._waits = max(0, self._waits - 1)
        # Only a step with no exposure shows that nobody holds the mapping.
        if not (was_quiet and COUNTS_ALIASES) or self._waits:
            return
        if _references(state, self._params, self._state_of) != _OWN_REFERENCES:
            self._waits = _PATIENCE
            return
        # Code can still reach tensors through the garbage collector, so watch for any storage that it frees.
        self._freed = []
        tensors = chain.from_iterable(map(self._state_of, map(state.get, self._params)))
        self._watches = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in tensors]
        self._proven_at = self._checked_at


def _mapping_references(optimizer: Any) -> tuple[int, int]:
    attributes = vars(optimizer)
    return sys.getrefcount(attributes), sys.getrefcount(attributes["state"])


def _references(state: Mapping[Any, Any], params: Sequence[Any], state_of: StateOf) -> list[int]:
    """The highest counts of references to the parameters' state dicts, their tensors and their storages."""
    states = list(map(state.get, params))
    tensors = list(chain.from_iterable(map(state_of, states)))
    storages = list(map(Tensor.untyped_storage, tensors))
    strong = [max(map(sys.getrefcount, each)) for each in (states, tensors, storages)]
    aliases = max(torch._C._storage_Use_Count(each._cdata) for each in storages)
    return [*strong, aliases, max(map(weakref.getweakrefcount, tensors))]


# The counts when nobody else holds a reference. They depend on the versions of Python and torch.
_OWN_MAPPING_REFERENCES = _mapping_references(SimpleNamespace(state={}))
_OWN_REFERENCES = COUNTS_ALIASES and _references({0: {0: torch.zeros(1, device="cpu")}}, [0], dict.values)
