"""What a generated kernel and its caller agree on: the tiles, the table's columns, and the scratch memory."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from stepforge.engine.ir.graph import Domain, Node, UntraceableError
from stepforge.engine.ir.schedule import Program, Sweep
from stepforge.storage.parts import WORD, Extent, Matrix, Part

_CELL = 8  # bytes that hold, and align, any one value


class Tiling(NamedTuple):
    """Sums follow the tiles, so these depend on the target alone."""

    chunk: int  # elements or samples in a tile of a flat sweep
    line: int  # values in a tile of a sweep over rows or columns
    strip: int  # columns in a tile of 32 rows


class Sizes(NamedTuple):
    """One tensor as a kernel sees it."""

    matrix: Matrix
    samples: int

    def of(self, part: Part) -> int:
        """How many elements the kernel may touch in that part."""
        if part.extent is Extent.SAMPLED and part.every > 1:
            return self.samples
        return math.prod(part.matrix(*self.matrix))


class Geometry(NamedTuple):
    fields: tuple[int, ...]  # the table's first columns
    tiles: tuple[int, ...]  # in each sweep
    scratch_bytes: int


class Frame:
    """A table has one row of int64 for each tensor, and is stored column by column.

    A tensor's scratch memory begins with the single values that it keeps. The table says where the rest lies.
    """

    def __init__(self, program: Program, tiling: Tiling) -> None:
        if any(part.extent is Extent.SHAPED for part in program.inputs):
            raise UntraceableError("state of a stage's own shape has no place in a table")
        self.program, self.tiling = program, tiling
        kept = [node for sweep in program.sweeps for node in sweep.keeps]
        singles = [node for node in kept if node.domain is Domain.SCALAR]
        self.single_offsets = {node: place * _CELL for place, node in enumerate(singles)}
        self._lines = [node for node in kept if node.domain is not Domain.SCALAR]
        self._reductions = [(node, sweep) for sweep in program.sweeps for node in sweep.reductions]
        self.parts = (*program.inputs, *program.results)
        names: list[Hashable] = [
            *("rows", "columns", "samples"),
            *(("kept", node) for node in self._lines),
            *((field, node) for node, _ in self._reductions for field in ("partials", "depth")),
            *(("ends", sweep) for sweep in program.sweeps),
            *("scratch", "numbers"),
            *(("address", part.key) for part in self.parts),
        ]
        self.columns = {name: place for place, name in enumerate(names)}
        self._geometries: dict[Sizes, Geometry] = {}

    def tile_length(self, sweep: Sweep) -> int:
        if sweep.by_rows:
            return self.tiling.strip
        return self.tiling.line if sweep.domain in (Domain.ROW, Domain.COLUMN) else self.tiling.chunk

    def geometry(self, sizes: Sizes) -> Geometry:
        if sizes not in self._geometries:
            self._geometries[sizes] = self._measure(sizes)
        return self._geometries[sizes]

    def _measure(self, sizes: Sizes) -> Geometry:
        rows, columns = sizes.matrix[0], sizes.matrix[1] // self.program.unrolled
        lengths = {
            Domain.SCALAR: 1,
            Domain.ROW: rows,
            Domain.COLUMN: columns,
            Domain.SAMPLED: sizes.samples,
            Domain.FULL: rows * columns,
        }
        bands, strips = -(-rows // WORD), -(-columns // self.tiling.strip)
        tiles = {
            sweep: bands * strips if sweep.by_rows else -(-lengths[sweep.domain] // self.tile_length(sweep))
            for sweep in self.program.sweeps
        }
        fields, used = [rows, columns, sizes.samples], len(self.single_offsets) * _CELL

        def reserve(node: Node, depth: int) -> None:
            nonlocal used
            fields.append(used)
            used += -(-depth * lengths[node.domain] * max(4, node.dtype.itemsize) // _CELL) * _CELL

        for node in self._lines:
            reserve(node, 1)
        for node, sweep in self._reductions:
            depth = {Domain.ROW: strips, Domain.COLUMN: bands}.get(node.domain, tiles[sweep])
            reserve(node, depth)
            fields.append(depth)
        return Geometry(tuple(fields), tuple(tiles.values()), used)
