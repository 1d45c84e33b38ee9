"""The squared norms of gradients, computed in one read of each and without waiting for the device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.backends.compiler import Compiler
from stepforge.engine.backends.generated.built import MOST_ELEMENTS, GeneratedKernel, is_dense
from stepforge.engine.backends.generated.frame import Sizes
from stepforge.engine.backends.generated.launch_table import LaunchTable
from stepforge.engine.backends.generated.target import Scratch
from stepforge.engine.batch import Member
from stepforge.engine.freed import put_in_memory, require_memory
from stepforge.engine.ir.trace import RESULT
from stepforge.engine.kernel import Kernel, working_dtype
from stepforge.engine.numbers import Numbers
from stepforge.engine.plans import DTYPES
from stepforge.stages.maths import total

_PIECE = 2**19
_grad_of, _kind_of = attrgetter("param.grad"), attrgetter("device", "dtype", "layout")


@dataclass(frozen=True)
class _FirstSweep(Kernel):
    """A kernel of only the sweep that every step begins with: the sum of the gradient's squares."""

    @property
    def unrolled(self) -> int:
        return 1

    def __call__(self, tensors: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        grad = tensors["grad"].to(working_dtype(self.dtype))
        return {"grad_sq": total(grad * grad)}


@cache
def _first_sweep(dtype: torch.dtype, device: torch.device) -> tuple[Kernel, Numbers]:
    kernel = _FirstSweep((), (), frozenset(), ("lr",), dtype, dtype, None, None, dithers_weight=False, flat=True)
    return kernel, Numbers(kernel.number_names, (0.0,), working_dtype(dtype), device)


class GradientNorms:
    """Computes squared norms with a generated kernel if a `compiler` can build one, and otherwise with torch."""

    def __init__(self) -> None:
        self.launches = 0
        self._tables: dict[GeneratedKernel, tuple[list[int], LaunchTable]] = {}  # each with the sizes that it is for

    def squares(
        self, members: Sequence[Member], compiler: Compiler | None = None
    ) -> Iterator[tuple[Sequence[Member], Tensor]]:
        """Yield the members with a dense gradient, by device and dtype, with their squared norms in fp32."""
        for measured, grads in _alike(members):
            require_memory("grad", grads, list(map(Tensor.data_ptr, grads)), measured)
            dtype, device = grads[0].dtype, grads[0].device
            kernel = compiler.generated(*_first_sweep(dtype, device)) if compiler and dtype in DTYPES else None
            sizes, are_dense = list(map(Tensor.numel, grads)), all(map(is_dense, grads))
            if kernel is None or max(sizes) > MOST_ELEMENTS:
                squares = torch.stack(_norms(grads, are_dense=are_dense)).square()
            elif are_dense:
                squares = self._generated(kernel, grads, sizes)
            else:  # copy one at a time, because the order of a sum must not depend on the strides
                copies = (grad.resolve_neg().contiguous() for grad in grads)
                squares = torch.cat([self._generated(kernel, [each], [each.numel()]) for each in copies])
            yield measured, squares.float()

    def _generated(self, kernel: GeneratedKernel, grads: list[Tensor], sizes: list[int]) -> Tensor:
        if self._tables.get(kernel, ((),))[0] != sizes:
            self._tables[kernel] = (
                sizes,
                LaunchTable(kernel.frame, [Sizes((1, size), 0) for size in sizes], [0] * len(sizes)),
            )
        table, (squares,) = self._tables[kernel][1], kernel.new_results(len(grads), (1, 1)).values()
        if 0 in (addresses := list(map(Tensor.data_ptr, grads))):
            addresses = put_in_memory(grads)
        table.point("grad", addresses)
        table.point_along(RESULT + "grad_sq", squares)
        kernel.launch(table, squares, Scratch())  # it reads no numbers
        self.launches += kernel.sweeps
        return squares.view(-1)


def _alike(members: Sequence[Member]) -> Iterator[tuple[list[Member], list[Tensor]]]:
    grads: list[Any] = list(map(_grad_of, members))
    kinds: list[Any] = [grad is not None and grad.numel() > 0 and _kind_of(grad) for grad in grads]
    for kind in filter(None, dict.fromkeys(kinds)):
        if kind[1].is_floating_point and kind[2] is torch.strided:
            chosen = [each == kind for each in kinds]
            yield list(compress(members, chosen)), list(compress(grads, chosen))


def _norms(grads: list[Tensor], *, are_dense: bool) -> tuple[Tensor, ...]:
    if grads[0].is_cuda and are_dense:
        return torch._foreach_norm(grads, 2, working_dtype(grads[0].dtype))
    return tuple(map(_norm, grads))


def _norm(grad: Tensor) -> Tensor:
    dtype, flat = working_dtype(grad.dtype), grad.reshape(-1)  # so the sum's order does not depend on the strides
    if grad.is_cpu and len(flat) > _PIECE:  # in pieces, because torch converts its whole input first
        flat = torch.stack([torch.linalg.vector_norm(piece, dtype=dtype) for piece in flat.split(_PIECE)])
    norm: Tensor = torch.linalg.vector_norm(flat, dtype=dtype)
    return norm
