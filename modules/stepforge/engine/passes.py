"""Runs a recipe's passes over stacked tensors, each on its back end."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from stepforge.engine.backends.audit import Runner
from stepforge.engine.backends.generated.built import GeneratedKernel
from stepforge.engine.batch import Batch, StackedBatch
from stepforge.engine.ir.interpreter import interpreter
from stepforge.engine.ir.trace import trace
from stepforge.engine.kernel import Kernel, Tensors, working_dtype
from stepforge.engine.numbers import Numbers
from stepforge.engine.shard_kernels import ShardKernel, lean_program
from stepforge.engine.sharded_passes import ShardedPasses, run_round
from stepforge.stages.context import StepContext

# Returns a value that a stage `wants`, given its name, the batch, and a function for the batch's step counts.
Supplier = Callable[[str, Batch, Callable[[], Tensor]], Tensor]


class Begun(NamedTuple):
    """A step whose first passes have run already, on copies."""

    passes: int  # how many
    state: Tensors  # the stacks that they have advanced
    results: Tensors  # theirs, with the `update` for the next pass
    given: Tensors  # for the later stages, or a shard's sums over the ranks


NOT_BEGUN = Begun(0, {}, {}, {})


class PassRunner:
    """Chains a batch's kernels, and runs each compiled, in the interpreter's tiles, or eagerly."""

    def __init__(self, supplier: Supplier, sharded: ShardedPasses) -> None:
        self.launches = 0  # sweeps of generated kernels
        self._supplier, self._sharded = supplier, sharded

    def run(self, batch: StackedBatch, numbers: Numbers, stacks: Tensors, begun: Begun = NOT_BEGUN) -> Tensors:
        """Update the weights and state in `stacks` in place, and return `ok` and the tallies."""
        tensors = self._inputs(batch, stacks | begun.given, batch.recipe.wants)
        return self._chain(slice(begun.passes, None), batch, numbers, tensors, dict(begun.results))

    def begin(self, passes: int, batch: StackedBatch, numbers: Numbers, stacks: Tensors) -> tuple[Tensor, Tensors]:
        """Run only the first passes. Returns the gradient after any clipping, and their results with the update."""
        stages = [stage for kernel, _ in batch.recipe.passes[:passes] for stage in kernel.stages]
        step, tensors = StepContext(), self._inputs(batch, stacks, (name for each in stages for name in each.wants))
        step.grad = stacks["grad"].to(working_dtype(batch.recipe.dtype))
        step.given, step.numbers = tensors, numbers.by_name
        for stage in stages:
            if stage.prepares_gradient:
                stage.apply(step)
        return step.grad, self._chain(slice(passes), batch, numbers, tensors, {})

    def run_round(self, kernel: ShardKernel, batch: StackedBatch, numbers: Numbers, stacks: Tensors) -> None:
        """Write this rank's part of one round's sums into `stacks`."""
        used = [spec.key for spec in lean_program(kernel).inputs]
        run_round(batch, kernel, self._inputs(batch, stacks, filter(used.__contains__, batch.recipe.wants)), numbers)

    def _inputs(self, batch: StackedBatch, stacks: Tensors, wants: Iterable[str]) -> Tensors:
        tensors = {"key": batch.noise_keys, **stacks}
        for name in wants:
            if name not in stacks:
                tensors[name] = self._supplier(name, batch, lambda: stacks["step"])
        return tensors

    def _chain(self, part: slice, batch: StackedBatch, numbers: Numbers, tensors: Tensors, results: Tensors) -> Tensors:
        count = len(batch.params)
        for (kernel, matrix), runner in zip(batch.recipe.passes[part], batch.placement.runners[part], strict=True):
            if results:
                tensors["weight"] = tensors["weight"].view(count, *matrix)
                tensors["update"] = results.pop("update").reshape(count, *matrix)
                tensors["ok"] = results["ok"]
            results |= self._run_pass(batch, kernel, runner, tensors, numbers)
        return results

    def _run_pass(
        self, batch: StackedBatch, kernel: Kernel, runner: Runner | None, tensors: Tensors, numbers: Numbers
    ) -> Tensors:
        if isinstance(kernel, ShardKernel):
            if kernel.grad_dtype is None:
                tensors = tensors | self._sharded.later_sums(batch, kernel, tensors, numbers)
        elif batch.shard is not None and not batch.recipe.is_gathered:
            return self._sharded.multiply(batch, kernel, tensors, numbers)
        most = batch.placement.batch_elements
        generated = isinstance(runner, GeneratedKernel)
        large = tensors["weight"][0].numel() > most
        in_tiles = large and not generated and kernel.traces
        if runner is None and not in_tiles:
            return kernel(tensors, numbers.by_name)
        if kernel.grad_dtype is not None and "whole_grad_sq" not in tensors:  # given 0, a traced kernel sums by itself
            tensors = {**tensors, "whole_grad_sq": numbers.vector.new_zeros(len(batch.params), 1, 1)}
        if runner is None or in_tiles:
            return interpreter(trace(kernel))(tensors, numbers.vector, most)
        if isinstance(runner, GeneratedKernel):
            self.launches += runner.sweeps
        update = {"update": tensors["update"].contiguous()} if "update" in tensors else {}
        return runner(tensors | update, numbers)
