"""Spectral scaling, which gives the step a size that follows the layer's shape."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.lines import COLUMNS, ROWS
from stepforge.stages.maths import matrix_shape, norm
from stepforge.stages.settings import ShapingSettings
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage, WholeTensorStage
from stepforge.stages.tags import Tags, oft_block_size

_LEFT_VECTOR = Slot("spectral_u", Kind.ROW)
_BLOCK_VECTORS = Slot("spectral_blocks", Kind.SHAPED)
_LEAST_LENGTH = 1e-6


def power_iteration(step: StepContext, slot: Slot, multiply: Callable[[Tensor], Tensor], least: float) -> Tensor:
    """Turn the unit vector in `slot`, which starts at random, to its product. Returns the product's length."""
    rows, columns = step.update.shape[1:]
    draw = step.normal(rows, 1) if slot.kind is Kind.ROW else step.normal(1, columns)
    step[slot], length = _turned(step[slot], draw, multiply, least)
    return length


def _turned(kept: Tensor, draw: Tensor, multiply: Callable[[Tensor], Tensor], least: float) -> tuple[Tensor, Tensor]:
    """A product that is shorter than `least` says nothing about the direction, so the vector then stays."""
    vector = torch.where(norm(kept) > 0, kept, draw / norm(draw))
    product = multiply(vector)
    length = norm(product)
    return torch.where(length >= least, product / length, vector), length


def _there_and_back(matrix: Tensor, left: Tensor) -> Tensor:
    right = COLUMNS.dot(matrix, left)
    return ROWS.dot(matrix, right / norm(right).clamp(min=_LEAST_LENGTH**2))


class SpectralScale(WholeTensorStage):
    """Set the update's spectral norm to `target`, estimated by one power iteration a step."""

    needs_rows = True
    slots = (_LEFT_VECTOR,)

    rows: Number
    columns: Number
    target: Number

    def numbers(self) -> dict[str, float]:
        least = 1 / (math.sqrt(self.rows) + math.sqrt(self.columns))
        return {"spectral_norm": self.target, "least_norm": least}

    def apply(self, step: StepContext) -> None:
        step.apply_gain()
        length = power_iteration(step, _LEFT_VECTOR, lambda left: _there_and_back(step.update, left), _LEAST_LENGTH)
        step.amplify(step.numbers["spectral_norm"] / torch.maximum(length, step.numbers["least_norm"]))


class BlockSpectralScale(WholeTensorStage):
    """The same for each of OFT's skew-symmetric blocks, whose upper triangles are the tensor's rows."""

    needs_rows = True
    runs_eagerly = True

    blocks: int
    size: int
    target: Number

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (replace(_BLOCK_VECTORS, shape=(self.blocks, self.size)),)

    def numbers(self) -> dict[str, float]:
        return {"spectral_norm": self.target, "least_norm": 1 / (2 * math.sqrt(self.size))}

    def apply(self, step: StepContext) -> None:
        step.apply_gain()
        size, kept = self.size, step[_BLOCK_VECTORS]
        triangles = step.update.reshape(-1, size * (size - 1) // 2)
        rows, columns = torch.triu_indices(size, size, 1, device="cpu").to(triangles.device)
        upper = triangles.new_zeros(len(triangles), size, size)
        upper[:, rows, columns] = triangles
        skew = upper - upper.mT
        vectors, draws = (each.reshape(-1, size, 1) for each in (kept, step.normal(self.blocks, size)))
        vectors, lengths = _turned(vectors, draws, lambda left: _there_and_back(skew, left), _LEAST_LENGTH)
        step[_BLOCK_VECTORS] = vectors.reshape(kept.shape)
        scales = step.numbers["spectral_norm"] / torch.maximum(lengths, step.numbers["least_norm"])
        step.update = (triangles * scales.view(-1, 1)).view(step.update.shape)


class PeakScale(WholeTensorStage):
    """A vector's counterpart: set the largest element to 1."""

    def apply(self, step: StepContext) -> None:
        step.apply_gain()
        step.amplify(1 / step.update.abs().amax((1, 2), keepdim=True).clamp(min=1e-12))


def spectral_scaling(settings: ShapingSettings, shape: Shape) -> Stage | None:
    return scaling_for(shape, settings.tags) if settings.spectral_normalization else None


def scaling_for(shape: Shape, tags: Tags) -> Stage:
    if tags.counts_as_vector(shape):
        return PeakScale()
    if tags.is_oft:
        return BlockSpectralScale(math.prod(shape[:-1]), oft_block_size(shape[-1]), tags.oft_scale / 2)
    rows, columns = matrix_shape(shape)
    return SpectralScale(rows, columns, 1.0 if tags.is_lora_a else math.sqrt(rows / columns))
