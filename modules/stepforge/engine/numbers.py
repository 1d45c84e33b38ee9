"""Passes hyperparameters to a kernel."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy to a device without making the host wait, where that is safe.

    CUDA stages pageable memory before it returns, so `values` may be a temporary. MPS reads it later, and a copy to the
    host is used at once, so those two copies block.
    """
    return values.to(device, non_blocking=device.type not in ("cpu", "mps"))


class Numbers:
    """A kernel's hyperparameters as one small tensor on its device, so that changing them needs no new kernel."""

    def __init__(
        self, names: tuple[str, ...], values: tuple[float, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.names, self.values, self.dtype, self.device = names, values, dtype, device

    @classmethod
    def joined(cls, sets: Sequence["Numbers"]) -> "Numbers":
        """Concatenate sets that have the same names."""
        first = sets[0]
        values = tuple(value for each in sets for value in each.values)
        return first if len(sets) == 1 else cls(first.names, values, first.dtype, first.device)

    @cached_property
    def vector(self) -> Tensor:
        return to_device(torch.tensor(self.values, dtype=self.dtype, device="cpu"), self.device)

    @cached_property
    def by_name(self) -> Mapping[str, Tensor]:
        return dict(zip(self.names, self.vector.unbind(), strict=True))
