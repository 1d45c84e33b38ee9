"""Kernels for one rank's rows of a tensor. They make no collective call, so they compile like any other.

A sum over the whole tensor is an input of such a kernel. Before it runs, a *round* finds this rank's part of each sum
that needs only the sums of earlier rounds, and the ranks add those up. A round is the same kernel, and writes nothing
else. Which sums there are, and in which round each can be found, is read from the traced stages.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from torch import Tensor

from stepforge.engine.ir.graph import REDUCTIONS, Domain, Node, UntraceableError
from stepforge.engine.ir.schedule import Program, reachable
from stepforge.engine.ir.symbol import Symbol
from stepforge.engine.ir.trace import loads_of, symbols_for, trace
from stepforge.engine.kernel import Kernel, Tensors, working_dtype
from stepforge.stages.maths import SHARD_SUMS, ShardSums
from stepforge.storage.specs import Extent, TensorSpec

SUM = "sum "  # begins the key of a sum over the ranks
# The numbers that place a shard in its tensor. `SHARE` is its part of the elements.
NUMBERS = ROWS, ELEMENTS, SHARE, FIRST_SAMPLE = "whole_rows", "whole_elements", "own_share", "first_sample"

_WITH_ROWS = (Domain.FULL, Domain.ROW, Domain.SAMPLED)
_NOT_BY_ROWS = (Extent.BLOCKS, Extent.SIGN_BITS, Extent.SHAPED)


class Sum(NamedTuple):
    spec: TensorSpec
    round: int


@dataclass(frozen=True)
class ShardKernel(Kernel):
    """Its tallies add up over the ranks to the whole tensor's, but each rank has the whole gradient's norm."""

    sums: tuple[Sum, ...] = ()  # in the order in which the stages ask for them
    round: int | None = None  # None in the kernel that takes the step

    def _inputs(self) -> tuple[TensorSpec, ...]:
        own = (spec for spec in super()._inputs() if spec.key != "whole_grad_sq")
        return (*own, *(each.spec for each in self.sums))

    @cached_property
    def rounds(self) -> tuple["ShardKernel", ...]:
        count = max((each.round + 1 for each in self.sums), default=0)
        return tuple(replace(self, round=number, is_dry=True) for number in range(count))

    def __call__(self, tensors: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> Tensors:
        sums = iter(self.sums)

        def over_ranks(own: Tensor) -> Tensor:
            (spec, found_in), values = next(sums), own.flatten(2)
            if found_in == self.round:
                tensors[spec.key].copy_(values)
            else:
                values.copy_(tensors[spec.key])
            return own

        with _summing(ShardSums(over_ranks, numbers[ROWS], numbers[ELEMENTS])):
            results = super().__call__({key: tensors[key] for key in tensors if key != "whole_grad_sq"}, numbers)
        if self.round is not None:
            return {}
        alike = {name for stage in self.stages for name in stage.whole_tensor_tallies}
        return {name: value * numbers[SHARE] if name in alike else value for name, value in results.items()}


@cache
def for_rows(kernel: Kernel) -> ShardKernel | None:
    """The kernel for a shard, or None if it combines rows in other ways than through the sums of `stages.maths`."""
    if not kernel.traces or any(spec.extent in _NOT_BY_ROWS for spec in kernel.inputs):
        return None
    bare = ShardKernel(**{each.name: getattr(kernel, each.name) for each in fields(kernel)})
    bare = replace(bare, number_names=(*kernel.number_names, *NUMBERS))
    try:
        return replace(bare, sums=_find_sums(bare))
    except UntraceableError:
        return None


@cache
def lean_program(kernel: ShardKernel) -> Program:
    """A round's program with only the inputs that it uses, so that no others need to be stacked."""
    program = trace(kernel)
    nodes = [node for sweep in program.sweeps for node in sweep.nodes]
    keys = {node.detail.key for node in nodes if node.op == "load"}
    keys |= {node.detail for node in nodes if node.op == "gather"}
    keys |= {store.address.key for sweep in program.sweeps for store in sweep.stores}
    return replace(program, inputs=tuple(spec for spec in program.inputs if spec.key in keys))


def _find_sums(kernel: ShardKernel) -> tuple[Sum, ...]:
    graph, tensors, numbers = symbols_for(kernel)
    sums: dict[str, Sum] = {}

    def require_own_rows(values: Iterable[Node]) -> list[Node]:
        nodes = reachable(values)
        if any(_joins_rows(node, flat=kernel.flat) for node in nodes):
            raise UntraceableError("a stage needs the rows of other ranks")
        return nodes

    def over_ranks(own: Any) -> Any:
        nodes, key = own.values, f"{SUM}{len(sums)}"
        extent, every = (Extent.SCALAR, len(nodes)) if nodes[0].domain is Domain.SCALAR else (Extent.COLUMN, 1)
        spec = TensorSpec(key, extent, working_dtype(kernel.dtype), every)
        if own.dtype is not spec.dtype or not all(_joins_rows(node, flat=False) for node in nodes):
            raise UntraceableError("a stage adds up values that every rank has")
        used = [node.detail.key for node in require_own_rows(node.args[0] for node in nodes) if node.op == "load"]
        sums[key] = Sum(spec, max((sums[each].round + 1 for each in used if each in sums), default=0))
        own.flatten(2).copy_(Symbol(graph, loads_of(graph, spec)))
        return own

    with _summing(ShardSums(over_ranks, numbers[ROWS], numbers[ELEMENTS])):
        results: dict[str, Any] = Kernel.__call__(kernel, tensors, numbers)
    written = [*tensors.values(), *(results[name] for name in results.keys() & {"update"})]
    require_own_rows(node for each in written for node in each.values)
    return tuple(sums.values())


def _joins_rows(node: Node, *, flat: bool) -> bool:
    return node.op in REDUCTIONS and node.args[0].domain in _WITH_ROWS and (flat or node.domain is not Domain.ROW)


@contextmanager
def _summing(sums: ShardSums) -> Iterator[None]:
    token = SHARD_SUMS.set(sums)
    try:
        yield
    finally:
        SHARD_SUMS.reset(token)
