"""Runs a program with torch operations: in tiles to keep temporaries small, or whole for torch.compile."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.engine.ir.graph import REDUCTIONS, Address, Domain, Node
from stepforge.engine.ir.schedule import Program, Sweep
from stepforge.engine.ir.trace import RESULT
from stepforge.storage.addressing import pack_signs
from stepforge.storage.specs import WORD, Extent

_NAMED_OTHERWISE: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "quotient": torch.floor_divide,
    "at_least": torch.maximum,
    "at_most": torch.minimum,
    "equal": torch.eq,
}
_REDUCED_DIMS = {Domain.SCALAR: (1, 2), Domain.ROW: (2,), Domain.COLUMN: (1,)}
_pack_signs = pack_signs.dispatch(Tensor)  # torch.compile cannot follow the dispatch


class _Tile(NamedTuple):
    """A range of rows and columns. In a sweep over samples, `left` and `right` count samples."""

    top: int
    bottom: int
    left: int
    right: int


class Interpreter:
    """Runs a program's sweeps in order."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._steps = [_steps(sweep) for sweep in program.sweeps]

    def __call__(self, tensors: Mapping[str, Tensor], numbers: Tensor, most: int | None = None) -> dict[str, Tensor]:
        """Run the program as its kernel would, on about `most` elements of each tensor at a time."""
        run = _Run(self._program, tensors, numbers)
        for sweep, steps in zip(self._program.sweeps, self._steps, strict=True):
            run.sweep(sweep, steps, most)
        return {spec.key.removeprefix(RESULT): run.tensors[spec.key] for spec in self._program.results}


@cache
def interpreter(program: Program) -> Interpreter:
    return Interpreter(program)


def _steps(sweep: Sweep) -> list[tuple[Node, list[int]]]:
    """The nodes to compute, each with the values that can be freed after it."""
    needed = {node.order for node in sweep.keeps} | {node.args[0].order for node in sweep.reductions}
    needed |= {node.order for store in sweep.stores for node in (store.value, store.guard) if node is not None}
    steps = []
    for node in reversed(sweep.nodes):
        arguments = set() if node.op in REDUCTIONS else {arg.order for arg in node.args}
        steps.append((node, sorted(arguments - needed)))
        needed |= arguments
    return steps[::-1]


