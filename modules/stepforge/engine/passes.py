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
from stepforge.engine.sharded_passes import ShardedPasses
from stepforge.engine.shards import Collectives
from stepforge.stages.context import StepContext

# Returns a value that a stage `wants`, given its name, the batch, and a function for the batch's step counts.
Supplier = Callable[[str, Batch, Callable[[], Tensor]], Tensor]


class Begun(NamedTuple):
    """A step whose first passes have run already, on copies."""

    passes: int  # how many
    state: Tensors  # the stacks that they have advanced
    results: Tensors  # theirs, with the `update` for the next pass
    given: Tensors  # for the later stages


NOT_BEGUN = Begun(0, {}, {}, {})


class PassRunner:
    """Chains a batch's kernels, and runs each compiled, in the interpreter's tiles, or eagerly."""

    def __init__(self, supplier: Supplier, collectives: Collectives) -> None:
        self.launches = 0  # sweeps of generated kernels
        self._supplier, self._sharded = supplier, ShardedPasses(collectives)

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

    def _inputs(self, batch: StackedBatch, stacks: Tensors, wants: Iterable[str]) -> Tensors:
        tensors = {"key": batch.noise_keys, **stacks}
        for name in wants:
            if name not in stacks:
                tensors[name] = self._supplier(name, batch, lambda: stacks["step"])
        if batch.shard is not None and "whole_grad_sq" not in stacks:
            tensors["whole_grad_sq"] = self._sharded.whole_grad_sq(batch, stacks["grad"])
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
        most = batch.placement.batch_elements
        generated = isinstance(runner, GeneratedKernel)
        large = tensors["weight"][0].numel() > most
        in_tiles = large and not generated and kernel.traces and (batch.shard is None or kernel.elementwise)
        if runner is None and not in_tiles:
            if batch.shard is None:
                return kernel(tensors, numbers.by_name)
            return self._sharded.run(batch, kernel, tensors, numbers)
        if kernel.grad_dtype is not None and "whole_grad_sq" not in tensors:  # given 0, a traced kernel sums by itself
            tensors = {**tensors, "whole_grad_sq": numbers.vector.new_zeros(len(batch.params), 1, 1)}
        if runner is None or in_tiles:
            return interpreter(trace(kernel))(tensors, numbers.vector, most)
        if isinstance(runner, GeneratedKernel):
            self.launches += runner.sweeps
        update = {"update": tensors["update"].contiguous()} if "update" in tensors else {}
        return runner(tensors | update, numbers)
