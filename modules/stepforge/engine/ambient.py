"""Shields against the settings that a trainer leaves on torch, none of which may change a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

# Since torch 2.9. There the single, older setting cannot be read once a trainer has used these.
PRECISION_BY_BACKEND = hasattr(torch.backends, "fp32_precision")
_EXACT = ("none", "ieee")


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """For making tensors that later steps write to. Those made in inference mode could be written only in it."""
    with torch.inference_mode(False), torch.no_grad():  # in this order, as leaving inference mode enables autograd
        yield


def version_of(tensor: Tensor) -> int:
    """How often it has been written to. Torch does not count that for a tensor made in inference mode."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def exact_products(device: torch.device) -> AbstractContextManager[None]:
    """Multiply fp32 matrices in fp32, where the trainer has allowed TF32 or bf16 for its model's."""
    return _exact_on(device) if PRECISION_BY_BACKEND else _exact_everywhere()


@contextmanager
def _exact_everywhere() -> Iterator[None]:
    allowed = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(allowed)


@contextmanager
def _exact_on(device: torch.device) -> Iterator[None]:
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    allowed = backend.matmul.fp32_precision
    if allowed in _EXACT:
        yield
        return
    backend.matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        backend.matmul.fp32_precision = "none"  # which follows torch's general setting, as it may have done before
        if backend.matmul.fp32_precision != allowed:
            backend.matmul.fp32_precision = allowed
