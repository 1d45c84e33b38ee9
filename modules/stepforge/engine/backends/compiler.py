"""Picks the back end for compiled steps: generated kernels, then torch.compile, then eager code.

A kernel is built and compared with its eager form on scratch tensors, so a failure cannot touch the user's.
"""

import threading
from contextlib import suppress
from typing import NamedTuple

import torch

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.backends import inductor
from stepforge.engine.backends.audit import CompiledKernelMismatchError, Runner, audit
from stepforge.engine.backends.generated import GeneratedKernel, target_for
from stepforge.engine.backends.generated.target import CardFullError, ToolchainError
from stepforge.engine.ir.graph import UntraceableError
from stepforge.engine.kernel import Kernel, without_autocast
from stepforge.engine.numbers import Numbers
from stepforge.errors import CompileFallbackWarning
from stepforge.notices import note_once, warn
from stepforge.utils.commands import own_command

_TITLES = {"generated": "Generated kernels", "inductor": "torch.compile"}
UNASKED = "unasked"  # the default, which leaves out torch.compile because that takes minutes to start
_TRIED = {UNASKED: ("generated",), "auto": ("generated", "inductor")}
_OUT_OF_MEMORY = (CardFullError, torch.OutOfMemoryError)

_lock = threading.RLock()
_audited: dict[tuple[str, Kernel, torch.device], Runner] = {}


class BackendChoice(NamedTuple):
    """The back end that steps on a type of device use, and the reason for it."""

    name: str  # "generated", "inductor" or "eager"
    why: str


class Compiler:
    """Builds one optimizer's kernels. A back end that has failed on a type of device is not tried there again.

    A lack of memory is the exception, because kernels are first needed when the card is at its fullest.
    """

    def __init__(self) -> None:
        self.choices: dict[str, BackendChoice] = {}  # by device type
        self.failures: dict[str, str] = {}  # likewise
        self._runners: dict[tuple[Kernel, torch.device, str], Runner | None] = {}
        self._refusals: dict[tuple[str, str], str] = {}
        self._lacked_memory: set[tuple[str, str]] = set()
        self._steps_waited, self._steps_to_wait = 0, 1
        self._has_told = False

    @property
    def kernels(self) -> int:
        return len(set(self._runners.values()) - {None})

    def runner(self, kernel: Kernel, numbers: Numbers, wanted: str) -> Runner | None:
        """The compiled kernel, or None where no back end that `wanted` allows can build it."""
        key = (kernel, numbers.device, wanted)
        if key not in self._runners:
            self._runners[key] = self._first_that_works(kernel, numbers, wanted)
        return self._runners[key]

    def generated(self, kernel: Kernel, numbers: Numbers) -> GeneratedKernel | None:
        """The generated kernel or None, with no fallback. Only `runner` reports failures."""
        runner = self._attempt("generated", kernel, numbers)
        return runner if isinstance(runner, GeneratedKernel) else None

    def is_due_to_retry(self) -> bool:
        """Count a step. After 1, 2, 4, ... steps, forget the failures for lack of memory and return True."""
        self._steps_waited += bool(self._lacked_memory)
        if self._steps_waited < self._steps_to_wait:
            return False
        self._steps_waited, self._steps_to_wait = 0, 2 * self._steps_to_wait
        for backend, kind in self._lacked_memory:
            del self._refusals[backend, kind]
            self.failures.pop(kind, None)
        self._lacked_memory, self._runners = set(), {}
        return True

    def _attempt(self, backend: str, kernel: Kernel, numbers: Numbers) -> Runner | None:
        key = (backend, numbers.device.type)
        if key in self._refusals:
            return None
        try:
            return self._build(backend, kernel, numbers)
        except Exception as error:
            advice = inductor.version_advice() if backend == "inductor" else ""
            if isinstance(error, _OUT_OF_MEMORY):
                self._lacked_memory.add(key)
                advice = " It will be tried again in a later step."
            self._refusals[key] = f"{_TITLES[backend]} failed. {_explain(backend, error)}{advice}"
            return None

    def _build(self, backend: str, kernel: Kernel, numbers: Numbers) -> Runner | None:
        with suppress(CardFullError):
            return _built(backend, kernel, numbers)
        torch.cuda.empty_cache()  # the driver cannot use the memory that torch has cached
        return _built(backend, kernel, numbers)

    def _first_that_works(self, kernel: Kernel, numbers: Numbers, wanted: str) -> Runner | None:
        kind, reasons = numbers.device.type, []
        for backend in _TRIED.get(wanted, (wanted,)):
            runner = self._attempt(backend, kernel, numbers)
            if (backend, kind) not in self._refusals:
                if isinstance(runner, GeneratedKernel):
                    reasons.append(f"They are built by {runner.target.version}, and agree with eager code.")
                self._announce(kind, BackendChoice(backend, " ".join(reasons) or "compile_backend asks for it."))
                return runner
            reasons.append(self._refusals[backend, kind])
            if (backend, kind) in self._lacked_memory:  # the next would take minutes, and run out too
                break
        first, why, self._has_told = not self._has_told, " ".join(reasons), True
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
    if isinstance(error, ToolchainError | UntraceableError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "Cause: The card's memory is full. Cure: Free some of it."
    if backend == "generated" or isinstance(error, CompiledKernelMismatchError):
        report = own_command("doctor", "--report")
        return f"Cause: {type(error).__name__}: {error}. Cure: Please report this, with `{report}`."
    return inductor.explain(error)
