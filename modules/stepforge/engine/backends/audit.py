"""Checks a compiled kernel against its eager form, on scratch tensors."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from stepforge.engine.kernel import Kernel
from stepforge.engine.numbers import Numbers
from stepforge.engine.shard_kernels import ELEMENTS, FIRST_SAMPLE, ROWS, SUM
from stepforge.stages.additions import OWN_GRAD_SQ
from stepforge.stages.maths import total
from stepforge.stages.slots import Kind
from stepforge.storage.specs import Extent

Runner = Callable[[Mapping[str, Tensor], Numbers], dict[str, Tensor]]

# Batch, rows and columns. The risky ones are sizes of 1, rows that fill their sign words or not, and several tiles.
_AUDIT_SHAPES = ((1, 1, 1), (1, 64, 8), (4, 9, 67), (2, 67, 1), (1, 3, 2083))
_COUNTS = ("step", "skips", "ok")
_VISIBLE = 0.1  # replaces the rate and the stages' `tiny_numbers`, which may be too small to change a weight


class CompiledKernelMismatchError(RuntimeError):
    """A compiled kernel gave other results than its eager form."""


def example_inputs(
    kernel: Kernel, device: torch.device, batch: int, rows: int, columns: int, *, fewer_samples: int = 0
) -> dict[str, Tensor]:
    """Seeded scratch tensors for all of a kernel's inputs."""
    columns *= kernel.unrolled
    if kernel.flat:
        rows, columns = 1, rows * columns
    generator = torch.Generator().manual_seed(0)
    tensors: dict[str, Tensor] = {}
    for spec in kernel.inputs:
        height, width = spec.matrix(rows, columns)
        width -= fewer_samples if spec.extent is Extent.SAMPLED else 0
        values = torch.rand(batch, height, width, generator=generator, dtype=torch.float32, device="cpu")
        if spec.key in ("weight", "grad", "update"):
            values -= 0.5
        elif spec.key == "whole_grad_sq":
            values.zero_()
        elif not spec.dtype.is_floating_point:
            values = values * (120 if spec.dtype is torch.int8 else 200) + 1
        elif spec.key == "master":
            values = tensors["weight"].cpu().float() * (1 + values * 2**-13)
        tensors[spec.key] = values.to(spec.dtype).to(device)
    return tensors


def audit(kernel: Kernel, compiled: Runner, numbers: Numbers) -> None:
    """Raise unless `compiled` does what `kernel` does, on scratch tensors of several shapes."""
    device, numbers = numbers.device, _audit_numbers(kernel, numbers)
    for batch, rows, columns in _AUDIT_SHAPES:
        eager, fast = (example_inputs(kernel, device, batch, rows, columns) for _ in range(2))
        for tensors in (eager, fast):
            if batch > 2 and "grad" in tensors:
                for key in ("grad", *(key for key in tensors if key.startswith(SUM))):
                    tensors[key][1, 0, :1].fill_(torch.nan)
            if OWN_GRAD_SQ in tensors:
                tensors[OWN_GRAD_SQ].copy_(total(tensors["grad"].float().square()))
            if batch > 2 and "ok" in tensors:
                tensors["ok"][1].fill_(False)
            if 1 in (rows, columns) and any(stage.reads_weight for stage in kernel.stages):
                slots = [slot for stage in kernel.stages for slot in stage.slots if slot.kind is Kind.WEIGHTS]
                for key in ("weight", *(slot.name for slot in slots)):
                    tensors[key].zero_()  # projecting them out of one element would leave only rounding error
        eager.pop("whole_grad_sq", None)
        expected, found = kernel(eager, numbers.by_name), compiled(fast, numbers)
        for name, wanted, got in [
            *((name, eager[name], fast[name]) for name in eager),
            *((name, expected[name], found[name]) for name in expected),
        ]:
            if not _agree(name, wanted.cpu().double(), got.cpu().double()):
                raise CompiledKernelMismatchError(f"the compiled step disagrees with the eager one about {name!r}")


def _audit_numbers(kernel: Kernel, numbers: Numbers) -> Numbers:
    tiny = ("lr", *(name for stage in kernel.stages for name in stage.tiny_numbers))
    replaced = {**dict.fromkeys(tiny, _VISIBLE), FIRST_SAMPLE: 0, ROWS: 1, ELEMENTS: 0.5}  # to suit the scratch sums
    values = tuple(replaced.get(name, value) for name, value in zip(numbers.names, numbers.values, strict=True))
    return Numbers(numbers.names, values, numbers.dtype, numbers.device)


def _agree(name: str, wanted: Tensor, got: Tensor) -> bool:
    if name in _COUNTS:
        return torch.equal(wanted, got)
    if wanted.shape != got.shape:
        return False
    scale = wanted.nan_to_num(0, 0, 0).abs().mean().item()
    # One unit of an fp16 weight's remainder is only 32 units of fp32, so rounding differences often change it.
    slack = 4.0 if name == "master_remainder" else 1e-3 * scale
    close = torch.isclose(got, wanted, rtol=0.02, atol=slack, equal_nan=True)
    # A last-digit difference can flip a sign or a mask here and there.
    return close.double().mean().item() >= 0.98
