"""Hyperparameters on their way to a kernel."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Move without making the host wait, where that is safe.

    A copy to the host is read at once. CUDA stages pageable values before it returns, so they may be temporary, but
    MPS reads them later.
    """
    return values.to(device, non_blocking=device.type not in ("cpu", "mps"))


class Numbers:
    """One small tensor on the kernel's own device, so that a schedule needs no new kernel."""

    def __init__(
        self, names: tuple[str, ...], values: tuple[float, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.names, self.values, self.dtype, self.device = names, values, dtype, device

    @classmethod
    def joined(cls, sets: Sequence["Numbers"]) -> "Numbers":
        """Sets with the same names, one after another."""
        first = sets[0]
        values = tuple(value for each in sets for value in each.values)
        return first if len(sets) == 1 else cls(first.names, values, first.dtype, first.device)

    @cached_property
    def vector(self) -> Tensor:
        return to_device(torch.tensor(self.values, dtype=self.dtype, device="cpu"), self.device)

    @cached_property
    def by_name(self) -> Mapping[str, Tensor]:
        return dict(zip(self.names, self.vector.unbind(), strict=True))
