"""The change that each method makes to a weight, before its scale. Parts are fp32, and weights are [outputs, ...]."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.model_map.bases import own

Parts = Mapping[str, Tensor]


def product_norms(ups: Sequence[Tensor], downs: Sequence[Tensor]) -> Tensor:
    """The norm of BA for pairs of equal shapes. Its square is the inner product of their small Gram matrices."""
    up, down = (torch.stack(list(each)).flatten(2).float() for each in (ups, downs))
    return ((up.mT @ up) * (down @ down.mT)).sum((1, 2)).clamp(min=0).sqrt()


def lora_pair(parts: Parts) -> tuple[Tensor, Tensor]:
    """B and A, with any middle convolution folded into A."""
    down = parts["down"].flatten(1)
    if "mid" in parts:
        down = torch.einsum("ij...,jr->ir...", parts["mid"], down).flatten(1)
    return parts["up"].flatten(1), down


def _factor(parts: Parts, method: str, number: int) -> Tensor:
    """One of the two factors of a LoHa or LoKr, which may be whole, of low rank, or in Tucker form."""
    name = f"{method}_w{number}"
    if name in parts:
        return parts[name]
    left, right, core = parts[f"{name}_a"], parts[f"{name}_b"], parts.get(f"{method}_t{number}")
    if core is None:
        return left.flatten(1) @ right.flatten(1)
    return torch.einsum("ij...,ip,jr->pr...", core, left, right)


def lokr_norm(parts: Parts) -> Tensor:
    norm: Tensor = _factor(parts, "lokr", 1).norm() * _factor(parts, "lokr", 2).norm()
    return norm


def whole_change(method: str, parts: Parts) -> Tensor:
    """The full matrix, for adapters whose own forward pass builds it too."""
    if method == "loha":
        return _factor(parts, "hada", 1) * _factor(parts, "hada", 2)
    if method == "lokr":
        return torch.kron(*(_factor(parts, "lokr", number).flatten(1).contiguous() for number in (1, 2)))
    return torch.mm(*lora_pair(parts))


def with_magnitude(weight: Tensor, change: Tensor, scale: Tensor | float, parts: Parts) -> Tensor:
    """DoRA gives each output or input of the changed weight a length that it learns."""
    length = next(parts[name] for name in ("dora_scale", "magnitude_vector", "magnitude") if name in parts)
    if "dora_scale" not in parts or length.dim() == 1:  # only that one may run along the inputs
        length = length.reshape(-1, *[1] * (weight.dim() - 1))
    change = change.reshape(weight.shape)
    scaled = change * scale
    direction = weight + (change if "magnitude" in parts else scaled)  # ai-toolkit leaves the scale out here
    axes = [axis for axis, size in enumerate(length.shape) if size == 1]
    norms = torch.linalg.vector_norm(direction, dim=axes, keepdim=True)
    return scaled.addcmul_(direction, length / norms.clamp(min=torch.finfo(norms.dtype).tiny) - 1)


def turned_inputs(weight: Tensor, triangles: Tensor, rotation: Any) -> Tensor:
    """PEFT's and OneTrainer's OFT. Their series for the rotation differs between releases, so their own is used."""
    size = rotation.block_size
    if own(rotation, "oft_scaled"):
        triangles = triangles / (2 * math.sqrt(size - 1))
    if own(rotation, "coft"):
        triangles = rotation._project_batch(triangles, eps=rotation.eps)
    turns = rotation._cayley_batch(triangles, size, rotation.use_cayley_neumann, rotation.num_cayley_neumann_terms)
    change: Tensor = weight.reshape(len(weight), -1, size).transpose(0, 1) @ (turns - _identity(turns))
    return change


def turned_outputs(weight: Tensor, blocks: Tensor, limit: float) -> Tensor:
    """kohya's and LyCORIS's OFT: the Cayley rotation of a skew matrix Q, less the identity, is 2Q / (I - Q)."""
    skew = blocks - blocks.mT
    skew = skew * (limit / (skew.norm() + 1e-8)).clamp(max=1)
    turns: Tensor = torch.linalg.solve_ex(_identity(skew) - skew, 2 * skew).result
    return (turns.mT @ weight.reshape(*blocks.shape[:2], -1)).reshape(weight.shape)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
