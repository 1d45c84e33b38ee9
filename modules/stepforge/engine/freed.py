"""Detects tensors without memory, which would crash a kernel. FSDP, for one, frees a storage by resizing it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.errors import StepError

LARGEST_STORAGE = 2**40


def require_memory(key: str, tensors: Sequence[Tensor], addresses: Sequence[int], members: Sequence[Any]) -> None:
    """Raise `StepError` if any tensor's storage has been freed. Cheap enough for every step.

    A freed tensor's address is just its storage offset, so a high enough lowest address clears the whole list.
    """
    if min(addresses) >= LARGEST_STORAGE or (0 not in addresses and not any(map(Tensor.storage_offset, tensors))):
        return
    for tensor, member in zip(tensors, members, strict=True):
        require_storage(member.label, {key: tensor})


def require_storage(label: str, tensors: Mapping[str, Any]) -> None:
    """Raise `StepError` if any tensor's storage has been freed. Values that are not tensors are ignored."""
    for key, tensor in tensors.items():
        if isinstance(tensor, Tensor) and is_cut_short(tensor):
            raise StepError(f"The memory of the {key} of {label} has been freed.")


def require_dense_storage(label: str, key: str, tensor: Tensor) -> None:
    """A faster `require_storage` for one contiguous tensor."""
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
    """Whether a tensor's storage is too small for its elements."""
    if not _needs_memory(tensor):
        return False
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.untyped_storage().nbytes() <= (tensor.storage_offset() + last) * tensor.itemsize


def _needs_memory(tensor: Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and type(tensor.data) is Tensor
    return is_strided and tensor.numel() > 0 and not tensor.is_meta and not tensor._is_zerotensor()  # autograd's zero
