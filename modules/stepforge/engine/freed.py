"""Refuses a tensor whose storage has been cut short, as FSDP does. Using it would end the process."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.errors import StepError

LARGEST_STORAGE = 2**40


def require_memory(key: str, tensors: Sequence[Tensor], addresses: Sequence[int], members: Sequence[Any]) -> None:
    """Quick enough for every step. A freed tensor's address is only its offset, so the lowest clears most lists."""
    if min(addresses) >= LARGEST_STORAGE or (0 not in addresses and not any(map(Tensor.storage_offset, tensors))):
        return
    for tensor, member in zip(tensors, members, strict=True):
        require_storage(member.label, {key: tensor})


def require_storage(label: str, tensors: Mapping[str, Any]) -> None:
    """Values that are no tensors are passed over."""
    for key, tensor in tensors.items():
        if isinstance(tensor, Tensor) and is_cut_short(tensor):
            raise StepError(f"The memory of the {key} of {label} has been freed.")


def require_dense_storage(label: str, key: str, tensor: Tensor) -> None:
    """The same, and far quicker, for a tensor that is known to be contiguous."""
    if tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.itemsize + tensor.nbytes:
        require_storage(label, {key: tensor})


def in_memory(grad: Tensor) -> Tensor:
    """The gradient itself, or real zeros if it is autograd's zero tensor, which has no memory."""
    return grad if grad.data_ptr() else grad.clone()


def put_in_memory(grads: list[Tensor]) -> list[int]:
    """Apply `in_memory` to the list in place, and return the addresses. Keep the list alive until the launch."""
    grads[:] = map(in_memory, grads)
    return list(map(Tensor.data_ptr, grads))


def is_cut_short(tensor: Tensor) -> bool:
    if not _needs_memory(tensor):
        return False
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.untyped_storage().nbytes() <= (tensor.storage_offset() + last) * tensor.itemsize


def _needs_memory(tensor: Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and type(tensor.data) is Tensor
    return is_strided and tensor.numel() > 0 and not tensor.is_meta and not tensor._is_zerotensor()  # autograd's zero
