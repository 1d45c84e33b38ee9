"""The most harmless changes with which a job fits a card."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

Step = TypeVar("Step")
SizeWith = Callable[[Sequence[Step]], int | None]  # the bytes after these changes, or None if they cannot be made

_SHORT_LADDER = 6
_WORTHWHILE = 0.1  # a way that saves a smaller share, and is not enough, waits until the others have been tried


def smallest_change(ways: Sequence[Sequence[Step]], size_with: SizeWith[Step], room: int) -> tuple[list[Step], int]:
    """The changes, and the bytes after them. Those are above `room` if even all the ways together are not enough.

    Each way is a ladder of alternatives that save ever more, and the most harmless way comes first.
    """
    chosen: list[Step] = []
    size = size_with(chosen)
    assert size is not None
    left = list(ways)
    for least_share in (_WORTHWHILE, 0):
        for ladder in left[:]:
            best = _climb(ladder, lambda step: size_with([*chosen, step]), room) if size > room else None
            if best and (best[1] <= room or best[1] < size * (1 - least_share)):
                chosen.append(best[0])
                left.remove(ladder)
                size = best[1]
    for step in chosen[-2::-1] if size <= room else ():  # a later change may have made an earlier one needless
        others = [each for each in chosen if each is not step]
        if (without := size_with(others)) is not None and without <= room:
            chosen, size = others, without
    return chosen, size


def _climb(ladder: Sequence[Step], size_of: Callable[[Step], int | None], room: int) -> tuple[Step, int] | None:
    """The first step that fits, or else the one that saves most."""
    if len(ladder) > _SHORT_LADDER:
        enough = bisect_left(ladder, True, key=lambda step: (size_of(step) or 0) <= room)
        ladder = ladder[max(enough - 1, 0) : enough + 1]
    best = None
    for step in ladder:
        if (size := size_of(step)) is not None and (best is None or size < best[1]):
            best = step, size
            if size <= room:
                break
    return best
