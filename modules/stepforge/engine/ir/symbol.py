"""A stand-in for a tensor, which records what the stages do to it."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, NoReturn, Union

import torch
from torch import Tensor

from stepforge.engine.ir.graph import Domain, Graph, Node, UnknownOperationError, UntraceableError

Operand = Union["Symbol", float]

_ALONG_ROWS = (Domain.FULL, Domain.ROW)
_ALONG_COLUMNS = (Domain.FULL, Domain.COLUMN, Domain.SAMPLED)
_LOGICAL = ("and", "xor", "not")
_MULTIPLIED_OUT = (-2, -1, 2, 3)  # the same exponents as in torch


def _reflected(method: Callable[..., "Symbol"]) -> Callable[["Symbol", Operand], "Symbol"]:
    return lambda self, other: method(other, self)


def _in_place(method: Callable[..., "Symbol"]) -> Callable[..., "Symbol"]:
    return lambda self, *args, **kwargs: self.copy_(method(self, *args, **kwargs))


class Symbol:
    """A traced tensor of shape [batch, rows, columns], with unknown sizes.

    Neighbouring elements that a stage treats differently are unrolled: each has its own node, and `inner` is their
    shape. `unflatten` makes them dimensions 3 and up. Views share `nodes`, so they all see an in-place operation.
    """

    is_cpu = False

    def __init__(
        self, graph: Graph, nodes: list[Node], inner: tuple[int, ...] = (), dtype: torch.dtype | None = None
    ) -> None:
        self.graph, self.nodes, self.inner = graph, nodes, inner
        self.dtype = dtype or nodes[0].dtype

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """`torch.pow(a, b)` is `Symbol.pow(a, b)`, so a binary method may get a constant as its `self`."""
        if function.__name__ not in vars(Symbol):
            raise UnknownOperationError(function.__name__)
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        """The in-place form of any operation."""
        if not (name.endswith("_") and name[:-1] in vars(Symbol)):
            raise UnknownOperationError(name)
        return partial(_in_place(getattr(Symbol, name[:-1])), self)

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
        """`[:, 0, places]` gathers from a stored tensor. Adding or dropping a dimension of size 1 changes nothing."""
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
        return _lifted(self.graph, value, self.dtype)

    def full_like(self, value: Operand) -> "Symbol":
        return _lifted(self.graph, value, self.dtype)

    def ones_like(self) -> "Symbol":
        return self.full_like(1)

    # The operations that the back ends implement

    def add(self, other: Operand) -> "Symbol":
        return _apply("add", self, other)

    def sub(self, other: Operand) -> "Symbol":
        return _apply("sub", self, other)

    def mul(self, other: Operand) -> "Symbol":
        return _apply("mul", self, other)

    def div(self, other: Operand) -> "Symbol":
        return _apply("div", self, other, real=True)

    def pow(self, exponent: Operand) -> "Symbol":
        return _power(self, exponent)

    def quotient(self, other: Operand) -> "Symbol":
        """Integer division for indices. Back ends agree on it only for `self >= 0` and `other > 0`."""
        return _apply("quotient", self, other)

    def atan2(self, other: Operand) -> "Symbol":
        return _apply("atan2", self, other)

    def copysign(self, other: "Symbol") -> "Symbol":
        return _apply("copysign", self, other)

    def addcmul(self, left: Operand, right: Operand) -> "Symbol":
        return _apply("addcmul", self, left, right)

    def bitwise_and(self, other: Operand) -> "Symbol":
        return _apply("and", self, other)

    def bitwise_xor(self, other: Operand) -> "Symbol":
        return _apply("xor", self, other)

    def bitwise_not(self) -> "Symbol":
        return _apply("not", self)

    def bitwise_left_shift(self, other: Operand) -> "Symbol":
        return _apply("shift_left", self, other)

    def bitwise_right_shift(self, other: Operand) -> "Symbol":
        return _apply("shift_right", self, other)

    def neg(self) -> "Symbol":
        return _apply("neg", self)

    def abs(self) -> "Symbol":
        return _apply("abs", self) if self.dtype.is_floating_point else self.clamp(min=-self)

    def floor(self) -> "Symbol":
        return _apply("floor", self)

    def sqrt(self) -> "Symbol":
        return _apply("sqrt", self, real=True)

    def exp(self) -> "Symbol":
        return _apply("exp", self, real=True)

    def expm1(self) -> "Symbol":
        return _apply("expm1", self, real=True)

    def erfinv(self) -> "Symbol":
        return _apply("erfinv", self, real=True)

    def where(self, chosen: Operand, other: Operand, *, out: "Symbol | None" = None) -> "Symbol":
        """As `torch.where`, with `self` as the condition."""
        dtype = _promoted((chosen, other))
        result = _combined(
            "where", dtype, [self, _lifted(self.graph, chosen, dtype), _lifted(self.graph, other, dtype)]
        )
        return result if out is None else out.copy_(result)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> "Symbol":
        raised = self if min is None else _apply("at_least", self, min)
        return raised if max is None else _apply("at_most", raised, max)

    def lt(self, other: Operand) -> "Symbol":
        return _apply("less", self, other, compares=True)

    def le(self, other: Operand) -> "Symbol":
        return _apply("less_equal", self, other, compares=True)

    def eq(self, other: Operand) -> "Symbol":
        return _apply("equal", self, other, compares=True)

    # Operations built from those

    def gt(self, other: Operand) -> "Symbol":
        return _apply("less", other, self, compares=True)

    def ge(self, other: Operand) -> "Symbol":
        return _apply("less_equal", other, self, compares=True)

    def ne(self, other: Operand) -> "Symbol":
        return ~_apply("equal", self, other, compares=True)

    def bitwise_or(self, other: Operand) -> "Symbol":
        return _apply("xor", self, other) ^ _apply("and", self, other)

    def floor_divide(self, other: Operand) -> "Symbol":
        divisor = _whole_divisor(self, other, "//", "(a / b).floor()")
        if divisor.bit_count() == 1:
            return self >> (divisor.bit_length() - 1)
        quotient = self.quotient(divisor)
        return quotient - (quotient * divisor > self)  # C rounds towards zero

    def remainder(self, other: Operand) -> "Symbol":
        divisor = _whole_divisor(self, other, "%", "a - b * (a / b).floor()")
        return self - self // divisor * divisor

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
        """Interpolate from the nearer end, as torch does, so that a weight of 1 gives `end` exactly."""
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

    # Python's operators

    __add__, __sub__, __mul__, __truediv__, __pow__ = add, sub, mul, div, pow
    __floordiv__, __mod__, __neg__, __abs__, __invert__ = floor_divide, remainder, neg, abs, bitwise_not
    __and__, __or__, __xor__ = bitwise_and, bitwise_or, bitwise_xor
    __lshift__, __rshift__ = bitwise_left_shift, bitwise_right_shift
    __lt__, __le__, __gt__, __ge__ = lt, le, gt, ge
    __eq__, __ne__ = eq, ne  # type: ignore[assignment]

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = add, mul, bitwise_and, bitwise_or, bitwise_xor
    __rsub__, __rtruediv__, __rpow__ = _reflected(sub), _reflected(div), _reflected(pow)
    __rfloordiv__, __rmod__ = _reflected(floor_divide), _reflected(remainder)
    __rlshift__, __rrshift__ = _reflected(bitwise_left_shift), _reflected(bitwise_right_shift)

    # Without these, `x *= y` would only rebind the name, where torch writes to the tensor.
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(_in_place, (add, sub, mul, div, pow))
    __iand__, __ior__, __ixor__ = map(_in_place, (bitwise_and, bitwise_or, bitwise_xor))
    __ifloordiv__, __imod__ = map(_in_place, (floor_divide, remainder))
    __ilshift__, __irshift__ = map(_in_place, (bitwise_left_shift, bitwise_right_shift))

    def __pos__(self) -> "Symbol":
        return self

    def __matmul__(self, other: Operand) -> NoReturn:
        raise UntraceableError("a stage multiplies matrices with `@`", "Set `multiplies_matrices = True`")

    def __bool__(self) -> NoReturn:
        raise UntraceableError("a stage branches on a tensor's value", "Use `torch.where`")

    def __float__(self) -> NoReturn:
        raise UntraceableError("a stage turns a tensor into a Python number", "Use the tensor's own methods")

    __int__ = __float__

    # These come last, because they hide the built-in `int` and `float` in the class body.

    def int(self) -> "Symbol":
        return self.to(torch.int32)

    def float(self) -> "Symbol":
        return self.to(torch.float32)


def _gathers(index: Any) -> bool:
    return isinstance(index, tuple) and isinstance(index[-1], Symbol)


def _promoted(operands: Sequence[Operand]) -> torch.dtype:
    """The type of a result. As in torch, a constant changes it only from a flag to an integer, or to a float."""
    dtype = reduce(torch.promote_types, [each.dtype for each in operands if isinstance(each, Symbol)], torch.bool)
    for constant in (_dtype_of(each) for each in operands if not isinstance(each, Symbol)):
        if not dtype.is_floating_point and (constant.is_floating_point or dtype is torch.bool):
            dtype = constant
    return dtype


def _dtype_of(constant: float | Tensor) -> torch.dtype:
    if isinstance(constant, Tensor):
        return constant.dtype if constant.is_floating_point() else _dtype_of(constant.item())
    return torch.float32 if isinstance(constant, float) else torch.bool if isinstance(constant, bool) else torch.int32


def _lifted(graph: Graph, operand: Operand, dtype: torch.dtype) -> Symbol:
    return operand.to(dtype) if isinstance(operand, Symbol) else Symbol(graph, [graph.constant(operand, dtype)])


def _apply(op: str, *operands: Operand, real: bool = False, compares: bool = False) -> Symbol:
    """Record an elementwise operation. With `real`, integers are converted to floats first."""
    graph = next(each.graph for each in operands if isinstance(each, Symbol))
    dtype = _promoted((*operands, 1.0) if real else operands)
    if dtype is torch.bool and op not in _LOGICAL:  # back ends have no arithmetic on flags
        return _apply(op, *(_lifted(graph, each, torch.int32) for each in operands), compares=compares) != 0
    return _combined(op, torch.bool if compares else dtype, [_lifted(graph, each, dtype) for each in operands])


def _power(base: Operand, exponent: Operand) -> Symbol:
    """`torch.pow`. A small Python int as the exponent is multiplied out, which is far quicker than the C library.

    Float exponents always call the library. A product or a root can differ from it in the last bit, and so would
    change the results of rules whose exponent is a setting.
    """
    if not isinstance(base, Symbol) or not isinstance(exponent, int | float):
        return _apply("pow", base, exponent)
    base = base.to(_promoted((base, exponent)))
    if exponent < 0 and not base.dtype.is_floating_point:
        raise UntraceableError(f"a stage raises integers to the power {exponent}", f"Write it as {float(exponent)}")
    if isinstance(exponent, int) and exponent in _MULTIPLIED_OUT:
        factors = reduce(Symbol.mul, [base] * abs(exponent))
        return factors if exponent > 0 else 1 / factors
    power = _apply("pow", base, exponent)
    if abs(exponent) == 0.5:  # torch takes a root, which differs from `pow` at -0 and -Inf
        return (base > 0).where(power, base.sqrt() if exponent > 0 else base.rsqrt())
    return power


def _whole_divisor(dividend: Operand, divisor: Operand, sign: str, cure: str) -> int:
    """The divisor of `//` or `%`. An integer division by a tensor could meet a zero, which would end the process."""
    if not (isinstance(divisor, int) and divisor > 0) or _promoted((dividend,)).is_floating_point:
        raise UntraceableError(f"`{sign}` needs an integer tensor and a positive Python int", f"Write `{cure}`")
    return divisor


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
