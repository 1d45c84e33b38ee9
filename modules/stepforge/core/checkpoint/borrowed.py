"""Loading without a second copy of the state."""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from traceback import walk_stack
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

    By then the checkpoint is usually dropped, so each copy frees its original. If it is kept, it is never written to.
    """

    def __init__(self) -> None:
        self._borrowed: list[tuple[State, str]] = []

    def take(self, optimizer: Optimizer, shared: Sequence[tuple[Tensor, State, str]]) -> None:
        """Borrow the loaded tensors in `shared`, which are the checkpoint's own. Call it before they are installed."""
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
        """Copy what is still borrowed. Call it before anything writes to the state, or saves it."""
        if self._borrowed:
            _copy(self._borrowed)


def placing_accelerator() -> Any:
    """The state of accelerate, if the caller's caller is its `prepare`, which copies all state to the card and back.

    Our steps put each tensor where it belongs, and offloaded state would not fit there.
    """
    frame = sys._getframe(2)
    is_placing = (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("accelerate.optimizer", "__init__")
    return frame.f_locals["self"].accelerator_state if is_placing else None


def is_asked_only_for_state() -> bool:
    """Whether the caller's step is the one with which torch.distributed.checkpoint makes a new optimizer's state.

    torch sets the rates to zero for it, but some rules would move the weights all the same.
    """
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in walk_stack(sys._getframe()))


def in_place() -> dict[str, Any]:
    """A state dict that stands for the optimizer as it is. Loading it does nothing."""
    return {"state": {}, "param_groups": [], IN_PLACE: True}


def is_in_place(state_dict: Any) -> bool:
    return isinstance(state_dict, Mapping) and IN_PLACE in state_dict


@lasting_tensors()
def _copy(entries: list[tuple[State, str]]) -> None:
    """Copy each entry and drop it from the list, so that a retry after running out of memory does only the rest."""
    while entries:
        state, key = entries[-1]
        if _address(state.get(key)):
            replace_entries(state, {key: state[key].clone()})
        entries.pop()


def _address(value: Any) -> int:
    """The address of a tensor's storage, or 0 if the value has none."""
    return value.untyped_storage().data_ptr() if type(value) is Tensor and not value.is_sparse else 0


def _addresses_in_others(own: Optimizer) -> Iterator[int]:
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer) and (states := vars(each).get("state", {})) is not vars(own)["state"]:
            yield from (
                _address(value) for state in states.values() if isinstance(state, dict) for value in state.values()
            )
