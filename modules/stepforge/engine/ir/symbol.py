"""A stand-in for a tensor, which records what the stages do to it."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any, Union

import torch

from stepforge.engine.ir.graph import Domain, Graph, Node, UntraceableError

Operand = Union["Symbol", float]

_ALONG_ROWS = (Domain.FULL, Domain.ROW)
_ALONG_COLUMNS = (Domain.FULL, Domain.COLUMN, Domain.SAMPLED)


class Symbol:
    """Stands for [batch, rows, columns], of any size.

    Neighbours that a stage tells apart are unrolled: each has a node of its own, and `inner` is their shape.
    `unflatten` makes them dimensions 3 and up. Views share `nodes`, so an operation in place reaches them all.
    """

    is_cpu = False

    def __init__(
        self, graph: Graph, nodes: list[Node], inner: tuple[int, ...] = (), dtype: torch.dtype | None = None
    ) -> None:
        self.graph, self.nodes, self.inner = graph, nodes, inner
        self.dtype = dtype or nodes[0].dtype

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    def __bool__(self) -> bool:
        raise UntraceableError("a stage branches on a tensor's value")

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        """The in-place form of any operation."""
        if not (name.endswith("_") and name[:-1] in vars(Symbol)):
            raise AttributeError(f"{name!r} is not among the operations that a stage may use")
        return lambda *args, **kwargs: self.copy_(getattr(self, name[:-1])(*args, **kwargs))

    @property
    def values(self) -> list[Node]:
        return [self.graph.bitcast(node, self.dtype) for node in self.nodes]

    @property
    def shape(self) -> tuple[int, Operand, Operand]:
        domain = self.nodes[0].domain
        columns = self.length("samples" if domain is Domain.SAMPLED else "columns") * len(self.nodes)
        return 1, self.length("rows") if domain in _ALONG_ROWS else 1, columns if domain in _ALONG_COLUMNS else 1

    def length(self, name: str) -> "Symbol":
        return Symbol(self.graph, [self.graph.node("length", torch.int32, detail=name)])

    # Types and views

    def to(self, dtype: torch.dtype, copy: bool = False) -> "Symbol":
        if dtype is self.dtype and not copy:
            return self
        return Symbol(self.graph, [self.graph.cast(node, dtype) for node in self.values], self.inner)

    def view(self, dtype: torch.dtype) -> "Symbol":
        return Symbol(self.graph, self.nodes, self.inner, dtype)

    def unflatten(self, dim: int, sizes: tuple[int, ...]) -> "Symbol":
        if (dim, sizes[0], math.prod(sizes[1:])) != (2, -1, len(self.nodes)):
            raise UntraceableError(f"{len(self.nodes)} neighbours cannot be seen as {sizes}")
        return Symbol(self.graph, self.nodes, sizes[1:], self.dtype)

    def flatten(self, start: int) -> "Symbol":
        if start != 2:
            raise UntraceableError("rows cannot be joined")
        return Symbol(self.graph, self.nodes, (), self.dtype)

    def __getitem__(self, index: Any) -> "Symbol":
        """`[:, 0, places]` reads a stored tensor at those places. Dimensions of size 1 come and go freely."""
        if not _gathers(index) and index in (0, (..., None, None)):
            return self
        if not _gathers(index) or self.nodes[0].op != "load":
            raise UntraceableError(f"the index {index!r} is not supported")
        key = self.nodes[0].detail.key
        return Symbol(self.graph, [self.graph.node("gather", self.dtype, at, detail=key) for at in index[2].values])

    def copy_(self, source: "Symbol") -> "Symbol":
        if len(source.nodes) != len(self.nodes) or source.nodes[0].domain is not self.nodes[0].domain:
            raise UntraceableError("an operation in place changes the shape")
        self.nodes[:] = source.to(self.dtype).values
        return self

    def new_full(self, size: tuple[()], value: Operand) -> "Symbol":
        return self._lifted(value, self.dtype)

    def full_like(self, value: Operand) -> "Symbol":
        return self._lifted(value, self.dtype)

    def ones_like(self) -> "Symbol":
        return self.full_like(1)

    # The operations that back ends know

    def add(self, other: Operand) -> "Symbol":
        return self._apply("add", self, other)

    def sub(self, other: Operand) -> "Symbol":
        return self._apply("sub", self, other)

    def mul(self, other: Operand) -> "Symbol":
        return self._apply("mul", self, other)

    def div(self, other: Operand) -> "Symbol":
        return self._apply("div", self, other, real=True)

    def pow(self, other: Operand) -> "Symbol":
        return self._apply("pow", self, other, real=True)

    def atan2(self, other: Operand) -> "Symbol":
        return self._apply("atan2", self, other)

    def copysign(self, other: "Symbol") -> "Symbol":
        return self._apply("copysign", self, other)

    def addcmul(self, left: Operand, right: Operand) -> "Symbol":
        return self._apply("addcmul", self, left, right)

    def bitwise_and(self, other: Operand) -> "Symbol":
        return self._apply("and", self, other)

    def bitwise_xor(self, other: Operand) -> "Symbol":
        return self._apply("xor", self, other)

    def neg(self) -> "Symbol":
        return self._apply("neg", self)

    def abs(self) -> "Symbol":
        return self._apply("abs", self)

    def floor(self) -> "Symbol":
        return self._apply("floor", self)

    def sqrt(self) -> "Symbol":
        return self._apply("sqrt", self)

    def exp(self) -> "Symbol":
        return self._apply("exp", self)

    def expm1(self) -> "Symbol":
        return self._apply("expm1", self)

    def erfinv(self) -> "Symbol":
        return self._apply("erfinv", self)

    def where(self, chosen: Operand, other: Operand, *, out: "Symbol | None" = None) -> "Symbol":
        """As `torch.where`, with `self` as the condition."""
        dtype = _promoted((chosen, other))
        result = _combined("where", dtype, [self, self._lifted(chosen, dtype), self._lifted(other, dtype)])
        return result if out is None else out.copy_(result)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> "Symbol":
        raised = self if min is None else self._apply("at_least", self, min)
        return raised if max is None else self._apply("at_most", raised, max)

    def __invert__(self) -> "Symbol":
        return self._apply("not", self)

    def __lshift__(self, other: Operand) -> "Symbol":
        return self._apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> "Symbol":
        return self._apply("shift_right", self, other)

    def __floordiv__(self, other: Operand) -> "Symbol":
        """For places, which are never negative."""
        return self._apply("quotient", self, other)

    def __rsub__(self, other: Operand) -> "Symbol":
        return self._apply("sub", other, self)

    def __rtruediv__(self, other: Operand) -> "Symbol":
        return self._apply("div", other, self, real=True)

    def __lt__(self, other: Operand) -> "Symbol":
        return self._apply("less", self, other, result=torch.bool)

    def __le__(self, other: Operand) -> "Symbol":
        return self._apply("less_equal", self, other, result=torch.bool)

    def __gt__(self, other: Operand) -> "Symbol":
        return self._apply("less", other, self, result=torch.bool)

    def __ge__(self, other: Operand) -> "Symbol":
        return self._apply("less_equal", other, self, result=torch.bool)

    def __eq__(self, other: Operand) -> "Symbol":  # type: ignore[override]
        return self._apply("equal", self, other, result=torch.bool)

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__, __truediv__, __and__, __neg__ = sub, div, bitwise_and, neg

    # Operations made of those

    def square(self) -> "Symbol":
        return self * self

    def rsqrt(self) -> "Symbol":
        return 1 / self.sqrt()

    def atan(self) -> "Symbol":
        return self.atan2(1.0)

    def sign(self) -> "Symbol":
        return (self > 0).where(self.ones_like(), (self < 0).where(-self.ones_like(), 0))

    def maximum(self, other: "Symbol") -> "Symbol":
        return (other == other).where(self.clamp(min=other), other)

    def minimum(self, other: "Symbol") -> "Symbol":
        return (other == other).where(self.clamp(max=other), other)

    def nan_to_num(self, nan: float, posinf: float) -> "Symbol":
        finite = (self == math.inf).where(posinf, self.clamp(min=torch.finfo(self.dtype).min))
        return (self == self).where(finite, nan)

    def lerp(self, end: "Symbol", weight: "Symbol") -> "Symbol":
        """From the nearer end, as torch does, so that a weight of 1 gives `end` exactly."""
        near = weight < 0.5
        return near.where(self, end).addcmul(near.where(weight, weight - 1), end - self)

    # Reductions

    def sum(self, dim: int | tuple[int, ...], keepdim: bool) -> "Symbol":
        return self._reduced("sum", Symbol.add, dim)

    def amax(self, dim: int | tuple[int, ...], keepdim: bool) -> "Symbol":
        return self._reduced("amax", Symbol.maximum, dim)

    def mean(self, dim: int, keepdim: bool) -> "Symbol":
        outer = Symbol(self.graph, self.nodes[:1]) if self.inner else self
        return self.sum(dim, keepdim) / (*outer.shape, *self.inner)[dim]

    def _reduced(self, op: str, join: Callable[["Symbol", "Symbol"], "Symbol"], dim: int | tuple[int, ...]) -> "Symbol":
        dims = {each % (3 + len(self.inner)) for each in (dim if isinstance(dim, tuple) else (dim,))}
        inner = self.inner or (len(self.nodes),)
        joined = [3 + place in dims if self.inner else 2 in dims for place in range(len(inner))]
        groups: dict[tuple[int, ...], list[Symbol]] = {}
        for index, node in zip(product(*map(range, inner)), self.values, strict=True):
            kept = tuple(0 if goes else each for each, goes in zip(index, joined, strict=True))
            groups.setdefault(kept, []).append(Symbol(self.graph, [node]))
        nodes = [reduce(join, group).values[0] for group in groups.values()]
        source = nodes[0].domain
        rows, columns = source in _ALONG_ROWS and 1 not in dims, source in _ALONG_COLUMNS and 2 not in dims
        target = (source if columns else Domain.ROW) if rows else Domain.COLUMN if columns else Domain.SCALAR
        if target is not source:
            nodes = [self.graph.node(op, self.dtype, node, domain=target) for node in nodes]
        return Symbol(self.graph, nodes, tuple(1 if goes else n for n, goes in zip(self.inner, joined, strict=False)))

    def _lifted(self, operand: Operand, dtype: torch.dtype) -> "Symbol":
        if isinstance(operand, Symbol):
            return operand.to(dtype)
        return Symbol(self.graph, [self.graph.constant(operand, dtype)])

    def _apply(self, op: str, *operands: Operand, real: bool = False, result: torch.dtype | None = None) -> "Symbol":
        dtype = _promoted((*operands, 1.0) if real else operands)
        return _combined(op, result or dtype, [self._lifted(each, dtype) for each in operands])

    # Last, as their names hide Python's own within the class.

    def int(self) -> "Symbol":
        return self.to(torch.int32)

    def float(self) -> "Symbol":
        return self.to(torch.float32)


def _gathers(index: Any) -> bool:
    return isinstance(index, tuple) and isinstance(index[-1], Symbol)


def _promoted(operands: Sequence[Operand]) -> torch.dtype:
    dtype = reduce(torch.promote_types, [each.dtype for each in operands if isinstance(each, Symbol)])
    real = any(isinstance(each, float) for each in operands)
    return torch.float32 if real and not dtype.is_floating_point else dtype


def _combined(op: str, dtype: torch.dtype, operands: list[Symbol]) -> Symbol:
    """One node for each neighbour, with torch's broadcasting."""
    graph, unflattened = operands[0].graph, any(each.inner for each in operands)
    shapes = [each.inner or (len(each.nodes),) for each in operands]
    inner = tuple(map(max, zip(*(shape for shape in shapes if math.prod(shape) > 1), strict=True)))
    inner = inner or max(shapes, key=len)
    spread = [_broadcast(each.values, shape, inner) for each, shape in zip(operands, shapes, strict=True)]
    nodes = [graph.node(op, dtype, *args) for args in zip(*spread, strict=True)]
    return Symbol(graph, nodes, inner if unflattened else ())


def _broadcast(nodes: list[Node], shape: tuple[int, ...], wanted: tuple[int, ...]) -> list[Node]:
    if len(nodes) == 1:
        return nodes * math.prod(wanted)
    by_index = dict(zip(product(*map(range, shape)), nodes, strict=True))
    indices = product(*map(range, wanted))
    return [by_index[tuple(each % size for each, size in zip(index, shape, strict=True))] for index in indices]
