"""A slot is one named value that a stage keeps for each parameter, such as a momentum."""

from dataclasses import dataclass
from enum import Enum

import torch

Shape = tuple[int, ...]


class Kind(Enum):
    """What a slot holds, which decides its size, its first value and the formats that can store it."""

    SIGNED = "an average, one value a weight"
    POSITIVE = "an average of squares, one value a weight"
    COPY = "an exact copy of a gradient"
    SAMPLED_SUM = "a sum over every n-th weight"
    SAMPLED_START = "every n-th weight as it was at the start"
    ROW = "one value a row"
    COLUMN = "one value a column"
    SCALAR = "one value a tensor"
    SHAPED = "values in a shape of the stage's choosing"
    STACKED_ROWS = "one value for each row of each matrix in the last two dimensions"
    STACKED_COLUMNS = "one value for each column of those matrices"
    ROW_SETS = "several values a row"
    LINES = "one value for each line along one of a tensor's later dimensions"
    ANCHOR = "the weights as they were at the start"
    WEIGHTS = "a second set of weights, which starts as a copy of the first and which a stage then moves"
    MASTER = "the weights, more exactly than their own type holds them"


_known: set[tuple[str, Kind]] = set()


@dataclass(frozen=True)
class Slot:
    """Creating a slot registers it, and the keys of state and checkpoints are derived from the registered slots.

    Create each at the top of its module, so that it is known before any step has used it.
    """

    name: str
    kind: Kind
    shape: Shape = ()  # for Kind.SHAPED
    every: int = 1  # the length of a line, for LINES and the STACKED kinds, or a row's values, for ROW_SETS
    in_bf16: tuple[torch.dtype, ...] = ()  # the weights' types beside which it is kept in bf16, rounded to the nearest
    is_average: bool = False  # for a ROW or COLUMN in a pass of its own: it is kept in the type of a full average
    keeps_sign: bool = False  # the step follows its sign however small it is, so 8 bits must not round it to 0
    needs_first_step: bool = False  # only a tensor's first step fills it, so the step count restarts if it is lost

    def __post_init__(self) -> None:
        _known.add((self.name, self.kind))


def known_slots() -> list[Slot]:
    """The name and kind of every slot that has been created so far."""
    return [Slot(name, kind) for name, kind in tuple(_known)]


def known_slot_count() -> int:
    return len(_known)
