"""The few calls of NVIDIA's driver that load and launch a kernel, and pin host memory."""

import ctypes
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import addressof, byref, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, ClassVar

from stepforge.engine.backends.generated.target import CardFullError, ToolchainError

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_OUT_OF_MEMORY = 2
_MAPPED_FOR_THE_CARD = 2  # CU_MEMHOSTALLOC_DEVICEMAP


class Launches:
    """The arguments for launching one table, prepared once. The driver copies their values at each launch.

    Each kernel takes the table's address, its number of rows, the numbers, the scratch memory, and one row by value.
    """

    def __init__(self, grids: Iterable[tuple[c_void_p, int]], threads: int, count: int, row: int) -> None:
        self.values = values = (c_int64 * 4)(0, count, 0, 0)
        self.stream, self.context = c_void_p(), c_void_p()
        self.context_reference = byref(self.context)
        pointers = (c_void_p * 5)(*range(addressof(values), addressof(values) + ctypes.sizeof(values), 8), row)
        self.calls = [
            (function, blocks, 1, 1, threads, 1, 1, 0, self.stream, pointers, None)
            for function, blocks in grids
            if blocks  # an empty grid is an error
        ]


class Driver:
    """The driver's calls in one card's primary context, which torch shares. Loaded modules are never unloaded."""

    title = "NVIDIA's driver"
    names: ClassVar[Mapping[str, str]] = {}  # another vendor's names for the same calls

    def __init__(self, ordinal: int, library: str | None = None) -> None:
        try:
            self._library = ctypes.CDLL(library or LIBRARY)
            # PyDLL keeps the GIL. A busy thread would otherwise take it for 5 ms after each launch.
            quick = ctypes.PyDLL(library or LIBRARY)
        except OSError as error:
            raise ToolchainError(f"{self.title} cannot be loaded: {error}", f"Update {self.title}.") from None
        self._launch_kernel, self._get_context = (
            getattr(quick, self.names.get(name, name)) for name in ("cuLaunchKernel", "cuCtxGetCurrent")
        )
        device, self._context = c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the card's context current. A gradient hook's thread may have none, or another card's."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def load(self, image: bytes, names: Sequence[str]) -> list[c_void_p]:
        module, functions = c_void_p(), [c_void_p() for _ in names]
        with self.current():
            self._call("cuModuleLoadData", byref(module), image)
            for function, name in zip(functions, names, strict=True):
                self._call("cuModuleGetFunction", byref(function), module, name.encode())
        return functions

    def launch(self, launches: Launches, stream: int, table: int, numbers: int, scratch: int) -> None:
        values = launches.values
        values[0], values[2], values[3], launches.stream.value = table, numbers, scratch, stream
        if self._get_context(launches.context_reference) or launches.context.value != self._context.value:
            with self.current():
                self._queue(launches)
        else:
            self._queue(launches)

    def synchronize(self) -> None:
        with self.current():
            self._call("cuCtxSynchronize")

    def pinned(self, size: int) -> "ctypes.Array[c_char]":
        """Allocate pinned memory, mapped at the same address on the card. Torch would round up to a power of two."""
        address = c_void_p()
        with self.current():
            self._call("cuMemHostAlloc", byref(address), c_size_t(size), _MAPPED_FOR_THE_CARD)
        block = (c_char * size).from_address(address.value or 0)
        weakref.finalize(block, self._unpin, address).atexit = False
        return block

    def _unpin(self, address: c_void_p) -> None:
        with suppress(ToolchainError), self.current():  # a forked process has no context, and nothing to free
            self._call("cuCtxSynchronize")  # a queued kernel may still use it
            self._call("cuMemFreeHost", address)

    def _queue(self, launches: Launches) -> None:
        for call in launches.calls:
            if status := self._launch_kernel(*call):
                raise self._error("cuLaunchKernel", status)

    def _call(self, name: str, *arguments: Any) -> None:
        """Call the driver, and raise on an error. A Python int is passed as a C int, so wrap wider values in ctypes."""
        if status := getattr(self._library, self.names.get(name, name))(*arguments):
            raise self._error(name, status)

    def _error(self, name: str, status: int) -> ToolchainError:
        cause = f"{self.names.get(name, name)} gave {(self._explain(status) or b'error %d' % status).decode()}."
        if status == _OUT_OF_MEMORY:
            return CardFullError(cause, "Free some of the card's memory.")
        return ToolchainError(cause, f"Update {self.title}.")

    def _explain(self, status: int) -> bytes | None:
        text = c_char_p()
        if self._library.cuGetErrorName(status, byref(text)):  # ZLUDA has no names
            self._library.cuGetErrorString(status, byref(text))
        return text.value
