"""Kernels for the CPU: C, built by GCC or Clang for this processor's vector units."""

import ctypes
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from stepforge.engine.backends.generated import printer
from stepforge.engine.backends.generated.cache import cached
from stepforge.engine.backends.generated.frame import Frame, Tiling
from stepforge.engine.backends.generated.launch_table import LaunchTable
from stepforge.engine.backends.generated.target import Launch, Scratch, ToolchainError, first_error
from stepforge.engine.kernel import Kernel

_CURE = "Install GCC 9 or later, or Clang with OpenMP, or point CC at one."
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLAGS = (
    *(("-march=native", "-mprefer-vector-width=512") if _X86 else ()),
    *("-O3", "-fopenmp", "-fPIC", "-Wno-psabi"),
    # Integers wrap around, and floats round as IEEE says and as the source is written.
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)


def source(frame: Frame) -> str:
    """The complete C source of a kernel."""
    columns = frame.columns
    sweeps = [f"{{tile_{number}, {columns['ends', sweep]}}}" for number, sweep in enumerate(frame.program.sweeps)]
    macros = {
        "ROWS": columns["rows"],
        "COLUMNS": columns["columns"],
        "FIRST_ADDRESS": len(columns) - len(frame.specs),
        "CELLS": len(columns),
        "UNROLLED": frame.program.unrolled,
        "EACH_SWEEP": ", ".join(sweeps),
    }
    return printer.source(frame, "cpu.h", macros) + printer.header("cpu_run.h")


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


class CTarget:
    """Builds kernels with the system's C compiler, and calls them through ctypes."""

    scratch_budget = 4 * 2**20

    def __init__(self) -> None:
        if sys.platform == "win32":  # MSVC lacks the vector types, and MinGW's GCC misaligns them on the stack
            raise ToolchainError("Kernels for the CPU are not generated on Windows.", "Train on an NVIDIA or AMD card.")
        self._command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
        self.version = self._call("--version").partition("\n")[0]
        # The macros list the CPU's features. As part of the cache key, they keep apart machines that share a cache.
        self._macros = self._call("-dM", "-E", "-x", "c", os.devnull)

    @staticmethod
    def tiling(kernel: Kernel) -> Tiling:
        return Tiling(chunk=4096, line=1024, strip=2048)

    def build(self, frame: Frame) -> Launch:
        text = source(frame)
        built = cached("\n".join([*self._command, self.version, self._macros, text]), lambda: self._compile(text))
        # Load a copy, since a change to a loaded file would crash the process.
        with tempfile.TemporaryDirectory(prefix="stepforge-") as folder:
            path = Path(folder, "kernel.so")
            path.write_bytes(built)
            run = ctypes.CDLL(str(path)).run
        run.restype = None

        def launch(table: LaunchTable, numbers: Tensor, scratch: Scratch) -> None:
            if (arguments := table.launches) is None:
                arguments = table.launches = (ctypes.c_int64 * 5)(table.cells.buffer_info()[0], table.count)
            memory = scratch.address("cpu", table.scratch_bytes, _allocate)
            arguments[2], arguments[3], arguments[4] = numbers.data_ptr(), memory, torch.get_num_threads()
            run(arguments)

        return launch

    def _compile(self, text: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="stepforge-") as folder:
            code, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
            code.write_text(text, encoding="utf-8")
            self._call(
                "-Werror=implicit-function-declaration", "-shared", "-x", "c", str(code), "-o", str(library), "-lm"
            )
            return library.read_bytes()

    def _call(self, *arguments: str) -> str:
        try:
            done = subprocess.run(
                [*self._command, *arguments], capture_output=True, text=True, errors="replace", check=False
            )
        except OSError as error:
            raise ToolchainError(
                f"The C compiler {self._command[0]!r} cannot be run: {error.strerror}.", _CURE
            ) from None
        if done.returncode:
            raise ToolchainError(f"The C compiler failed: {first_error(done.stderr)}", _CURE)
        return done.stdout
