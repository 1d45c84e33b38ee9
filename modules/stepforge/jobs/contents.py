"""The tensors that a run holds for one part of its model, worked out from that part's header."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from stepforge.errors import ConfigError
from stepforge.jobs.job import Cast, Part, Weight
from stepforge.jobs.layers import BITS, Header, Layer, layer_of


class Contents(NamedTuple):
    part: Part
    own: Sequence[Weight]  # the model's tensors
    added: Sequence[Weight]  # the adapters'
    adapted: Sequence[Sequence[Layer]]  # the layers of each of the part's adapters

    @property
    def trained(self) -> list[Weight]:
        return [weight for weight in (*self.own, *self.added) if weight.is_trained]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in (*self.own, *self.added))

    @property
    def swapped(self) -> int:
        """The bytes that stay in RAM."""
        return self.part.swapping.saves(self.own) if self.part.swapping else 0


def contents_of(part: Part, header: Header) -> Contents:
    if 2 * sum(each.size for each in header.values() if not each.is_weight) > sum(e.size for e in header.values()):
        raise ConfigError(f"The {part.name} is stored quantised, which hides its shapes. Name its full version.")
    header = part.converts(header)
    layers = {name: layer_of(name, header) for name, stored in header.items() if stored.size}
    own = [_held(part, name, header, layer) for name, layer in layers.items()]
    distinct = dict.fromkeys(layers.values())
    adapted = [[layer for layer in distinct if adapter.picks(layer)] for adapter in part.adapters]
    added = [
        Weight(f"{layer.name}.{ending}", shape, adapter.dtype, math.prod(shape) * BITS[adapter.dtype] // 8, True)
        for adapter, picked in zip(part.adapters, adapted, strict=True)
        for layer in picked
        for ending, shape in adapter.shapes(layer).items()
    ]
    return Contents(part, own, added, adapted)


def _held(part: Part, name: str, header: Header, layer: Layer) -> Weight:
    stored = header[name]
    if not stored.is_weight:
        return Weight(name, stored.shape, stored.dtype, stored.nbytes)
    casts = [cast for cast in part.casts if cast.picks(layer) and not (cast.nbytes and name.endswith(".bias"))]
    cast = casts[-1] if casts else Cast(part.dtype) if part.dtype else None
    dtype, nbytes = (cast.dtype, cast.bytes_of(stored.shape)) if cast else (stored.dtype, stored.nbytes)
    is_trained = part.trains is not None and part.trains(layer) and BITS.get(dtype, 0) >= 16
    return Weight(name, stored.shape, dtype, nbytes, is_trained)


def blocks_of(weights: Sequence[Weight], lists: str) -> list[int]:
    """The bytes of each numbered block in the lists whose names match the regex `lists`, in order within each list."""
    sizes: dict[tuple[str, int], int] = {}
    pattern = re.compile(rf"({lists})\.(?P<number>\d+)\.")
    for weight in weights:
        if found := pattern.match(weight.name):
            key = found[1], int(found["number"])
            sizes[key] = sizes.get(key, 0) + weight.nbytes
    return [sizes[key] for key in sorted(sizes)]
