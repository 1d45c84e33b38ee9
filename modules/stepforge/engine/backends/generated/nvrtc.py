"""NVIDIA's run-time compiler, which every CUDA build of torch carries, and the calls that AMD's shares with it."""

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from stepforge.engine.backends.generated.target import ToolchainError, first_error

_CURE = "Install a CUDA build of torch from pytorch.org, which carries NVRTC."
# Floats round as the source is written. The warnings that are switched off are about unused names.
_OPTIONS = ("--std=c++17", "--fmad=false", "--diag-suppress=177,550")
# ZLUDA reads only PTX, whatever capability it reports. Its stand-in for NVRTC cannot list architectures.
ZLUDA_OPTIONS = ("--gpu-architecture=compute_80", *_OPTIONS)


def file_names(major: str, platform: str) -> tuple[str, str]:
    """NVRTC's name in that release of CUDA, and a pattern for its library of built-ins."""
    # CUDA 11.8, for which torch 2.6 and 2.7 are also built, keeps the names of 11.2.
    if platform == "win32":
        return f"nvrtc64_{'112' if major == '11' else major + '0'}_0.dll", "nvrtc-builtins64_*.dll"
    return f"libnvrtc.so.{'11.2' if major == '11' else major}", "libnvrtc-builtins.so*"


def _load() -> ctypes.CDLL:
    """Load NVRTC from torch's folder on Windows, from NVIDIA's wheels on Linux, or else from the system's path."""
    name, builtins = file_names((torch.version.cuda or "*").partition(".")[0], sys.platform)
    folders = [
        Path(torch.__file__).with_name("lib"),
        *(lib for at in sys.path for lib in Path(at).glob("nvidia/*/lib")),
    ]
    found = next((path for folder in folders for path in sorted(folder.glob(name))), None)
    try:
        for path in found.parent.glob(builtins) if found else ():  # NVRTC asks for it by name alone
            ctypes.CDLL(str(path))
        return ctypes.CDLL(str(found or name))
    except OSError as error:
        raise ToolchainError(f"NVRTC cannot be loaded: {error}", _CURE) from None


class RuntimeCompiler:
    """The calls that NVRTC and hiprtc have in common. Their names differ by a prefix."""

    version: str

    def __init__(self, library: ctypes.CDLL, prefix: str, cure: str) -> None:
        self._library, self._prefix, self._cure = library, prefix, cure

    def compile(self, source: str, options: tuple[str, ...]) -> bytes:
        program = c_void_p()
        self._call("CreateProgram", byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            encoded = (c_char_p * len(options))(*(option.encode() for option in options))
            if self._function("CompileProgram")(program, len(options), encoded):
                log = self._fetch(program, "ProgramLog").decode(errors="replace").rstrip("\0")
                raise ToolchainError(f"{self.version} failed: {first_error(log)}", "Please report this.")
            return self._fetch(program, self._product(options))
        finally:
            self._call("DestroyProgram", byref(program))

    def _product(self, options: tuple[str, ...]) -> str:
        """The name of the output that these options build, as in `nvrtcGetCUBIN`."""
        raise NotImplementedError

    def _fetch(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def _function(self, name: str) -> Any:
        return getattr(self._library, self._prefix + name)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            explain = self._function("GetErrorString")
            explain.restype = c_char_p
            error = explain(status) or b"error %d" % status
            raise ToolchainError(f"{self._prefix}{name} gave {error.decode()}.", self._cure)


class Nvrtc(RuntimeCompiler):
    def __init__(self) -> None:
        super().__init__(_load(), "nvrtc", _CURE)
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        self.version = f"NVRTC {major.value}.{minor.value}"

    def options(self, capability: tuple[int, int]) -> tuple[str, ...]:
        """Options that build machine code for a card that this NVRTC knows, and PTX for a newer one."""
        count = c_int()
        self._call("GetNumSupportedArchs", byref(count))
        architectures = (c_int * count.value)()
        self._call("GetSupportedArchs", architectures)
        wanted = 10 * capability[0] + capability[1]
        known = max((each for each in architectures if each <= wanted), default=None)
        if known is None:
            raise ToolchainError(f"{self.version} cannot build for sm_{wanted}.", "Install torch for an older CUDA.")
        return (f"--gpu-architecture={'sm' if known == wanted else 'compute'}_{known}", *_OPTIONS)

    def _product(self, options: tuple[str, ...]) -> str:
        return "CUBIN" if "=sm_" in options[0] else "PTX"
