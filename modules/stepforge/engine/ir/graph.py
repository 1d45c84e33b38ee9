"""The graph of a traced kernel. It does not depend on the sizes of the tensors."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import torch


class UntraceableError(RuntimeError):
    """A stage does something that the intermediate form cannot express."""

    def __init__(self, cause: str, cure: str = "Write the stage without it") -> None:
        super().__init__(f"Cause: {cause}. Cure: {cure}, or set `runs_eagerly = True` on the stage.")


class UnknownOperationError(UntraceableError, AttributeError):
    """A stage calls a method or a torch function that `Symbol` lacks."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name!r} is not among the operations that a stage may use", "Build it from those that are")


class Domain(Enum):
    """The extent of a value: one entry for each tensor, row, column, sample or element."""

    SCALAR = "tensor"
    ROW = "row"
    COLUMN = "column"
    SAMPLED = "sample"
    FULL = "element"


class Address(NamedTuple):
    """Element `place * stride + offset` of a tensor. With `banded`, 32 rows share one row of words."""

    key: str
    stride: int = 1
    offset: int = 0
    banded: bool = False


# Any other operation is elementwise, and has the name of the back ends' function for it.
FREE = ("constant", "number", "length")  # known before any sweep
REDUCTIONS = ("sum", "amax")


@dataclass(frozen=True, eq=False)
class Node:
    """One value. Equal values are the same object, and `order` puts a value after its arguments."""

    op: str
    dtype: torch.dtype
    domain: Domain
    args: tuple["Node", ...]
    detail: Any  # a constant's value, a number's index, a length's name, or where a load or a gather reads
    order: int


class Store(NamedTuple):
    """A write of `value` to memory."""

    address: Address
    value: Node
    guard: Node | None  # a flag for each tensor; where it is false, nothing is written


class Graph:
    """Creates nodes, and reuses equal ones. `unrolled` neighbours in a row form one column, with a node for each."""

    def __init__(self, unrolled: int) -> None:
        self.unrolled = unrolled
        self._nodes: dict[Hashable, Node] = {}

    def node(
        self, op: str, dtype: torch.dtype, *args: Node, domain: Domain | None = None, detail: Hashable = None
    ) -> Node:
        domain = domain or _joined({each.domain for each in args})
        key = (op, dtype, domain, args, repr(detail))  # repr tells 0.0 from -0.0
        return self._nodes.setdefault(key, Node(op, dtype, domain, args, detail, len(self._nodes)))

    def constant(self, value: float, dtype: torch.dtype) -> Node:
        return self.node("constant", dtype, detail=float(value) if dtype.is_floating_point else int(value))

    def cast(self, value: Node, dtype: torch.dtype) -> Node:
        """Convert a value. Narrow types go through fp32 or int32, so the back ends need few conversions."""
        if value.dtype is dtype:
            return value
        if value.op == "constant":
            return self.constant(value.detail, dtype)
        for end in (value.dtype, dtype):
            wide = torch.float32 if end.is_floating_point else torch.int32
            if end.itemsize < wide.itemsize and wide not in (value.dtype, dtype):
                return self.cast(self.cast(value, wide), dtype)
        return self.node("cast", dtype, value)

    def bitcast(self, value: Node, dtype: torch.dtype) -> Node:
        if value.op == "bitcast":
            value = value.args[0]
        return value if value.dtype is dtype else self.node("bitcast", dtype, value)


def _joined(domains: set[Domain]) -> Domain:
    domains.discard(Domain.SCALAR)
    if len(domains) < 2:
        return next(iter(domains), Domain.SCALAR)
    if Domain.SAMPLED in domains:
        raise UntraceableError("samples meet values that are not sampled")
    return Domain.FULL
