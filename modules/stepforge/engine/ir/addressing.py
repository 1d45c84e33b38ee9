"""The traced forms of the operations in `storage.addressing`."""

from functools import cache

import torch

from stepforge.engine.ir.graph import Domain, Node, UntraceableError
from stepforge.engine.ir.symbol import Operand, Symbol
from stepforge.storage import addressing


@addressing.places.register(Symbol)
def places(like: Symbol, rows: Operand, columns: Operand) -> Symbol:  # type: ignore[misc]
    graph = like.graph
    if not isinstance(columns, Symbol):
        return Symbol(graph, [graph.node("place", torch.int32, domain=Domain.ROW)])
    if not isinstance(rows, Symbol):
        raise UntraceableError("columns cannot be counted alone")
    place = Symbol(graph, [graph.node("place", torch.int32, domain=Domain.FULL)])
    if graph.unrolled == 1:
        return place
    return Symbol(graph, [(place * graph.unrolled + offset).values[0] for offset in range(graph.unrolled)])


@addressing.pack_signs.register(Symbol)
def pack_signs(values: Symbol) -> Symbol:  # type: ignore[misc]
    return Symbol(values.graph, [values.graph.node("pack", torch.int32, node) for node in (values > 0).values])


@addressing.unpack_signs.register(Symbol)
def unpack_signs(packed: Symbol, rows: Operand) -> Symbol:  # type: ignore[misc]
    return packed << Symbol(packed.graph, [packed.graph.node("row_in_band", torch.int32, domain=Domain.FULL)])


@addressing.sampled.register(Symbol)
def sampled(values: Symbol, like: Symbol, stride: int, first: Symbol | None = None) -> Symbol:  # type: ignore[misc]
    """Rebuild the expression so that it reads its inputs only at the sampled elements."""
    if like.nodes[0].domain is Domain.FULL:  # every element is a sample
        return values
    graph, unrolled = values.graph, values.graph.unrolled
    columns = values.length("columns")
    element = Symbol(graph, [graph.node("place", torch.int32, domain=Domain.SAMPLED)]) * stride
    # Clamped, so that even a wrong `first` cannot read outside the tensor.
    element = element if first is None else element + first.int()
    element = element.clamp(0, values.length("rows") * columns * unrolled - 1)
    place = element.quotient(unrolled) if unrolled > 1 else element
    row = place.quotient(columns)
    at = {Domain.FULL: place.values[0], Domain.ROW: row.values[0], Domain.COLUMN: (place - row * columns).values[0]}

    @cache
    def moved(node: Node) -> Node:
        if node.domain is Domain.SCALAR:
            return node
        if node.domain is not Domain.FULL:
            if unrolled > 1:
                raise UntraceableError("the rows and columns of unrolled neighbours cannot be sampled")
            return graph.node("pick", node.dtype, node, at[node.domain], domain=Domain.SAMPLED)
        if node.op == "place":
            return at[Domain.FULL]
        if node.op == "load" and not node.detail.banded:
            key, every, offset, _ = node.detail
            where = place * every + offset if every > 1 else place
            return graph.node("gather", node.dtype, where.values[0], detail=key)
        if not node.args:
            raise UntraceableError("packed signs cannot be sampled")
        return graph.node(node.op, node.dtype, *map(moved, node.args), detail=node.detail)

    chosen, *others = (Symbol(graph, [moved(node)]) for node in values.values)
    for offset, neighbour in enumerate(others, 1):
        chosen = (element - place * unrolled == offset).where(neighbour, chosen)
    return chosen
