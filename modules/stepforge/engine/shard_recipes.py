"""Fits a rule to one rank's rows of a tensor. The state is cut from that of the whole, so any ranks can resume it."""

import math
from dataclasses import replace
from functools import cache

import torch

from stepforge.engine.kernel import Kernel
from stepforge.engine.layout import TensorLayout, lay_out
from stepforge.engine.recipe import Division, Recipe, fit
from stepforge.engine.shard_kernels import for_rows
from stepforge.engine.shards import Shard
from stepforge.stages.rule import Rule
from stepforge.stages.slots import Shape, Slot
from stepforge.storage.specs import Extent, Format, Matrix

# State that follows the weights, in whichever matrix a kernel sees them, and state that follows that matrix's rows.
_BY_WEIGHTS = (Extent.FULL, Extent.SAMPLED, Extent.STACKED_ROWS, Extent.STACKED_COLUMNS)
_BY_ROWS = (*_BY_WEIGHTS, Extent.ROW, Extent.ROW_SETS, Extent.LINES)


def fit_own_part(
    rule: Rule, shape: Shape, dtype: torch.dtype, grad_dtype: torch.dtype, shard: Shard | None, *, is_dry: bool = False
) -> tuple[Recipe, tuple[float, ...]]:
    """`fit`, for what this rank holds of a tensor of that shape."""
    whole, values = fit(rule, shape, dtype, grad_dtype, is_dry=is_dry)
    if shard is None:
        return whole, values
    recipe = _cut(whole, replace(shard, group=None))  # a cache must not keep the group alive
    if recipe.is_gathered:
        return recipe, values
    return recipe, (*values, shape[0], math.prod(shape), shard.share, recipe.first_sample)


@cache
def _cut(whole: Recipe, shard: Shard) -> Recipe:
    found = [_kernel_for_rows(kernel, matrix, shard) for kernel, matrix in whole.passes]
    kernels, is_gathered = list(filter(None, found)), not all(found)
    ranks = [replace(shard, rank=rank) for rank in range(shard.world)]
    layouts = [_laid_out(whole, each, is_gathered=is_gathered) for each in ranks]
    formats, stored = layouts[shard.rank]
    divided = [key for key, each in stored.items() if each.spec.extent in (_BY_WEIGHTS if is_gathered else _BY_ROWS)]
    parts = {key: tuple(math.prod(each[key].shape) for _, each in layouts) for key in divided}
    parts |= dict.fromkeys(("weight", "grad"), tuple(each.elements for each in ranks))
    own = replace(
        whole,
        shape=shard.local_shape,
        formats=formats,
        stored=stored,
        first_sample=-shard.start % whole.storage.stride,
        division=Division(whole, parts, shard.rank, is_gathered),
    )
    if is_gathered:
        return replace(own, divisible=False)
    matrices = (_own_matrix(kernel, matrix, shard) for kernel, matrix in whole.passes)
    return replace(own, passes=tuple(zip(kernels, matrices, strict=True)))


def _kernel_for_rows(kernel: Kernel, matrix: Matrix, shard: Shard) -> Kernel | None:
    """None if the pass needs the whole tensor, as when a block of 8-bit state would lie on two ranks."""
    if not kernel.flat and shard.largest % matrix[1] and shard.largest < math.prod(shard.shape):
        return None
    if not kernel.multiplies_matrices:
        return for_rows(kernel)
    needs_more = kernel.formats or any(stage.reads_weight or stage.wants for stage in kernel.stages)
    sees_only_update = kernel.update_in and kernel.update_out and not (needs_more or kernel.flat)
    return kernel if sees_only_update else None  # such a pass runs on one rank for each matrix


def _own_matrix(kernel: Kernel, matrix: Matrix, shard: Shard) -> Matrix:
    return (1, shard.elements) if kernel.flat else (shard.elements // matrix[1], matrix[1])


def _laid_out(
    whole: Recipe, shard: Shard, *, is_gathered: bool
) -> tuple[dict[Slot, tuple[Format, Matrix]], dict[str, TensorLayout]]:
    kernels = {format: kernel for kernel, _ in whole.passes for format in kernel.formats}
    formats, stored = {}, {"step": whole.stored["step"]}
    for slot, (format, matrix) in whole.formats.items():
        if not is_gathered:
            matrix = _own_matrix(kernels[format], matrix, shard)
        elif all(spec.extent in _BY_WEIGHTS for spec in format.specs):
            matrix = (1, shard.elements)
        formats[slot] = format, matrix
        stored |= lay_out(format, shard.local_shape, matrix, -shard.start % whole.storage.stride)
    if is_gathered:  # no kernel sees these
        stored = {key: replace(each, matrix=(1, math.prod(each.shape))) for key, each in stored.items()}
    return formats, stored
