"""Sends the steps of CPU tensors through the real CUDA back end, to the stand-in driver.

Only what lies outside the project is replaced: NVRTC by g++ with sanitizers, the driver, and torch's CUDA calls.
After `run_ptx` NVRTC is the real one, and g++ stands in for ptxas.
"""

import ctypes
import re
import subprocess
import zlib
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import torch

from cardless import ptx
from stepforge.engine.backends import compiler
from stepforge.engine.backends.generated import cuda, driver, rocm
from stepforge.engine.backends.generated.nvrtc import Nvrtc

DEVICE = torch.device("cuda", 1)  # torch's current card is the other one

_HERE = Path(__file__).parent
_COMMAND = ("g++", "-std=c++17", "-shared", "-fPIC", "-pipe")
# Unoptimised code builds several times as fast, and keeps every access. The arrays on the stack have bounds checks.
_CHECKS = ("-fsanitize=address,undefined,bounds-strict", "-fno-sanitize-recover=all", "--param=asan-stack=0")
_OPTIONS = (*_CHECKS, "-ffp-contract=off", "-x", "c++")
_PTX_OPTIONS = ("-fsanitize=address", "--param=asan-stack=0", "-ffp-contract=off", "-fwrapv", "-w", "-x", "c")


class Card:
    def __init__(self, folder):
        self._folder, self.path = folder, folder / "driver.so"
        subprocess.run([*_COMMAND, "-O1", _HERE / "driver.cpp", "-o", self.path], check=True)
        self.library = library = ctypes.CDLL(str(self.path), ctypes.RTLD_GLOBAL)
        library.allocate.argtypes, library.give_back.argtypes = (c_size_t,), (c_void_p, c_void_p)
        library.upload.argtypes = (c_void_p, c_char_p, c_size_t)
        library.set_stream.argtypes = library.synchronize.argtypes = (c_void_p,)
        library.allocate.restype = library.get_stream.restype = c_void_p
        self.variable("tensors_card").value = DEVICE.index
        self.waits, self.capturing, self.uploads, self.allocations = True, False, [], 0

    def install(self, monkeypatch):
        monkeypatch.setattr(driver, "LIBRARY", str(self.path))
        monkeypatch.setattr(cuda, "Nvrtc", lambda: _HostCompiler(self._folder))
        monkeypatch.setattr(cuda, "torch", _TorchOn(self))
        monkeypatch.setattr(compiler, "target_for", lambda device: _Target(self))

    def run_ptx(self, monkeypatch, *options):
        """After `install`. The options are further ones for NVRTC."""
        monkeypatch.setattr(cuda, "Nvrtc", lambda: _PtxCompiler(self._folder, options))

    def become_amds(self, monkeypatch):
        """After `install`."""
        monkeypatch.setattr(cuda, "Nvrtc", None)
        monkeypatch.setattr(cuda, "Hiprtc", lambda release: _HostCompiler(self._folder, "-D__HIP__"))
        monkeypatch.setattr(cuda.torch, "version", SimpleNamespace(hip="6.3.0"))
        monkeypatch.setattr(rocm, "library_path", lambda library, release: str(self._amds_runtime))

    @cached_property
    def _amds_runtime(self):
        """A library of its own, which has none of NVIDIA's names."""
        path = self._folder / "hip.so"
        subprocess.run([*_COMMAND, _HERE / "hip.cpp", "-o", path], check=True)
        return path

    def variable(self, name):
        return c_int.in_dll(self.library, name)

    @property
    def stream(self):
        return self.library.get_stream() or 0

    def synchronize(self, stream=None):
        self.library.synchronize(self.stream if stream is None else stream)

    @contextmanager
    def on_stream(self, stream):
        before = self.stream
        self.library.set_stream(stream)
        try:
            yield
        finally:
            self.library.set_stream(before)

    @contextmanager
    def switched_on(self, name):
        self.variable(name).value = 1
        try:
            yield
        finally:
            self.variable(name).value = 0

    @contextmanager
    def failing(self, function, result):
        self.library.fail(function.encode(), result)
        try:
            yield
        finally:
            self.library.fail(function.encode(), 0)


