"""When to score, if the user has set no interval."""

from stepforge.best.average import STRIDES
from stepforge.diagnostics.scores import Scores

_SHARE = 0.08  # of the training time. The rest of a tenth is left for averaging
_MOST_SCORES, _FEWEST_SCORES = 50, 4
_FIXED_SCORES = 3  # one at the start, and two at the end


def may_be_due(record: Scores, step: int) -> bool:
    """This much needs no clock, so all ranks agree on it."""
    gap, planned = step - record.steps, record.planned or 0
    is_near_end = 0 <= planned - step < gap / 2
    return step % STRIDES[0] == 0 and gap * _MOST_SCORES >= max(planned, step) and not is_near_end


def is_affordable(record: Scores, step: int, seconds_since: float, cost: float) -> bool:
    """Whether the training since the last score has paid for another that takes `cost` seconds.

    A run that is too short for that still gets a few, or there would be no best to keep.
    """
    gap, share = step - record.steps, _SHARE
    if record.planned:
        if gap * _FEWEST_SCORES >= record.planned:
            return True
        share -= _FIXED_SCORES * cost / (max(seconds_since, 1e-9) / gap * record.planned)
    return seconds_since * share >= cost
