"""The interface that a kind of device implements to get generated kernels."""

from collections.abc import Callable, Hashable
from typing import Protocol

from torch import Tensor

from stepforge.engine.backends.generated.frame import Frame, Tiling
from stepforge.engine.backends.generated.launch_table import LaunchTable
from stepforge.engine.kernel import Kernel


class Scratch:
    """Working memory that the launches of one queue reuse in turn. It is not thread-safe."""

    def __init__(self) -> None:
        self._blocks: dict[Hashable, tuple[int, int, Tensor]] = {}  # a size, an address and its owner

    def address(self, queue: Hashable, size: int, allocate: Callable[[int], Tensor]) -> int:
        """The address of at least `size` bytes for this queue."""
        blocks = self._blocks
        if queue not in blocks or blocks[queue][0] < size:
            blocks.pop(queue, None)  # free the old one first
            memory = allocate(size)
            blocks[queue] = (size, memory.data_ptr(), memory)
        return blocks[queue][1]

    def release(self) -> None:
        self._blocks.clear()


Launch = Callable[[LaunchTable, Tensor, Scratch], None]  # runs every sweep over a table, with a vector of numbers


class ToolchainError(RuntimeError):
    """A compiler or a driver is missing or has failed."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(f"Cause: {cause.removesuffix('.')}. Cure: {cure}")


class CardFullError(ToolchainError):
    """The driver ran out of memory. It cannot use what torch has cached."""


class Target(Protocol):
    """Builds and launches generated kernels on one device."""

    version: str  # of the compiler
    scratch_budget: int  # the bytes that one launch may use, however small its tensors are

    def tiling(self, kernel: Kernel) -> Tiling: ...

    def build(self, frame: Frame) -> Launch: ...


def first_error(log: str) -> str:
    """The line of a compiler's log to show to the user."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return next((line for line in lines if "error" in line), " ".join(lines[:2]))[:400]