class _Target(cuda.CudaTarget):
    """torch's own operations do not queue behind a launch here, so by default the host waits for each."""

    def __init__(self, card):
        super().__init__(DEVICE)
        self._card = card

    def build(self, frame):
        queue = super().build(frame)

        def launch(table, numbers, scratch):
            queue(table, numbers, scratch)
            if self._card.waits:
                self._card.synchronize()

        return launch


class _HostCompiler:
    version = "g++ for NVRTC"

    def __init__(self, folder, *flags):
        self._output, self._flags = folder / "module.so", flags

    def options(self, card):
        return (*_OPTIONS, *self._flags, (_HERE / "shim.h").read_text())  # the cache must see the shim too

    def compile(self, source, options):
        *flags, shim = options
        entries = "".join(f"ENTER({name})" for name in re.findall(r"^ENTRY\((\w+)", source, re.MULTILINE))
        text = f'{shim}{source}{entries}extern "C" const unsigned launch_bound = BLOCK, row_cells = ROW_CELLS;\n'
        subprocess.run([*_COMMAND, *flags, "-", "-o", self._output], input=text, text=True, check=True)
        return self._output.read_bytes()


class _PtxCompiler(Nvrtc):
    def __init__(self, folder, options):
        super().__init__()
        self._output, self._further = folder / "module.so", options
        self.version += f", translated by {zlib.crc32(Path(ptx.__file__).read_bytes() + ptx.HEADER.encode())}"

    def options(self, capability):
        machine_code, *others = super().options(capability)
        return (machine_code.replace("=sm_", "=compute_"), *others, *self._further)

    def compile(self, source, options):
        text = ptx.translated(super().compile(source, options).decode())
        subprocess.run([*_COMMAND, *_PTX_OPTIONS, "-", "-o", self._output], input=text, text=True, check=True)
        return self._output.read_bytes()


class _Memory:
    """A tensor on the card. As in torch's allocator, it goes back to the stream that it was made on."""

    def __init__(self, card, device, size):
        assert device == DEVICE
        self._card, self._stream, self._address = card, card.stream, card.library.allocate(size)

    def data_ptr(self):
        return self._address or 0

    def __getitem__(self, cells):
        def copy_(pinned, *, non_blocking):
            assert non_blocking and len(pinned) == 8 * (cells.stop - cells.start)
            self._card.uploads.append(len(pinned))
            self._card.library.upload(self._address + 8 * cells.start, pinned, len(pinned))

        return SimpleNamespace(copy_=copy_)

    def __del__(self):
        self._card.library.give_back(self._address, self._stream)


class _TorchOn:
    """As much of a CUDA build of torch as the back end uses."""

    version, int64, uint8 = SimpleNamespace(hip=None), torch.int64, torch.uint8

    def __init__(self, card):
        self._card = card
        self.cuda = SimpleNamespace(
            current_device=lambda: 0,
            get_device_capability=lambda device: {DEVICE: (8, 6)}[device],
            get_device_name=lambda device: {DEVICE: "A stand-in"}[device],
            get_device_properties=lambda device: {DEVICE: SimpleNamespace(gcnArchName="gfx1100")}[device],
            is_current_stream_capturing=lambda: card.capturing,
        )
        self._C = SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: {DEVICE.index: card.stream}[ordinal])

    def empty(self, size, *, dtype, device):
        self._card.allocations += 1
        return _Memory(self._card, device, size * dtype.itemsize)

    def frombuffer(self, buffer, *, dtype):
        return _Cells(buffer)


class _Cells:
    """A table in host memory. Pinning takes a copy."""

    def __init__(self, cells):
        self.cells = cells

    def __getitem__(self, span):
        return SimpleNamespace(pin_memory=lambda: self.cells[span].tobytes())