class _Run:
    def __init__(self, program: Program, tensors: Mapping[str, Tensor], numbers: Tensor) -> None:
        self._weight, self._numbers, self._unrolled = tensors["weight"], numbers, program.unrolled
        batch, rows, width = self._weight.shape
        samples = [tensors[spec.key].shape[2] for spec in program.inputs if spec.extent is Extent.SAMPLED]
        self._lengths = {"rows": rows, "columns": width // program.unrolled, "samples": samples[0] if samples else 0}
        self._known: dict[int, Tensor] = {}
        self.tensors = dict(tensors)
        for spec in program.inputs:
            if spec.extent is Extent.SAMPLED and spec.every == 1:
                self.tensors[spec.key] = tensors[spec.key].view(batch, rows, width)
        for spec in program.results:
            shape = (rows, width) if spec.extent is Extent.FULL else (1, 1)
            self.tensors[spec.key] = self._weight.new_empty(batch, *shape, dtype=spec.dtype)

    def sweep(self, sweep: Sweep, steps: list[tuple[Node, list[int]]], most: int | None) -> None:
        for node in sweep.reductions:
            rows = self._lengths["rows"] if node.domain is Domain.ROW else 1
            columns = self._lengths["columns"] if node.domain is Domain.COLUMN else 1
            start = 0.0 if node.op == "sum" else -math.inf
            self._known[node.order] = self._weight.new_full(
                (self._weight.shape[0], rows, columns), start, dtype=node.dtype
            )
        for tile in self._tiles(sweep.domain, most):
            self._work_on(sweep, steps, tile)

    def _tiles(self, domain: Domain, most: int | None) -> Iterator[_Tile]:
        rows, columns = self._lengths["rows"], self._lengths["samples" if domain is Domain.SAMPLED else "columns"]
        if most is None or domain not in (Domain.FULL, Domain.SAMPLED):
            yield _Tile(0, rows, 0, columns)
            return
        rows, most = 1 if domain is Domain.SAMPLED else rows, most // self._unrolled
        width = max(1, min(columns, most // min(rows, WORD)))
        height = max(1, most // width // WORD) * WORD
        for top in range(0, rows, height):
            for left in range(0, columns, width):
                yield _Tile(top, min(top + height, rows), left, min(left + width, columns))

    def _work_on(self, sweep: Sweep, steps: list[tuple[Node, list[int]]], tile: _Tile) -> None:
        values = {node.order: _cut(self._known[node.order], node.domain, sweep.domain, tile) for node in sweep.imports}
        for node, spent in steps:
            values[node.order] = self._value(node, values, sweep.domain, tile)
            for order in spent:
                del values[order]
        for node in sweep.keeps:  # a copy, as it may be a view of something that is about to be stored
            self._known[node.order] = values[node.order].clone()
        for node in sweep.reductions:
            running, source = _cut(self._known[node.order], node.domain, sweep.domain, tile), values[node.args[0].order]
            if node.op == "sum":
                running.add_(source.sum(_REDUCED_DIMS[node.domain], keepdim=True))
            else:
                running.clamp_(min=source.amax(_REDUCED_DIMS[node.domain], keepdim=True))
        stored = []
        for address, node, guard in sweep.stores:
            target, value = self._memory(address, node.domain, sweep.domain, tile), values[node.order]
            stored.append((target, value if guard is None else torch.where(values[guard.order], value, target)))
        for target, value in stored:
            target.copy_(value)

    def _value(self, node: Node, values: Mapping[int, Tensor], swept: Domain, tile: _Tile) -> Tensor:
        op = node.op
        if op in REDUCTIONS:
            return self._known[node.order]
        if op in ("constant", "length"):
            return self._weight.new_full(
                (), node.detail if op == "constant" else self._lengths[node.detail], dtype=node.dtype
            )
        if op == "number":
            return self._numbers[node.detail]
        if op == "load":
            memory = self._memory(node.detail, node.domain, swept, tile)
            return memory[:, self._counted(0, tile.bottom - tile.top) // WORD] if node.detail.banded else memory
        if op in ("place", "row_in_band"):
            return self._places(node, tile)
        arguments = [values[arg.order] for arg in node.args]
        if op in ("gather", "pick"):
            source, places = (self.tensors[node.detail] if op == "gather" else arguments[0]), arguments[-1]
            return source.flatten(1)[:, places[0]]
        if op == "pack":
            return _pack_signs(arguments[0].float())
        if op in ("cast", "bitcast"):
            return arguments[0].to(node.dtype) if op == "cast" else arguments[0].view(node.dtype)
        function: Any = _NAMED_OTHERWISE[op] if op in _NAMED_OTHERWISE else getattr(torch, op)
        return function(*arguments)  # type: ignore[no-any-return]

    def _places(self, node: Node, tile: _Tile) -> Tensor:
        if node.domain is Domain.SAMPLED:
            return self._counted(tile.left, tile.right).view(1, 1, -1)
        rows = self._counted(tile.top, tile.bottom).view(1, -1, 1)
        if node.op == "row_in_band":
            return rows & (WORD - 1)
        return (
            rows
            if node.domain is Domain.ROW
            else rows * self._lengths["columns"] + self._counted(tile.left, tile.right)
        )

    def _counted(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=self._weight.device)

    def _memory(self, address: Address, domain: Domain, swept: Domain, tile: _Tile) -> Tensor:
        memory = self.tensors[address.key]
        if address.stride > 1:
            memory = memory.unflatten(2, (-1, address.stride))[..., address.offset]
        if address.banded:
            tile = _Tile(tile.top // WORD, (tile.bottom + WORD - 1) // WORD, tile.left, tile.right)
        return _cut(memory, domain, swept, tile)


def _cut(values: Tensor, domain: Domain, swept: Domain, tile: _Tile) -> Tensor:
    """The tile's part of `values`. A sweep over samples gets rows and columns whole, because it indexes into them."""
    if domain is Domain.SAMPLED:
        return values[:, :, tile.left : tile.right]
    if swept is not Domain.FULL or domain is Domain.SCALAR:
        return values
    if domain is not Domain.COLUMN:
        values = values[:, tile.top : tile.bottom]
    return values if domain is Domain.ROW else values[:, :, tile.left : tile.right]
