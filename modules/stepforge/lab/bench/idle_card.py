"""A card that does nothing, for timing and counting the real CUDA launch code on any machine."""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from stepforge.engine import plans
from stepforge.engine.backends.audit import Runner
from stepforge.engine.backends.compiler import Compiler
from stepforge.engine.backends.generated import GeneratedKernel
from stepforge.engine.backends.generated.cuda import CudaTarget, entry_names
from stepforge.engine.backends.generated.driver import Driver
from stepforge.engine.backends.generated.frame import Frame
from stepforge.engine.backends.generated.target import Launch
from stepforge.engine.kernel import Kernel
from stepforge.engine.numbers import Numbers


def idle_card(*, wanted: bool = True) -> AbstractContextManager[Any]:
    """An optimizer that is made meanwhile takes its CPU tensors through everything up to the driver, and no further."""
    return patch.object(plans, "Compiler", _IdleCompiler) if wanted else nullcontext()


class _IdleDriver(Driver):
    def __init__(self) -> None:
        # Any C function will do that returns 0 at once, so that Python still converts and passes each argument.
        self._launch_kernel = self._get_context = ctypes.pythonapi.PyErr_CheckSignals
        self._context = ctypes.c_void_p()


class _IdleTarget(CudaTarget):
    def __init__(self) -> None:
        self._device, self._ordinal, self._driver, self.version = torch.device("cpu"), 0, _IdleDriver(), "no compiler"

    def build(self, frame: Frame) -> Launch:
        return self._launcher(frame, [ctypes.c_void_p() for _ in entry_names(frame)], current_stream=abs)

    def _staged(self, cells: Tensor) -> Tensor:
        return cells.clone()  # as pinning does


class _IdleCompiler(Compiler):
    def __init__(self) -> None:
        super().__init__()
        self._built: dict[Kernel, Runner] = {}

    def _build(self, backend: str, kernel: Kernel, numbers: Numbers) -> Runner:
        if kernel not in self._built:
            self._built[kernel] = GeneratedKernel(kernel, numbers.device, _IdleTarget())
        return self._built[kernel]

    def _announce(self, kind: str, choice: Any) -> None:
        self.choices[kind] = choice
