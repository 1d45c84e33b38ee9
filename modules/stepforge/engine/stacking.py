"""Copies a batch's tensors into stacks for its kernels, and copies the results back."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.engine.ambient import version_of
from stepforge.engine.backends.generated.built import is_dense
from stepforge.engine.batch import Rows, StackedBatch
from stepforge.engine.freed import require_memory, require_storage
from stepforge.engine.kernel import OF_WHOLE_GRADIENT, Tensors
from stepforge.engine.numbers import Numbers
from stepforge.engine.passes import NOT_BEGUN, Begun, PassRunner
from stepforge.engine.sharded_passes import ShardedPasses, own_parts
from stepforge.engine.transfers import Transfers
from stepforge.errors import StepError
from stepforge.storage.specs import Matrix


class Operands(NamedTuple):
    """The tensors for one run of a batch's kernels: all of the batch, or one piece of a large tensor."""

    rows: Rows  # the weights and the state
    grads: Sequence[Tensor]
    matrices: Mapping[str, Matrix]  # the shape in which a kernel sees each of `rows`
    overrides: Tensors  # kernel inputs that replace the batch's own
    begun: Begun = NOT_BEGUN


def operands_of(batch: StackedBatch, state: Rows) -> Operands:
    """The operands of a whole batch. Raises `StepError` if the memory of any has been freed."""
    grads: list[Any] = [each.grad for each in batch.params]
    _require_memory(batch, {"weight": batch.params, "grad": grads, **state})
    if len(grads) == 1:  # a hook's batch is not planned again when its weight moves
        require_storage(batch.members[0].label, {"weight": batch.params[0]})
    return Operands({"weight": batch.params, **state}, grads, batch.recipe.matrices, {})


def _require_memory(batch: StackedBatch, rows: Rows) -> None:
    for key, own in rows.items():
        require_memory(key, own, list(map(Tensor.data_ptr, own)), batch.members)


class StackRunner:
    """Runs a batch's passes on stacks of its operands. Offloaded state is stacked in an offloader's buffers."""

    def __init__(self, passes: PassRunner, transfers: Transfers, sharded: ShardedPasses) -> None:
        self._passes, self._transfers, self._sharded = passes, transfers, sharded

    def run(self, batch: StackedBatch, numbers: Numbers, operands: Operands, *, rehearsal: bool) -> Tensors:
        """Stack the operands, run the passes, and copy the stacks back unless this is a rehearsal or a dry run."""
        rows, grads, matrices, overrides, begun = operands
        device, count, homes = batch.device, len(grads), batch.placement.homes
        if batch.recipe.is_gathered:
            begun = begun._replace(state={key: own.contiguous() for key, own in own_parts(batch, begun.state).items()})
        writes = not (rehearsal or batch.recipe.is_dry)
        offloaded = {key: own for key, own in rows.items() if key != "weight" and homes.of(key) != device}
        stacks = {
            key: begun.state[key].view(count, *own[0].shape)
            if key in begun.state
            else _stacked(own, device, copy=rehearsal)
            for key, own in rows.items()
            if key not in offloaded
        }
        offloader = self._transfers.offloader_for(batch) if offloaded else None
        version = version_of(rows["weight"][0]) if offloader else 0
        try:
            lent = offloader.lend(offloaded) if offloader else {}
            for key in lent.keys() & begun.state.keys():
                lent[key].copy_(begun.state[key].view_as(lent[key]))
            changing = {key: stack.view(count, *matrices[key]) for key, stack in (stacks | lent).items()}
            if not begun.passes:
                overrides = {"grad": _stacked(grads, device, copy=False).view(count, *matrices["weight"]), **overrides}
            skips = batch.skips.index_select(0, batch.index).view(count, 1, 1)
            run = self._run_gathered if batch.recipe.is_gathered else self._passes.run
            results = run(batch, numbers, {**changing, "skips": skips, **overrides}, begun)
            if rehearsal:
                _require_finite(batch, changing)
            if writes:
                batch.skips.scatter_(0, batch.index, skips.view(count))
                for key, stack in stacks.items():
                    if stack is not rows[key][0] and key not in batch.recipe.constant_keys:
                        torch._foreach_copy_(list(rows[key]), list(stack.unbind()))
            if offloader:
                offloader.take_back(write_back=writes)
        except BaseException:
            if offloader:  # the weights cannot be restored, so write the state back only if they have changed
                offloader.take_back(write_back=version_of(rows["weight"][0]) != version)
            raise
        return results

    def read(self, batch: StackedBatch, state: Rows, keys: Collection[str], *, copy: bool) -> Tensors:
        """Stacks of those of the weights, gradients and state that `keys` names, as the first pass sees them."""
        rows = {"weight": batch.params, "grad": [each.grad for each in batch.params] if "grad" in keys else [], **state}
        wanted: dict[str, Any] = {key: own for key, own in rows.items() if key in keys}
        _require_memory(batch, wanted)
        homes, matrices = batch.placement.homes, batch.recipe.matrices
        offloaded = {key: own for key, own in wanted.items() if key in state and homes.of(key) != batch.device}
        stacks = {key: _stacked(own, batch.device, copy=copy) for key, own in wanted.items() if key not in offloaded}
        if offloaded:
            stacks |= self._transfers.copies(batch, offloaded)
        stacks = {key: stack.view(len(batch.params), *matrices[key]) for key, stack in stacks.items()}
        return self._sharded.gathered(batch, stacks) if batch.recipe.is_gathered else stacks

    def _run_gathered(self, batch: StackedBatch, numbers: Numbers, stacks: Tensors, begun: Begun) -> Tensors:
        assert batch.shard is not None
        whole = self._sharded.gathered(batch, stacks)
        results = self._passes.run(batch, numbers, whole, begun)
        changed = {
            key: each for key, each in whole.items() if key != "grad" and each.data_ptr() != stacks[key].data_ptr()
        }
        for key, own in own_parts(batch, {} if batch.recipe.is_dry else changed).items():
            stacks[key].copy_(own)
        # The trackers add most tallies up over the ranks.
        return {name: each if name in OF_WHOLE_GRADIENT else each * batch.shard.share for name, each in results.items()}


def is_usable(tensor: Tensor, device: torch.device) -> bool:
    """Whether a kernel on `device` can use the tensor without a copy."""
    return tensor.device == device and is_dense(tensor) and tensor.data_ptr() != 0


def _stacked(rows: Sequence[Tensor], device: torch.device, *, copy: bool) -> Tensor:
    """A contiguous stack of `rows`. A single usable row is returned itself, unless `copy` is set."""
    if len(rows) == 1 and not copy and is_usable(rows[0], device):
        return rows[0]
    return torch.stack(list(rows)).to(device).contiguous()


def _require_finite(batch: StackedBatch, tensors: Tensors) -> None:
    floats = {key: values for key, values in tensors.items() if values.is_floating_point()}
    finite = torch.stack([values.isfinite().flatten(1).all(1) for values in floats.values()]).tolist()
    for key, flags in zip(floats, finite, strict=True):
        if not all(flags):
            raise StepError(
                f"The step would leave NaN or Inf in the {key} of {batch.members[flags.index(False)].label}."
            )
