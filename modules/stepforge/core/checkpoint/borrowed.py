"""Loading without a second copy of the state."""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.batch import State
from stepforge.engine.state import replace_entries

LEAST_BORROWED = 32 * 2**20  # bytes. Less is quicker to copy than to check
IN_PLACE = "stepforge_in_place"  # marks a state dict that stands for the optimizer as it is


class BorrowedState:
    """A load uses the checkpoint's own tensors, until the first step or save replaces them by copies, one at a time.

    By then a trainer has dropped the checkpoint, so each copy frees its original. One that is kept is never written to.
    """

    def __init__(self) -> None:
        self._borrowed: list[tuple[State, str]] = []

    def take(self, optimizer: Optimizer, shared: Sequence[tuple[Tensor, State, str]]) -> None:
        """`shared` lists the loaded state that is also the checkpoint's. Call it before that is installed."""
        was_borrowed = {_address(state.get(key)) for state, key in self._borrowed}
        present = optimizer.state
        borrowed = [
            (state, key)
            for param, state, key in shared
            if (address := _address(state[key])) != _address(present.get(param, {}).get(key)) or address in was_borrowed
        ]
        if sum(state[key].nbytes for state, key in borrowed) < LEAST_BORROWED:
            _copy(borrowed)
        else:
            stepped_elsewhere = set(_addresses_in_others(optimizer))  # it may change before our first step
            _copy([(state, key) for state, key in borrowed if _address(state[key]) in stepped_elsewhere])
        self._borrowed = borrowed

    def settle(self) -> None:
        """Call it before anything writes to the state, or saves it."""
        if self._borrowed:
            _copy(self._borrowed)


def is_accelerate_placing() -> bool:
    """Whether the caller's caller is accelerate's `prepare`, which copies all state to the card and loads it back.

    Our steps put each tensor where it belongs, and offloaded state would not fit there.
    """
    frame = sys._getframe(2)
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("accelerate.optimizer", "__init__")


def in_place() -> dict[str, Any]:
    return {"state": {}, "param_groups": [], IN_PLACE: True}


def is_in_place(state_dict: Any) -> bool:
    return isinstance(state_dict, Mapping) and IN_PLACE in state_dict


@lasting_tensors()
def _copy(places: list[tuple[State, str]]) -> None:
    """Empties the list as it goes, so that after running out of memory it goes on where it was."""
    while places:
        state, key = places[-1]
        if _address(state.get(key)):
            replace_entries(state, {key: state[key].clone()})
        places.pop()


def _address(value: Any) -> int:
    """Of the memory that it lies in. 0 if there is none."""
    return value.untyped_storage().data_ptr() if type(value) is Tensor and not value.is_sparse else 0


def _addresses_in_others(own: Optimizer) -> Iterator[int]:
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer) and (states := vars(each).get("state", {})) is not vars(own)["state"]:
            yield from (
                _address(value) for state in states.values() if isinstance(state, dict) for value in state.values()
            )
