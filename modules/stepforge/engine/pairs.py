"""Runs the first part of a `PairStage` for a cohort. It writes nothing."""

from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.ambient import exact_products
from stepforge.engine.batch import Cohort, Rows, StackedBatch
from stepforge.engine.kernel import Tensors, without_autocast, working_dtype
from stepforge.engine.numbers import Numbers
from stepforge.engine.passes import Begun, PassRunner
from stepforge.engine.stacking import StackRunner
from stepforge.stages.context import StepContext
from stepforge.stages.paired import Joint, PairStage, jointly


class BatchFactors:
    """The `Factors` of one batch."""

    def __init__(
        self, batch: StackedBatch, numbers: Numbers, state: Rows, stacks: StackRunner, passes: PassRunner
    ) -> None:
        self._batch, self._numbers, self._state, self._stacks, self._passes = batch, numbers, state, stacks, passes
        kernels = [kernel for kernel, _ in batch.recipe.passes]
        place = next(place for place, each in enumerate(kernels) if isinstance(each.stages[-1], PairStage))
        self._earlier, (self._kernel, self._matrix) = kernels[:place], batch.recipe.passes[place]
        self._advanced: Tensors = {}
        self._results: Tensors = {}

    def prepare(self) -> Generator[Joint, Tensor, Begun]:
        stage = self._kernel.stages[-1]
        assert isinstance(stage, PairStage) and self._earlier, "Another stage must come before a PairStage."
        update, given = yield from stage.prepare(self)
        advanced, results, self._advanced, self._results = self._advanced, self._results, {}, {}
        return Begun(len(self._earlier), advanced, results | {"update": update}, given)

    def stored(self) -> StepContext:
        step, dtype = StepContext(), working_dtype(self._batch.recipe.dtype)
        tensors = self._copies({"weight", "step", *(spec.key for each in self._kernel.formats for spec in each.specs)})
        step.weight = tensors["weight"].to(dtype).view(-1, *self._matrix)
        step.state = {each.name: each.decode(tensors, dtype, copy=False) for each in self._kernel.formats}
        step.steps_done, step.numbers = tensors["step"], self._numbers.by_name
        return step

    def incoming(self) -> StepContext:
        batch = self._batch
        if batch.is_idle:
            step, dtype = StepContext(), working_dtype(batch.recipe.dtype)
            step.grad = step.update = torch.zeros(len(batch.params), *self._matrix, dtype=dtype, device=batch.device)
            return step
        slots = {spec.key for kernel in self._earlier for each in kernel.formats for spec in each.specs}
        reads_weight = any(stage.reads_weight for kernel in self._earlier for stage in kernel.stages)
        stacks = self._copies({"grad", "step", *slots, *["weight"] * reads_weight})
        if not reads_weight:  # a kernel still takes its sizes from it
            stacks["weight"] = torch.empty_like(stacks["grad"], dtype=batch.recipe.dtype)
        grad, self._results = self._passes.begin(len(self._earlier), batch, self._numbers, stacks)
        self._advanced, step = {key: stacks[key] for key in slots}, StepContext()
        step.grad, step.update = grad.view(-1, *self._matrix), self._results.pop("update").view(-1, *self._matrix)
        return step

    def partners(self, stack: Tensor) -> Joint:
        assert self._batch.cohort is not None
        return jointly(self._batch.cohort.partners, stack)

    def _copies(self, keys: Collection[str]) -> Tensors:
        return self._stacks.read(self._batch, self._state, keys, copy=True)


@torch.no_grad()
def prepare_together(cohort: Cohort, batches: Sequence[BatchFactors]) -> list[Begun]:
    """Take each batch's step as far as the second part of its `PairStage`."""
    preparations = [each.prepare() for each in batches]
    answers: list[Any] = [None] * len(batches)
    with without_autocast(cohort.device), exact_products(cohort.device):
        while True:
            requests, results = list[Joint](), list[Begun]()
            for preparation, answer in zip(preparations, answers, strict=True):
                try:
                    requests.append(preparation.send(answer))
                except StopIteration as end:
                    results.append(end.value)
            if not requests:
                return results
            answers = _answered(cohort, requests[0].function, [request.stacks for request in requests])


def _answered(cohort: Cohort, function: Callable[..., Tensor], stacks: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """A pair's factors may differ in device and dtype, so each gets its answer in its own."""
    joined = [torch.cat([each.to(cohort.device) for each in argument]) for argument in zip(*stacks, strict=True)]
    return [rows.to(own[0]) for rows, own in zip(function(*joined).split(cohort.sizes), stacks, strict=True)]
