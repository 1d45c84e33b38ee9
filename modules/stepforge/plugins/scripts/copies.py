"""The copies of averages that `state_dict()` hands out.

A script expects the model's own tensors there, and may write to them, as in `state_dict()[name].copy_(values)`.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.core.sharding.dtensors import is_dtensor, local_part
from stepforge.errors import StepError


@dataclass(eq=False)
class _Given:
    param: Tensor
    twin: Tensor  # shares the copy's memory and its count of writes
    version: int

    @property
    def is_written(self) -> bool:
        return self.twin._version != self.version


class GivenCopies:
    """Passes a write to a copy on to the model, at the latest when the script lets go of the copy."""

    def __init__(self, write: Callable[[Tensor, Tensor], None]) -> None:
        self._write = write  # takes a parameter, and this rank's new values
        self._given: set[_Given] = set()

    def make(self, param: Tensor, average: Tensor, *, to_host: bool) -> Tensor:
        with torch.inference_mode(False):  # or it would not count its writes
            copy = torch.empty_like(param.detach(), device="cpu" if to_host and not is_dtensor(param) else None)
            twin = local_part(copy).copy_(average)
        self._given.add(given := _Given(param, twin, twin._version))
        weakref.finalize(copy, self._let_go, given).atexit = False
        return copy

    def pass_on_writes(self) -> None:
        for given in list(self._given):
            self._pass_on(given)

    def forget_writes(self) -> None:
        """For a script that edits a `state_dict()` and then loads it."""
        for given in list(self._given):
            given.version = given.twin._version

    def refuse_late_writes(self) -> None:
        """Call it before a step. From then on the copies are the script's own, and no longer the model's weights."""
        given, self._given = self._given, set()
        if any(each.is_written for each in list(given)):
            raise StepError(
                "The script has written to a tensor of state_dict(), which was a copy of the averaged weights, so the "
                "model did not change. Have it call load_state_dict, or use an optimizer that keeps no average."
            )

    def _let_go(self, given: _Given) -> None:
        if given in self._given:
            self._given.discard(given)
            self._pass_on(given)

    def _pass_on(self, given: _Given) -> None:
        if given.is_written:
            self._write(given.param, given.twin)
            given.version = given.twin._version
