"""Where AMD's compiler and runtime differ from NVIDIA's. The kernels' source and the launch code are the same."""

import ctypes
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int
from pathlib import Path
from typing import ClassVar

import torch

from stepforge.engine.backends.generated.driver import Driver
from stepforge.engine.backends.generated.nvrtc import RuntimeCompiler
from stepforge.engine.backends.generated.target import ToolchainError

_CURE = "Install a ROCm build of torch from pytorch.org or AMD, which carries hiprtc."
# Floats round as IEEE says and as the source is written.
_OPTIONS = (
    "-std=c++17",
    "-ffp-contract=off",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
    "-fno-gpu-flush-denormals-to-zero",
)


def file_name(library: str, release: str, platform: str) -> str:
    """The name of "amdhip64" or "hiprtc" in the release of HIP that `torch.version.hip` gives."""
    major, minor = map(int, release.split(".")[:2])
    if platform != "win32":
        return f"lib{library}.so.{major}"
    return f"hiprtc{major:02}{minor:02}.dll" if library == "hiprtc" else f"{library}_{major}.dll"


def library_path(library: str, release: str) -> str:
    """The path of the library that torch uses, since another copy would not know torch's streams.

    It is in torch's own folder, or in AMD's wheels if torch has imported them, or else on the system's path.
    """
    name, folder = file_name(library, release, sys.platform), Path(torch.__file__).with_name("lib")
    for path in (folder / f"lib{library}.so", folder / name):
        if path.exists():
            return str(path)
    if wheels := sys.modules.get("rocm_sdk"):
        with suppress(ImportError, IndexError, OSError):
            return str(wheels.find_libraries(library)[0])
    return name


class Hiprtc(RuntimeCompiler):
    """AMD's run-time compiler."""

    def __init__(self, release: str) -> None:
        try:
            super().__init__(ctypes.CDLL(library_path("hiprtc", release)), "hiprtc", _CURE)
        except OSError as error:
            raise ToolchainError(f"hiprtc cannot be loaded: {error}", _CURE) from None
        self.version = f"hiprtc {release}"  # hiprtcVersion says 9.0 in every release

    def options(self, architecture: str) -> tuple[str, ...]:
        """The options for a card's `gcnArchName`, such as gfx1100 or gfx90a:sramecc+:xnack-."""
        return (f"--offload-arch={architecture}", *_OPTIONS)

    def _product(self, options: tuple[str, ...]) -> str:
        return "Code"


class HipDriver(Driver):
    """The same calls, through AMD's HIP runtime."""

    title = "AMD's HIP runtime"
    names: ClassVar[Mapping[str, str]] = {
        "cuInit": "hipInit",
        "cuDeviceGet": "hipDeviceGet",
        "cuDevicePrimaryCtxRetain": "hipDevicePrimaryCtxRetain",
        "cuCtxGetCurrent": "hipCtxGetCurrent",
        "cuCtxSynchronize": "hipDeviceSynchronize",  # hipCtxSynchronize only returns an error
        "cuModuleLoadData": "hipModuleLoadData",
        "cuModuleGetFunction": "hipModuleGetFunction",
        "cuLaunchKernel": "hipModuleLaunchKernel",
        "cuMemHostAlloc": "hipHostMalloc",
        "cuMemFreeHost": "hipHostFree",
    }

    def __init__(self, ordinal: int, release: str) -> None:
        super().__init__(ordinal, library_path("amdhip64", release))
        self._ordinal = ordinal

    @contextmanager
    def current(self) -> Iterator[None]:
        """Select the card by number, because hipCtxPopCurrent does not restore the previous one."""
        before = c_int()
        self._call("hipGetDevice", byref(before))
        self._call("hipSetDevice", self._ordinal)
        try:
            yield
        finally:
            self._call("hipSetDevice", before)

    def _explain(self, status: int) -> bytes | None:
        self._library.hipGetLastError()  # clears it, or torch would take it for the failure of its own next kernel
        self._library.hipGetErrorName.restype = c_char_p
        name: bytes | None = self._library.hipGetErrorName(status)
        return name
