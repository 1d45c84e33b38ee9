"""What a trainer says about a parameter's part in an adapter, through the attributes that adv_optm 2.5 reads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Tags(NamedTuple):
    is_lora_a: bool = False
    is_lora_b: bool = False
    is_oft: bool = False  # each row is the upper triangle of a skew-symmetric block
    is_vector: bool = False  # whatever its shape, as DoRA's magnitudes are
    oft_scale: float = 1.0
    # Set by the optimizer itself, if its algorithm steps a LoRA's two matrices together.
    rank_axis: int | None = None  # 0 in a usual A, and 1 in its B
    pair_scale: float | None = None

    @property
    def is_paired(self) -> bool:
        return self.rank_axis is not None

    @property
    def is_offset(self) -> bool:
        """Whether the adapter does nothing while this is zero, so that plain decay is already centred."""
        return self.is_lora_a or self.is_lora_b or self.is_oft

    def counts_as_vector(self, shape: Sequence[int]) -> bool:
        return len(shape) < 2 or self.is_vector


UNTAGGED = Tags()


def tags_of(param: Tensor) -> Tags:
    given = vars(param)
    if not given:
        return UNTAGGED
    return Tags(
        bool(given.get("_is_lora_A")),
        bool(given.get("_is_lora_B")),
        bool(given.get("_is_oft")),
        bool(given.get("_is_dora_scale") or given.get("is_vector")),
        float(given.get("_oft_scale_factor", 1.0)),
    )


def oft_block_size(triangle: int) -> int:
    """The b for which b (b - 1) / 2 values lie above a block's diagonal."""
    return (1 + math.isqrt(1 + 8 * triangle)) // 2
