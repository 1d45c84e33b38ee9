"""A kernel that has been generated and built for one device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stepforge.engine.backends.generated.c import CTarget
from stepforge.engine.backends.generated.cuda import CudaTarget
from stepforge.engine.backends.generated.frame import Frame, Sizes
from stepforge.engine.backends.generated.launch_table import LaunchTable
from stepforge.engine.backends.generated.target import Scratch, Target, ToolchainError
from stepforge.engine.ir.trace import RESULT, trace
from stepforge.engine.kernel import Kernel
from stepforge.engine.numbers import Numbers
from stepforge.errors import StepError
from stepforge.storage.specs import Extent, Matrix, TensorSpec

MOST_ELEMENTS = 2**30  # element indices have 32 bits


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's memory holds its values in order: it is contiguous, and not negated lazily by a flag."""
    return tensor.is_contiguous() and not tensor.is_neg()


def target_for(device: torch.device) -> Target:
    """The target that builds kernels for a device. Raises `ToolchainError` if there is none."""
    if device.type == "cpu":
        return CTarget()
    if device.type == "cuda":
        return CudaTarget(device)
    raise ToolchainError(f"Kernels are not generated for {device.type} devices.", "Use torch.compile.")


def toolchain_version(device: torch.device) -> str:
    """The compiler that builds kernels for this device. Raises `RuntimeError`, with the cure, if there is none."""
    return target_for(device).version


class GeneratedKernel:
    """A built kernel. It uses raw addresses, so each tensor must pass `require` before a table points at it."""

    def __init__(self, kernel: Kernel, device: torch.device, target: Target) -> None:
        self.device, self.target = device, target
        self.program = trace(kernel)
        self.frame = Frame(self.program, target.tiling(kernel))
        self.launch = target.build(self.frame)
        self.sweeps = len(self.program.sweeps)
        self._sampled = [spec.key for spec in kernel.inputs if spec.extent is Extent.SAMPLED]

    def sizes(self, matrix: Matrix, shapes: Mapping[str, Matrix]) -> Sizes:
        """One tensor's sizes. The count of samples is read from the state's `shapes`, as it varies between shards."""
        sizes = Sizes(matrix, shapes[self._sampled[0]][1] if self._sampled else 0)
        if not sizes.samples <= matrix[0] * matrix[1] <= MOST_ELEMENTS or matrix[1] % self.program.unrolled:
            raise StepError(f"A generated kernel cannot take a matrix of {matrix}. Please report this.")
        return sizes

    def require(self, spec: TensorSpec, tensor: Tensor, elements: int, home: torch.device | None = None) -> None:
        """Raise `StepError` unless the tensor fits `spec`. For a pinned tensor, `home` is the CPU."""
        home = home or self.device
        found = (tensor.dtype, tensor.numel(), tensor.device, is_dense(tensor))
        if found != (spec.dtype, elements, home, True) or (elements and not tensor.data_ptr()):
            raise StepError(
                f"The {spec.key!r} of a generated kernel must be {elements} contiguous values of {spec.dtype} on "
                f"{home}, and is {tensor.numel()} of {tensor.dtype} on {tensor.device}."
            )

    def new_results(self, count: int, matrix: Matrix) -> dict[str, Tensor]:
        """Uninitialised tensors for the results of `count` tensors."""
        return {
            spec.key.removeprefix(RESULT): torch.empty(
                count, *spec.matrix(*matrix), dtype=spec.dtype, device=self.device
            )
            for spec in self.program.results
        }

    def __call__(self, tensors: Mapping[str, Tensor], numbers: Numbers) -> dict[str, Tensor]:
        """Run on stacked tensors, like `Kernel.__call__`."""
        count, rows, columns = tensors["weight"].shape
        sizes = self.sizes((rows, columns), {key: (1, tensors[key].shape[2]) for key in self._sampled})
        table, results = LaunchTable(self.frame, [sizes] * count, [0] * count), self.new_results(count, sizes.matrix)
        stacks = {**tensors, **{RESULT + name: result for name, result in results.items()}}
        for spec in self.frame.specs:
            self.require(spec, stacks[spec.key], count * sizes.of(spec))
            table.point_along(spec.key, stacks[spec.key])
        torch.autograd.graph.increment_version(tensors["weight"])  # first, so that no Ctrl-C hides the write
        self.launch(table, numbers.vector, Scratch())
        return results
