"""The layout that a generated kernel and its caller share: tiles, launch table columns and scratch memory."""

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from stepforge.engine.ir.graph import Domain, Node, UntraceableError
from stepforge.engine.ir.schedule import Program, Sweep
from stepforge.storage.specs import WORD, Extent, Matrix, TensorSpec

_CELL = 8  # bytes that hold, and align, any one value
_LINE_ALIGNMENT = 16  # of the widest load


class Tiling(NamedTuple):
    """The sizes of tiles. They fix the order of sums, so they depend only on the target and the kernel."""

    chunk: int  # elements or samples in a tile of a flat sweep
    line: int  # values in a tile of a sweep over rows or columns
    strip: int  # columns in a tile of a sweep that goes row by row
    band: int = WORD  # rows in such a tile; always 32 if it sums columns or holds sign words
    lanes: int = 0  # neighbours that a thread holds, where the compiler does not decide that


class Sizes(NamedTuple):
    """One tensor as a kernel sees it."""

    matrix: Matrix
    samples: int

    def of(self, spec: TensorSpec) -> int:
        """How many elements the kernel may touch in that tensor."""
        if spec.extent is Extent.SAMPLED and spec.every > 1:
            return self.samples
        return math.prod(spec.matrix(*self.matrix))


class Geometry(NamedTuple):
    """The tiles and scratch memory that one tensor needs."""

    fields: tuple[int, ...]  # the table's first columns
    tiles: tuple[int, ...]  # in each sweep
    scratch_bytes: int


class Frame:
    """The layout of a program's launch table and scratch memory.

    The table has a row of int64 for each tensor, and is stored by columns. Rows that are not `due` are skipped. A
    tensor's scratch memory begins with its kept scalars, and the table has the offsets of the rest.
    """

    def __init__(self, program: Program, tiling: Tiling) -> None:
        if any(spec.extent is Extent.SHAPED for spec in program.inputs):
            raise UntraceableError("state of a stage's own shape has no place in a table")
        self.program, self.tiling = program, tiling
        kept = [node for sweep in program.sweeps for node in sweep.keeps]
        singles = [node for node in kept if node.domain is Domain.SCALAR]
        self.single_offsets = {node: place * _CELL for place, node in enumerate(singles)}
        self._slots = _share_slots(program.sweeps)
        self._reductions = [(node, sweep) for sweep in program.sweeps for node in sweep.reductions]
        self.specs = (*program.inputs, *program.results)
        names: list[Hashable] = [
            *("rows", "columns", "samples"),
            *self._slots,
            *(("depth", node) for node, _ in self._reductions),
            *(("ends", sweep) for sweep in program.sweeps),
            *("scratch", "numbers", "due"),
            *(("address", spec.key) for spec in self.specs),
        ]
        self.columns = {name: place for place, name in enumerate(names)}
        self._geometries: dict[Sizes, Geometry] = {}

    def tile_length(self, sweep: Sweep) -> int:
        if sweep.by_rows:
            return self.tiling.strip
        return self.tiling.line if sweep.domain in (Domain.ROW, Domain.COLUMN) else self.tiling.chunk

    def band_height(self, sweep: Sweep) -> int:
        has_words = any(node.op == "pack" or (node.op == "load" and node.detail.banded) for node in sweep.nodes)
        return WORD if has_words or any(node.domain is Domain.COLUMN for node in sweep.reductions) else self.tiling.band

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
            sweep: -(-rows // self.band_height(sweep)) * strips
            if sweep.by_rows
            else -(-lengths[sweep.domain] // self.tile_length(sweep))
            for sweep in self.program.sweeps
        }
        depths = {
            node: {Domain.ROW: strips, Domain.COLUMN: bands}.get(node.domain, tiles[sweep])
            for node, sweep in self._reductions
        }
        room = [0] * len(set(self._slots.values()))
        for (field, node), slot in self._slots.items():
            values = lengths[node.domain] * (depths[node] if field == "partials" else 1)
            room[slot] = max(room[slot], _aligned(values * max(4, node.dtype.itemsize)))
        offsets = list(accumulate(room, initial=_aligned(len(self.single_offsets) * _CELL)))
        fields = (rows, columns, sizes.samples, *(offsets[slot] for slot in self._slots.values()), *depths.values())
        return Geometry(fields, tuple(tiles.values()), offsets[-1])


def _aligned(size: int) -> int:
    return -(-size // _LINE_ALIGNMENT) * _LINE_ALIGNMENT


def _share_slots(sweeps: Sequence[Sweep]) -> dict[tuple[str, Node], int]:
    """Assign scratch slots to kept rows and columns, and to the partial results of reductions.

    After its last reader, a slot is reused for another value of the same kind.
    """
    last_read = {("kept", node): at for at, sweep in enumerate(sweeps) for node in sweep.imports}
    last_read |= {("partials", node): at for at, sweep in enumerate(sweeps) for node in sweep.nodes}
    holders: list[tuple[str, Node]] = []
    slots = {}
    for at, sweep in enumerate(sweeps):
        lines = [("kept", node) for node in sweep.keeps if node.domain is not Domain.SCALAR]
        for field, node in (*lines, *(("partials", node) for node in sweep.reductions)):
            alike = (slot for slot, held in enumerate(holders) if (held[0], held[1].domain) == (field, node.domain))
            slot = slots[field, node] = next((slot for slot in alike if last_read[holders[slot]] < at), len(holders))
            holders[slot : slot + 1] = [(field, node)]
    return slots
