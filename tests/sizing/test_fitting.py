"""The search for the most harmless changes, on changes that each save a known number of bytes."""

import pytest

from stepforge.sizing.fitting import smallest_change

SWAPS = [f"swap {number}" for number in range(1, 41)]


@pytest.mark.parametrize(
    ("ways", "room", "expected"),
    [
        ([["a 30"], ["b 50"]], 100, ([], 100)),
        ([["a 30"], ["b 50"]], 70, (["a 30"], 70)),
        ([["a 30"], ["b 50"]], 55, (["b 50"], 50)),
        ([["a 30"], ["b 50"]], 10, (["a 30", "b 50"], 20)),
        ([["a 30"], SWAPS], 53, (["a 30", "swap 17"], 53)),
        ([["small 2"], SWAPS], 70, (["swap 30"], 70)),
        ([["small 2"], SWAPS], 58, (["swap 40", "small 2"], 58)),
        ([["refused 90", "a 30"], [], ["idle 0"]], 10, (["a 30"], 70)),
    ],
)
def test_no_more_is_changed_than_is_needed(ways, room, expected):
    def size_with(steps):
        return None if "refused 90" in steps else 100 - sum(int(step.split()[1]) for step in steps)

    assert smallest_change(ways, size_with, room) == expected
