"""The sizes and addresses of the tensors that one call of a generated kernel works on."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

from torch import Tensor

from stepforge.engine.backends.generated.frame import Frame, Sizes


class LaunchTable:
    """Addresses without references: the caller keeps each tensor alive, and of the right size, until the launch.

    `number_offsets` says where each tensor's numbers begin in the vector that the launch is given.
    """

    def __init__(self, frame: Frame, sizes: Sequence[Sizes], number_offsets: Sequence[int]) -> None:
        self.count = len(sizes)
        geometries = [frame.geometry(each) for each in sizes]
        ends = [list(accumulate(tiles)) for tiles in zip(*(each.tiles for each in geometries), strict=True)]
        *scratch, self.scratch_bytes = accumulate((each.scratch_bytes for each in geometries), initial=0)
        fields = zip(*(each.fields for each in geometries), strict=True)
        addresses = [0] * (len(frame.specs) * self.count)
        self.cells = array("q", chain(*fields, *ends, scratch, number_offsets, [1] * self.count, addresses))
        self.tiles = [each[-1] for each in ends]
        self.starts = {spec.key: frame.columns["address", spec.key] * self.count for spec in frame.specs}
        self._due_start = frame.columns["due"] * self.count
        self.uploaded: tuple[int, Tensor] | None = None  # a stream, and the device's copy of the cells for it
        self.changed: slice | None = None  # covers the cells that were written after that upload
        self.launches: Any = None  # launch arguments that the target caches here

    def point(self, key: str, addresses: Iterable[int]) -> None:
        """Set each row's address for `key`."""
        self._write(self.starts[key], addresses)

    def choose(self, due: Iterable[bool]) -> None:
        """Set which rows are due. Launches skip the others, whose addresses may then be invalid."""
        self._write(self._due_start, due)

    def follow(self, other: "LaunchTable") -> None:
        """Take the due rows and the addresses from a table of the same tensors, whose kernel begins with our specs."""
        own = slice(self._due_start, len(self.cells))
        theirs = other.cells[other._due_start : other._due_start + own.stop - own.start]
        if theirs != self.cells[own]:
            self.cells[own], self.changed = theirs, own

    def point_along(self, key: str, stack: Tensor) -> None:
        """Point each row at its slice of a contiguous stack."""
        first, stride = stack.data_ptr(), stack.nbytes // self.count
        self.point(key, range(first, first + stride * self.count, stride) if stride else [first] * self.count)

    def _write(self, start: int, values: Iterable[int]) -> None:
        column = array("q", values)
        if len(column) != self.count:
            raise ValueError(f"{len(column)} values were given for a column of {self.count} tensors")
        earlier = self.changed or slice(start, start)
        self.changed = slice(min(earlier.start, start), max(earlier.stop, start + self.count))
        self.cells[start : start + self.count] = column
