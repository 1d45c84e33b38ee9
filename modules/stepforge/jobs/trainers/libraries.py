"""What PEFT and the quantisers do to a layer, for the trainers that leave that to them."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

from stepforge.errors import ConfigError
from stepforge.jobs.adapters import factorised
from stepforge.jobs.job import Cast, Weight
from stepforge.jobs.layers import BITS, Header, Layer, Pick, Shape, Stored, layer_of, matching
from stepforge.jobs.layouts import as_diffusers, is_foreign

Quantiser = Callable[[Shape, int], int]  # the bytes of a weight of this shape, given the bytes of a plain number


def ending_in(names: Iterable[str]) -> Pick:
    """PEFT takes a layer whose name is one of these, or ends in a dot and one of them."""
    return matching(rf"(^|\.)({'|'.join(map(re.escape, names))})$")


def kronecker_shapes(layer: Layer, rank: int, factor: int) -> dict[str, Shape]:
    """The LoKr of PEFT and of ai-toolkit. Unlike LyCORIS's, it puts even a large factor first."""
    (a, rows), (b, columns) = (
        (factor, size // factor) if factor > 0 and size % factor == 0 else factorised(size, factor)
        for size in layer.shape[:2]
    )
    if 2 * rank >= max(rows, columns):
        return {"lokr_w1": (a, b), "lokr_w2": (rows, columns, *layer.shape[2:])}
    return {"lokr_w1": (a, b), "lokr_w2_a": (rows, rank), "lokr_w2_b": (rank, columns * math.prod(layer.shape[2:]))}


def by_rows(shape: Shape, width: int) -> int:
    """One byte a weight, and a scale for each row."""
    return math.prod(shape) + shape[0] * width


def quanto_groups(bits: int) -> Quantiser:
    """quanto keeps a scale and a shift for each group, and takes the largest group that divides a row."""

    def nbytes(shape: Shape, width: int) -> int:
        row = math.prod(shape[1:])
        group = next((each for each in (128, 96, 64, 32) if row > 128 and row % each == 0), row)
        return shape[0] * row * bits // 8 + shape[0] * row // group * 2 * width

    return nbytes


def quantised(name: str, quantiser: Quantiser, picks: Pick, dtype: str) -> Cast:
    return Cast(name, picks, lambda shape: quantiser(shape, BITS[dtype] // 8))


def in_diffusers(header: Header) -> Header:
    """Targets are diffusers' names, so a file whose layers it would rename in an unknown way cannot be sized."""
    header = as_diffusers(header)
    if is_foreign(header) or "blocks.0.self_attn.q.weight" in header:  # the second is Wan's own layout
        raise ConfigError("stepforge can size this model only from its folder for diffusers, and not from one file.")
    return header


def weights_of(weights: Sequence[Weight], picks: Pick) -> list[Weight]:
    header = {each.name: Stored(each.shape, each.dtype, each.nbytes) for each in weights}
    return [each for each in weights if picks(layer_of(each.name, header))]
