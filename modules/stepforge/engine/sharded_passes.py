"""The parts of a stacked shard's step that need the other ranks."""

import torch
from torch import Tensor

from stepforge.engine.batch import StackedBatch
from stepforge.engine.ir.interpreter import interpreter
from stepforge.engine.kernel import Kernel, Tensors
from stepforge.engine.numbers import Numbers
from stepforge.engine.shard_kernels import ShardKernel, lean_program
from stepforge.engine.shards import Collectives
from stepforge.storage.noise import moved_on


def run_round(batch: StackedBatch, kernel: ShardKernel, tensors: Tensors, numbers: Numbers) -> None:
    """Write this rank's part of one round's sums into `tensors`. An empty shard leaves them as they are."""
    if batch.params[0].numel():
        # A program takes its sizes from the weight.
        sized = tensors if "weight" in tensors else tensors | {"weight": tensors["grad"]}
        interpreter(lean_program(kernel))(sized, numbers.vector, batch.placement.batch_elements)


class ShardedPasses:
    """Gives this rank's rows the results that the whole tensors would have. All ranks must form the same batches."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def later_sums(self, batch: StackedBatch, kernel: ShardKernel, tensors: Tensors, numbers: Numbers) -> Tensors:
        """The sums of a pass after the first. They need its update, so they cannot be found before the batch runs."""
        assert batch.shard is not None
        count, *matrix = tensors["weight"].shape
        sums = {spec.key: numbers.vector.new_zeros(count, *spec.matrix(*matrix)) for spec, _ in kernel.sums}
        for each in kernel.rounds:
            run_round(batch, each, tensors | sums, numbers)
            found = {spec.key: sums[spec.key] for spec, number in kernel.sums if number == each.round}
            totals = self._collectives.sum(torch.cat(list(found.values()), 2), batch.shard.group)
            parts = totals.split([own.shape[2] for own in found.values()], 2)
            sums |= zip(found, map(Tensor.contiguous, parts), strict=True)
        return sums

    def multiply(self, batch: StackedBatch, kernel: Kernel, tensors: Tensors, numbers: Numbers) -> Tensors:
        """Run a pass that multiplies matrices. Each matrix is multiplied whole, on one rank."""
        shard = batch.shard
        assert shard is not None
        keys = moved_on(batch.noise_keys, -shard.start)

        def work(whole: Tensor, members: slice) -> Tensor:
            own = {"key": keys[members], "step": tensors["step"][members], "ok": tensors["ok"][members]}
            return kernel({**own, "weight": whole, "update": whole}, numbers.by_name)["update"]

        return {"update": self._collectives.on_whole_matrices(tensors["update"], shard, batch.members[0].index, work)}

    def gathered(self, batch: StackedBatch, stacks: Tensors) -> Tensors:
        """The stacks of the whole tensors. State that every rank has whole is not copied."""
        division, shard, count = batch.recipe.division, batch.shard, len(batch.params)
        assert division is not None and shard is not None
        keys = sorted(stacks.keys() & division.parts.keys())
        parts = [division.parts[key] for key in keys]
        joined = dict(zip(keys, self._collectives.join([stacks[key] for key in keys], parts, shard), strict=True))
        matrices = division.whole.matrices
        return {key: each.view(count, *matrices.get(key, each.shape[1:])) for key, each in (stacks | joined).items()}


def own_parts(batch: StackedBatch, stacks: Tensors) -> Tensors:
    """Views of this rank's elements in stacks of whole tensors."""
    division = batch.recipe.division
    assert division is not None
    return {key: each.flatten(1)[:, None, division.span(key)] for key, each in stacks.items()}
