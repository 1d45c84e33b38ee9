"""Hyperparameters on their way to a kernel."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Move without making the host wait. Only a copy to the host must block, as it is read at once."""
    return values.to(device, non_blocking=device.type != "cpu")


class Numbers:
    """One small tensor on the kernel's own device: a schedule adds no graph, and a CUDA graph needs no C++."""

    def __init__(
        self, names: tuple[str, ...], values: tuple[float, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.names, self.values = names, values
        self.vector = to_device(torch.tensor(values, dtype=dtype, device="cpu"), device)

    @cached_property
    def by_name(self) -> Mapping[str, Tensor]:
        return dict(zip(self.names, self.vector.unbind(), strict=True))
