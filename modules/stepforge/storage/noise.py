"""Counter-based noise: a function of seed, parameter, step and element, and of nothing else.

No generator holds state, so replicas, resumed runs, hooks and batches all draw the same numbers.
"""

import hashlib
import math

from torch import Tensor

from stepforge.storage.addressing import places

# Odd multipliers with well-spread bits, as signed 32-bit integers. Products wrap around.
_STEP_STRIDE = -1028477387
_SPREAD = -1640531535
_MIX = -2048144789
_DRAW_STRIDE = 461845907


def parameter_key(seed: int, index: int, start: int = 0) -> int:
    """The key of a parameter's elements from `start` on."""
    digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=4).digest()
    return _wrapped(int.from_bytes(digest, "little", signed=True) + start)


def moved_on(keys: Tensor, elements: int) -> Tensor:
    """The keys for a piece of a tensor that begins that many elements in."""
    return keys + _wrapped(elements)


def _wrapped(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def random_bits(keys: Tensor, steps_done: Tensor, rows: int, columns: int) -> Tensor:
    """int32 noise, [batch, rows, columns]."""
    return _mix((places(keys, rows, columns) + (keys + steps_done * _STEP_STRIDE)).mul_(_SPREAD))


def evenly_spread(keys: Tensor, steps_done: Tensor, rows: int, columns: int) -> Tensor:
    """int32 noise, which moves on by the golden ratio of its range at every step.

    Any run of steps then covers the range evenly, so the dither cancels in an average instead of piling up.
    """
    return (places(keys, rows, columns) + (keys + steps_done)).mul_(_SPREAD)


def normal(keys: Tensor, steps_done: Tensor, rows: int, columns: int) -> Tensor:
    bits = _mix(random_bits(~keys, steps_done, rows, columns))
    return (bits >> 9).float().add_(0.5).div_(2**22).erfinv_().mul_(math.sqrt(2))


def uniform(keys: Tensor, steps_done: Tensor, rows: int, columns: int, draw: int) -> Tensor:
    """In (-1, 1). Each `draw` is independent of the others, and of the rounding noise."""
    bits = _mix(random_bits(keys, steps_done, rows, columns).bitwise_xor_(_DRAW_STRIDE * (draw + 1)).mul_(_SPREAD))
    return (bits >> 9).float().add_(0.5).div_(2**22)


def _mix(bits: Tensor) -> Tensor:
    return bits.bitwise_xor_(bits >> 15).mul_(_MIX)
