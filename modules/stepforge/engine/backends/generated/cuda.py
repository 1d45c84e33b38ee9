"""Kernels for cards: CUDA C, built at run time and launched through the driver, once for each sweep."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.backends.generated import printer
from stepforge.engine.backends.generated.cache import cached
from stepforge.engine.backends.generated.driver import Driver, Launches
from stepforge.engine.backends.generated.frame import Frame, Tiling
from stepforge.engine.backends.generated.launch_table import LaunchTable
from stepforge.engine.backends.generated.nvrtc import ZLUDA_OPTIONS, Nvrtc, RuntimeCompiler
from stepforge.engine.backends.generated.rocm import HipDriver, Hiprtc
from stepforge.engine.backends.generated.target import Launch, Scratch
from stepforge.engine.kernel import Kernel
from stepforge.errors import StepError
from stepforge.storage.formats import Factored

_WARP = 32
_BLOCK = 128
_MOST_ROW_CELLS = 500  # a kernel's arguments may take 4 KB

# A tensor that is one long row, or is cut into blocks of 256 for 8-bit state. A row of a tile is then one block.
_WIDE = Tiling(chunk=2048, line=4 * _WARP, strip=256, band=8, lanes=4)
# A matrix that is as square as possible, for factored state.
_SQUARE = Tiling(chunk=2048, line=4 * _WARP, strip=128, band=16, lanes=4)
# The tensor's own rows. Those of a LoRA may have 16 columns, which would leave most of a wide warp idle.
_NARROW = Tiling(chunk=2048, line=_WARP, strip=128, band=16, lanes=1)


def entry_names(frame: Frame) -> list[str]:
    """The name of each sweep's CUDA kernel."""
    return [f"sweep_{number}" for number in range(len(frame.program.sweeps))]


def source(frame: Frame) -> str:
    """The complete CUDA C source of a kernel."""
    entries = [
        f"ENTRY({name}, tile_{number}, {frame.columns['ends', sweep]})\n"
        for number, (name, sweep) in enumerate(zip(entry_names(frame), frame.program.sweeps, strict=True))
    ]
    macros = {"LANES": frame.tiling.lanes, "BLOCK": _BLOCK, "ROW_CELLS": len(frame.columns) if _row_fits(frame) else 1}
    return printer.source(frame, "cuda.h", macros) + "".join(entries)


def _row_fits(frame: Frame) -> bool:
    return len(frame.columns) <= _MOST_ROW_CELLS


def _toolchain(device: torch.device, ordinal: int) -> tuple[RuntimeCompiler, tuple[str, ...], Driver]:
    """A compiler, its options for this card, and the card's driver."""
    if release := torch.version.hip:
        hiprtc, architecture = Hiprtc(release), torch.cuda.get_device_properties(device).gcnArchName
        return hiprtc, hiprtc.options(architecture), HipDriver(ordinal, release)
    nvrtc = Nvrtc()
    if torch.cuda.get_device_name(device).endswith("[ZLUDA]"):
        return nvrtc, ZLUDA_OPTIONS, Driver(ordinal)
    return nvrtc, nvrtc.options(torch.cuda.get_device_capability(device)), Driver(ordinal)


class CudaTarget:
    """Builds and launches kernels on one card.

    Tables and scratch memory come from torch's allocator, on the stream of the launch. They can therefore be dropped as
    soon as the launch is queued, because any reuse on that stream comes after it.
    """

    scratch_budget = 32 * 2**20  # each further batch costs a launch for every sweep

    def __init__(self, device: torch.device) -> None:
        self._device, self._ordinal = device, torch.cuda.current_device() if device.index is None else device.index
        self._compiler, self._options, self._driver = _toolchain(device, self._ordinal)
        self.version = self._compiler.version

    @staticmethod
    def tiling(kernel: Kernel) -> Tiling:
        if kernel.unrolled > 1 or any(stage.needs_rows for stage in kernel.stages):
            return _NARROW
        return _SQUARE if any(isinstance(each, Factored) for each in kernel.formats) else _WIDE

    def build(self, frame: Frame) -> Launch:
        text = source(frame)
        image = cached(
            "\n".join([self.version, *self._options, text]), lambda: self._compiler.compile(text, self._options)
        )
        functions = self._driver.load(image, entry_names(frame))
        # The public `current_stream` creates an object, and is far slower.
        return self._launcher(frame, functions, torch._C._cuda_getCurrentRawStream)

    def _launcher(self, frame: Frame, functions: list[ctypes.c_void_p], current_stream: Callable[[int], int]) -> Launch:
        driver, ordinal, row_fits, allocate = self._driver, self._ordinal, _row_fits(frame), self._allocate

        def launch(table: LaunchTable, numbers: Tensor, scratch: Scratch) -> None:
            stream = current_stream(ordinal)
            # A replay would write through a table that has been freed. The default stream cannot be captured.
            if stream and torch.cuda.is_current_stream_capturing():
                raise StepError("A step on generated kernels cannot be captured in a CUDA graph. Step outside it.")
            if table.launches is None:
                grids = zip(functions, (-(-tiles * _WARP // _BLOCK) for tiles in table.tiles), strict=True)
                table.launches = Launches(grids, _BLOCK, table.count, table.cells.buffer_info()[0])
            cells = 0 if row_fits and table.count == 1 else self._uploaded(table, stream).data_ptr()
            memory = scratch.address((ordinal, stream), table.scratch_bytes, allocate)
            driver.launch(table.launches, stream, cells, numbers.data_ptr(), memory)

        return launch

    def pinned(self, size: int) -> "ctypes.Array[ctypes.c_char]":
        """Allocate host memory that this card's kernels can access directly."""
        return self._driver.pinned(size)

    def synchronize(self) -> None:
        self._driver.synchronize()

    def _uploaded(self, table: LaunchTable, stream: int) -> Tensor:
        """The table on the device. Each stream gets its own copy, so that updates queue behind earlier launches."""
        if table.uploaded is None or table.uploaded[0] != stream:
            table.changed, table.uploaded = slice(0, len(table.cells)), None
            with lasting_tensors():
                table.uploaded = (stream, torch.empty(len(table.cells), dtype=torch.int64, device=self._device))
        if changed := table.changed:
            staged = self._staged(torch.frombuffer(table.cells, dtype=torch.int64)[changed])
            table.uploaded[1][changed].copy_(staged, non_blocking=True)
            table.changed = None
        return table.uploaded[1]

    def _staged(self, cells: Tensor) -> Tensor:
        """Pinning copies the cells, and torch keeps that copy until the card has read it."""
        return cells.pin_memory()

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
