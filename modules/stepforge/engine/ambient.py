"""Keeps a trainer's global torch settings, such as inference mode and TF32, from changing a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

# Torch 2.9 sets the precision for each back end. Once a trainer has done that, reading the older setting raises.
PRECISION_BY_BACKEND = hasattr(torch.backends, "fp32_precision")
_EXACT = ("none", "ieee")


@contextmanager
def lasting_tensors() -> Iterator[None]:
    """A context for creating tensors that later steps write to, even if inference mode is on now."""
    with torch.inference_mode(False), torch.no_grad():  # in this order, as leaving inference mode enables autograd
        yield


def version_of(tensor: Tensor) -> int:
    """A tensor's count of in-place writes. It is 0 for one made in inference mode, where torch does not count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def exact_products(device: torch.device) -> AbstractContextManager[None]:
    """A context that multiplies fp32 matrices in full precision, even if the trainer allows TF32 or bf16."""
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
        backend.matmul.fp32_precision = "none"  # inherit torch's general setting, if that restores the value
        if backend.matmul.fp32_precision != allowed:
            backend.matmul.fp32_precision = allowed
