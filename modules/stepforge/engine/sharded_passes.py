"""The parts of a sharded tensor's step that need the other ranks."""

import math
from functools import partial

import torch
from torch import Tensor

from stepforge.engine.batch import StackedBatch
from stepforge.engine.kernel import Kernel, Tensors, working_dtype
from stepforge.engine.numbers import Numbers
from stepforge.engine.shards import Collectives
from stepforge.stages.maths import SHARD_SUMS, ShardSums


class ShardedPasses:
    """Runs eager kernels on this rank's rows, with the results that the whole tensors would give."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives

    def whole_grad_sq(self, batch: StackedBatch, grads: Tensor) -> Tensor:
        """The squared norm of each stacked gradient, over all ranks."""
        assert batch.shard is not None
        norms = torch.linalg.vector_norm(grads, dim=(1, 2), keepdim=True, dtype=working_dtype(batch.recipe.dtype))
        return self._collectives.sum(norms.square(), batch.shard.group)

    def run(self, batch: StackedBatch, kernel: Kernel, tensors: Tensors, numbers: Numbers) -> Tensors:
        """Run one pass. Sums are taken over all ranks, and each matrix is multiplied whole, on one rank."""
        shard, collectives = batch.shard, self._collectives
        assert shard is not None
        if kernel.multiplies_matrices:

            def work(whole: Tensor, members: slice) -> Tensor:
                own = {"key": batch.whole_keys[members], "step": tensors["step"][members], "ok": tensors["ok"][members]}
                return kernel({**own, "weight": whole, "update": whole}, numbers.by_name)["update"]

            return {"update": collectives.on_whole_matrices(tensors["update"], shard, batch.members[0].index, work)}
        token = SHARD_SUMS.set(ShardSums(partial(collectives.sum, group=shard.group), math.prod(shard.shape)))
        try:
            return kernel(tensors, numbers.by_name)
        finally:
            SHARD_SUMS.reset(token)
