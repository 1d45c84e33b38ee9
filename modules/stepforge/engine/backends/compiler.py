"""Picks the back end for compiled steps: generated kernels, then torch.compile, then eager code.

A kernel is built and compared with its eager form on scratch tensors, so a failure cannot touch the user's.
"""

import threading
from typing import NamedTuple

import torch

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.backends import inductor
from stepforge.engine.backends.audit import CompiledKernelMismatchError, Runner, audit
from stepforge.engine.backends.generated import GeneratedKernel, target_for
from stepforge.engine.backends.generated.target import ToolchainError
from stepforge.engine.kernel import Kernel, without_autocast
from stepforge.engine.numbers import Numbers
from stepforge.errors import CompileFallbackWarning
from stepforge.notices import note_once, warn

_TITLES = {"generated": "Generated kernels", "inductor": "torch.compile"}
UNASKED = "unasked"  # torch.compile takes minutes to start, so only a user's own choice brings it in
_TRIED = {UNASKED: ("generated",), "auto": ("generated", "inductor")}

_lock = threading.RLock()
_audited: dict[tuple[str, Kernel, torch.device], Runner] = {}


class BackendChoice(NamedTuple):
    name: str  # "generated", "inductor" or "eager"
    why: str


class Compiler:
    """One optimizer's compiled kernels. A back end that has failed on a type of device is not tried there again."""

    def __init__(self) -> None:
        self.choices: dict[str, BackendChoice] = {}  # by device type
        self.failures: dict[str, str] = {}  # likewise
        self._runners: dict[tuple[Kernel, torch.device, str], Runner | None] = {}
        self._refusals: dict[tuple[str, str], str] = {}

    @property
    def kernels(self) -> int:
        return len(set(self._runners.values()) - {None})

    def runner(self, kernel: Kernel, numbers: Numbers, wanted: str) -> Runner | None:
        """The compiled kernel, or None where no back end that `wanted` allows can build it."""
        key = (kernel, numbers.device, wanted)
        if key not in self._runners:
            self._runners[key] = self._first_that_works(kernel, numbers, wanted)
        return self._runners[key]

    def _first_that_works(self, kernel: Kernel, numbers: Numbers, wanted: str) -> Runner | None:
        kind, reasons = numbers.device.type, []
        for backend in _TRIED.get(wanted, (wanted,)):
            if (backend, kind) not in self._refusals:
                try:
                    runner = _built(backend, kernel, numbers)
                except Exception as error:
                    advice = inductor.version_advice() if backend == "inductor" else ""
                    self._refusals[backend, kind] = f"{_TITLES[backend]} failed. {_explain(backend, error)}{advice}"
                else:
                    if isinstance(runner, GeneratedKernel):
                        reasons.append(f"They are built by {runner.target.version}, and agree with eager code.")
                    self._announce(kind, BackendChoice(backend, " ".join(reasons) or "compile_backend asks for it."))
                    return runner
            reasons.append(self._refusals[backend, kind])
        first, why = not self.failures, " ".join(reasons)
        self.failures[kind], self.choices[kind] = why, BackendChoice("eager", why)
        if first and wanted == UNASKED:
            note_once(f"Steps on {kind} run eagerly, which is right but slower. {why}")
        elif first:
            message = f"Compiling failed on {numbers.device}, so the optimizer runs eagerly: right, but slower."
            warn(f"{message} {why}", CompileFallbackWarning)
        return None

    def _announce(self, kind: str, choice: BackendChoice) -> None:
        if self.choices.get(kind) != choice:
            self.choices[kind] = choice
            how = "generated kernels" if choice.name == "generated" else "torch.compile"
            note_once(f"Steps on {kind} use {how}. {choice.why}")


def _built(backend: str, kernel: Kernel, numbers: Numbers) -> Runner | None:
    if backend == "inductor" and kernel.unrolled > 1:  # it would take minutes
        return None
    device = numbers.device
    with _lock, lasting_tensors(), without_autocast(device):
        if (backend, kernel, device) not in _audited:
            generates = backend == "generated"
            runner = (
                GeneratedKernel(kernel, device, target_for(device)) if generates else inductor.build(kernel, numbers)
            )
            audit(kernel, runner, numbers)
            _audited[backend, kernel, device] = runner
        return _audited[backend, kernel, device]


def _explain(backend: str, error: Exception) -> str:
    """The cause of a failure to compile, and its cure."""
    if isinstance(error, ToolchainError):
        return str(error)
    if backend == "generated" or isinstance(error, CompiledKernelMismatchError):
        return f"Cause: {type(error).__name__}: {error}. Cure: Please report this, with `stepforge doctor --report`."
    return inductor.explain(error)
