"""Proves that nobody can have changed an optimizer's state, so that a step need not read all of it again.

Reading a tensor's address misses the processor's cache, and for a LoRA's state that takes longer than a card takes to
step. But state can be changed only through a reference to it. A trainer either kept one, which reference counts show, or
gets one from `optimizer.state`, which calls `expose`.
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

COUNTS_ALIASES = hasattr(torch._C, "_storage_Use_Count")  # older CPU builds cannot, and so get no proof

_PATIENCE = 50  # checks that go by without another attempt, once a trainer has been found to hold some state
_exposures = 0


def expose() -> None:
    """Some optimizer's state has been changed, or handed out."""
    global _exposures
    _exposures += 1


def exposures() -> int:
    """What was checked at another count may have been freed."""
    return _exposures


def expose_if_held(optimizer: Any) -> None:
    """Call it before each step. Whoever holds the mapping of states can reach all of them unseen."""
    if _mapping_references(optimizer) != _OWN_MAPPING_REFERENCES:
        expose()


class Untouched:
    """For one batch. `holds` says whether its state is certain to be as it was when `checked` was last called."""

    def __init__(self, params: Sequence[Tensor], state_of: StateOf) -> None:
        self._params, self._state_of = params, state_of
        self._checked_at = self._proven_at = -1
        self._waits = 0
        self._watches: list[weakref.ref[Any]] = []
        self._freed: list[weakref.ref[Any]] = []

    def holds(self) -> bool:
        return self._proven_at == _exposures and not self._freed

    def checked(self, state: Mapping[Tensor, Any]) -> None:
        """Call it after a check of the state has passed, with no reference left to any part of it."""
        was_quiet, self._checked_at, self._proven_at = self._checked_at == _exposures, _exposures, -1
        self._watches = []
        self._waits = max(0, self._waits - 1)
        # Only a step with no exposure shows that nobody holds the mapping.
        if not (was_quiet and COUNTS_ALIASES) or self._waits:
            return
        if _references(state, self._params, self._state_of) != _OWN_REFERENCES:
            self._waits = _PATIENCE
            return
        # Code that finds tensors through the garbage collector needs no reference. It must not get at freed memory.
        self._freed = []
        tensors = chain.from_iterable(map(self._state_of, map(state.get, self._params)))
        self._watches = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in tensors]
        self._proven_at = self._checked_at


def _mapping_references(optimizer: Any) -> tuple[int, int]:
    attributes = vars(optimizer)
    return sys.getrefcount(attributes), sys.getrefcount(attributes["state"])


def _references(state: Mapping[Any, Any], params: Sequence[Any], state_of: StateOf) -> list[int]:
    """The most that there are to any parameter's state, to any tensor in it, and to any of their storages."""
    states = list(map(state.get, params))
    tensors = list(chain.from_iterable(map(state_of, states)))
    storages = list(map(Tensor.untyped_storage, tensors))
    strong = [max(map(sys.getrefcount, each)) for each in (states, tensors, storages)]
    aliases = max(torch._C._storage_Use_Count(each._cdata) for each in storages)
    return [*strong, aliases, max(map(weakref.getweakrefcount, tensors))]


# What those give when nobody else holds anything. It depends on the versions of Python and torch.
_OWN_MAPPING_REFERENCES = _mapping_references(SimpleNamespace(state={}))
_OWN_REFERENCES = COUNTS_ALIASES and _references({0: {0: torch.zeros(1, device="cpu")}}, [0], dict.values)
