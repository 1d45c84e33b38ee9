"""Finds the layer that an adapter adapts, and reads its weight in whatever form a trainer keeps it."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Where OneTrainer, LyCORIS and ai-toolkit, PEFT, and kohya's scripts keep it.
_LINKS = ("_orig_module", "org_module", "base_layer", "org_forward")
_SCALES = ("scale_weight", "weight_scale")  # of fp8 weights, in kohya's scripts and in LyCORIS
_ELEMENTS_AT_ONCE = 2**22


def own(module: nn.Module | None, name: str) -> Any:
    """An attribute or None. Wrappers pass `getattr` on to what they wrap, and this does not."""
    held = vars(module) if module is not None else {}
    for table in (held, held.get("_modules", ()), held.get("_parameters", ()), held.get("_buffers", ())):
        if name in table:
            return table[name]
    return None


def adapted_layer(holder: nn.Module | None) -> nn.Module | None:
    """The model's own layer under this module, through any other adapters. None if the module adapts nothing."""
    for name in _LINKS:
        link = own(holder, name)
        if isinstance(link, list):  # so that torch does not take the layer for a part of the adapter
            link = link[0] if link else None
        elif isinstance(link, partial):  # Accelerate's hooks
            link = link.args[0] if link.args else None
        elif not isinstance(link, nn.Module):
            link = getattr(link, "__self__", None)
        if isinstance(link, nn.Module) and link is not holder:
            inner = adapted_layer(link)
            return link if inner is None else inner
    return None


def is_readable(tensor: Tensor) -> bool:
    """Whether this process has all of its values, which it has not if they are sharded, freed or only on disk."""
    if tensor.is_meta or not tensor.numel() or hasattr(tensor, "placements"):
        return False
    return hasattr(tensor, "__tensor_flatten__") or tensor.untyped_storage().nbytes() > 0


def weight_of(layer: Any) -> Tensor | None:
    """The values that the layer computes with, or None if its format is not known."""
    weight = None if own(layer, "parametrizations") else getattr(layer, "weight", None)
    if not isinstance(weight, Tensor):
        return None
    if hasattr(layer, "unquantized_weight"):  # OneTrainer's. Its fused layers have no values of their own
        values: Tensor | None = layer.unquantized_weight(torch.float32, weight.device)
    else:
        values = _unpacked(layer, weight) if is_readable(weight) else None
    if values is None or not values.is_floating_point() or values.dim() < 2:
        return None
    is_whole = not isinstance(layer, nn.Linear) or values.numel() == layer.in_features * layer.out_features
    return values.detach() if is_whole else None


def _unpacked(layer: Any, weight: Any) -> Any:
    if getattr(weight, "quant_state", None) is not None:
        return sys.modules["bitsandbytes"].functional.dequantize_4bit(weight.data, weight.quant_state)
    if hasattr(weight, "SCB") and weight.dtype == torch.int8:  # the first forward pass moves the rows' scales
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        return weight.data * (scales.to(weight.device).view(-1, 1) / 127)
    if unpack := getattr(sys.modules.get(type(weight).__module__), "dequantize_gguf_tensor", None):
        return unpack(weight)
    if type(weight).dequantize is not Tensor.dequantize:  # quanto and torchao
        return weight.dequantize()
    if type(weight) not in (Tensor, nn.Parameter) and weight.element_size() == 1:
        return None
    scales = {name: own(layer, name) for name in (*vars(layer), *layer._parameters, *layer._buffers) if "scale" in name}
    scales = {name: scale for name, scale in scales.items() if isinstance(scale, Tensor)}
    if not scales:
        return weight
    scale = next((scales[name] for name in _SCALES if name in scales), None)
    if scale is None or weight.element_size() != 1 or not weight.is_floating_point():
        return None
    if scale.numel() > 1 and len(scale) != len(weight):
        return None
    rows = len(weight) if scale.numel() > 1 else 1  # one scale for the tensor, each row, or each block of a row
    scale = scale.to(weight.device, torch.float32).reshape(rows, -1, 1)
    return weight.float().reshape(rows, scale.shape[1], -1).mul_(scale).view(weight.shape)


def norm_of(matrix: Tensor) -> Tensor:
    """Row by row, since one long fp32 sum loses digits, and a few rows at a time, to need little memory."""
    pieces = matrix.flatten(1).split(max(1, _ELEMENTS_AT_ONCE // matrix[0].numel()))
    norm: Tensor = torch.cat([piece.float().norm(dim=1) for piece in pieces]).norm()
    return norm


def await_transfers() -> None:
    """Block swapping and layer offloading copy weights on streams of their own."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
