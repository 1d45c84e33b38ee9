"""Traces a kernel by running it on `Symbol`s."""

from functools import cache
from typing import Any

import torch

from stepforge.engine.ir import addressing  # noqa: F401  (registers the traced forms)
from stepforge.engine.ir.graph import Address, Domain, Graph, Node, Store
from stepforge.engine.ir.schedule import Program, schedule
from stepforge.engine.ir.symbol import Symbol
from stepforge.engine.kernel import Kernel, working_dtype
from stepforge.stages.maths import total
from stepforge.storage.specs import Extent, TensorSpec

RESULT = "result "  # begins the key of a tensor that the kernel returns

_DOMAINS = {
    Extent.SCALAR: Domain.SCALAR,
    Extent.ROW: Domain.ROW,
    Extent.ROW_SETS: Domain.ROW,
    Extent.COLUMN: Domain.COLUMN,
}


@cache
def trace(kernel: Kernel) -> Program:
    """The kernel's program. Raises `UntraceableError` if a stage uses an operation that cannot be traced."""
    (graph, tensors, numbers), dtype = symbols_for(kernel), working_dtype(kernel.dtype)
    loads, given = {key: each.values for key, each in tensors.items()}, dict(tensors)
    if "whole_grad_sq" in tensors:  # a program has no optional inputs, so 0 stands for a sum that is not given
        grad, told = tensors["grad"].to(dtype), tensors["whole_grad_sq"]
        given["whole_grad_sq"] = torch.where(told == 0, total(grad * grad), told)
    results: dict[str, Any] = kernel(given, numbers)

    stores = [
        _store(before, after)
        for key, nodes in loads.items()
        for before, after in zip(nodes, tensors[key].values, strict=True)
        if after is not before
    ]
    returned = []
    for name, result in results.items():
        extent = Extent.FULL if name == "update" else Extent.SCALAR
        returned.append(TensorSpec(RESULT + name, extent, result.dtype))
        places = loads_of(graph, returned[-1])
        stores += [Store(at.detail, value, None) for at, value in zip(places, result.values, strict=True)]
    return schedule(stores, kernel.inputs, tuple(returned), dtype, graph.unrolled)


def symbols_for(kernel: Kernel) -> tuple[Graph, dict[str, Any], dict[str, Any]]:
    """A new graph, with the tensors and the numbers to call the kernel on."""
    graph, dtype = Graph(kernel.unrolled), working_dtype(kernel.dtype)
    tensors = {spec.key: Symbol(graph, loads_of(graph, spec)) for spec in kernel.inputs}
    numbers = {
        name: Symbol(graph, [graph.node("number", dtype, detail=place)])
        for place, name in enumerate(kernel.number_names)
    }
    return graph, tensors, numbers


def loads_of(graph: Graph, spec: TensorSpec) -> list[Node]:
    """The load of an input, once for each unrolled neighbour."""
    domain = _DOMAINS.get(spec.extent, Domain.FULL)
    if spec.extent is Extent.SAMPLED and spec.every > 1:
        domain = Domain.SAMPLED
    count = graph.unrolled // spec.every if domain in (Domain.FULL, Domain.COLUMN) else 1
    if spec.extent in (Extent.BLOCKS, Extent.ROW_SETS, Extent.SCALAR):
        count = 1 if spec.extent is Extent.BLOCKS else spec.every  # blocks are only gathered from
    banded = spec.extent is Extent.SIGN_BITS
    return [
        graph.node("load", spec.dtype, domain=domain, detail=Address(spec.key, count, offset, banded))
        for offset in range(count)
    ]


def _store(before: Node, after: Node) -> Store:
    """The store of a changed value. `where(ok, new, old)` becomes a guarded store, which a skipped tensor omits."""
    if after.op == "where" and after.args[2] is before and after.args[0].domain is Domain.SCALAR:
        return Store(before.detail, after.args[1], after.args[0])
    return Store(before.detail, after, None)
