"""Steps a large tensor piece by piece, which keeps temporaries and copies small. The rule must be elementwise."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from stepforge.engine.batch import Rows, StackedBatch
from stepforge.engine.kernel import Tensors, working_dtype
from stepforge.engine.passes import Begun
from stepforge.engine.stacking import Operands, is_usable
from stepforge.storage.noise import moved_on
from stepforge.storage.specs import Extent


def piece_size(batch: StackedBatch, *, rehearsal: bool) -> int | None:
    """The most elements that a piece may have, or None if the batch is stepped whole."""
    if not batch.recipe.divisible or len(batch.params) > 1:
        return None
    param, placement = batch.params[0], batch.placement
    assert param.grad is not None
    needs_copy = rehearsal or not (is_usable(param, batch.device) and is_usable(param.grad, batch.device))
    size = placement.batch_elements if needs_copy else placement.piece_elements
    return size if param.numel() > size else None


def run_in_pieces(
    run: Callable[[Operands], Tensors], batch: StackedBatch, state: Rows, size: int, begun: Begun
) -> Tensors:
    """Call `run` on each piece of the batch's one tensor, and combine the results into the whole tensor's."""
    not_summed = batch.recipe.passes[0][0].whole_tensor_results
    results: Tensors = {}
    for piece in _pieces(batch, state, size, {} if batch.shard else {"whole_grad_sq": _whole_grad_sq(batch)}):
        latest = run(piece._replace(begun=begun))
        results = latest | {name: results[name] + latest[name] for name in results if name not in not_summed}
    return results


def _whole_grad_sq(batch: StackedBatch) -> Tensor:
    """The whole gradient's squared norm, by which all pieces take or skip the step together."""
    dtype = working_dtype(batch.recipe.dtype)
    # Also in pieces, because torch on a CPU converts its whole input before it sums.
    slices = _slices(batch.params[0], batch.placement.batch_elements, 1)
    norms = torch.stack([torch.linalg.vector_norm(grad.to(dtype)) for _, _, grad in slices])
    return norms.square().sum().view(1, 1, 1).to(batch.device)


def _pieces(batch: StackedBatch, state: Rows, size: int, given: Tensors) -> Iterator[Operands]:
    """Views of the weight, the gradient and the state. Only the last piece advances the step and skip counts."""
    recipe, param = batch.recipe, batch.params[0]
    kernel, (_, width) = recipe.passes[0]
    for start, weight, grad in _slices(param, size, recipe.unit):
        stop = start + weight.numel()
        is_last = stop == param.numel()
        matrix = (1, stop - start) if kernel.flat else ((stop - start) // width, width)
        rows, matrices = {"weight": [weight]}, {"weight": matrix}
        overrides = {"key": moved_on(batch.noise_keys, start), **given}
        if not is_last:
            overrides["skips"] = torch.zeros_like(batch.noise_keys)
        for key, (whole,) in state.items():
            spec = recipe.stored[key].spec
            if spec.extent is Extent.SCALAR:
                span = whole if is_last else whole.clone()
            else:
                every = width if spec.extent is Extent.ROW else spec.every
                span = whole.view(-1)[start // every : -(-stop // every)]
            height = spec.matrix(*matrix)[0]
            rows[key], matrices[key] = [span], (height, span.numel() // height)
        yield Operands(rows, [grad], matrices, overrides)


def _slices(param: Tensor, size: int, unit: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield (start, weight slice, gradient slice), where `start` counts elements and is a multiple of `unit`."""
    weight, grad = param, param.grad
    assert grad is not None
    if weight.is_contiguous() and grad.is_contiguous():
        weight, grad = weight.view(-1), grad.view(-1)
    row = weight.numel() // len(weight)
    least = unit // math.gcd(unit, row)
    rows = max(1, size // row // least) * least
    for start in range(0, len(weight), rows):
        yield start * row, weight[start : start + rows], grad[start : start + rows]
