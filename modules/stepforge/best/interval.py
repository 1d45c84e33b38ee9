"""When to score."""

import statistics
from collections.abc import Sequence

from stepforge.best.average import STRIDES
from stepforge.diagnostics.scores import Scores
from stepforge.errors import ConfigError, Problem

_SHARE = 0.08  # of the training time. The rest of a tenth is left for averaging
_MOST_SCORES, _FEWEST_SCORES = 50, 4
_FIXED_SCORES = 3  # one at the start, and two at the end


def in_steps(every: float | None, planned: int | None) -> int | None:
    """The interval that the user has set, if any."""
    if every is None or every >= 1:
        return None if every is None else round(every)
    if not planned:
        message = f"keep_best_every={every:g} is a share of the run, whose length is not known here."
        raise ConfigError(Problem("keep_best_every", message, "Give a number of steps."))
    return max(1, round(every * planned))


def may_be_due(record: Scores, step: int) -> bool:
    """This much needs no clock, so all ranks agree on it."""
    gap, planned = step - record.steps, record.planned or 0
    is_near_end = 0 <= planned - step < gap / 2
    return step % STRIDES[0] == 0 and gap * _MOST_SCORES >= max(planned, step) and not is_near_end


def is_affordable(record: Scores, step: int, seconds_since: float, costs: Sequence[float]) -> bool:
    """Whether the training since the last score has paid for another. `costs` are the latest ones' seconds.

    A run that is too short for that still gets a few, or there would be no best to keep.
    """
    gap, share = step - record.steps, _SHARE
    cost = statistics.median_low(costs)  # the first score and the first save also load and compile
    if record.planned:
        if gap * _FEWEST_SCORES >= record.planned:
            return True
        share -= _FIXED_SCORES * cost / (max(seconds_since, 1e-9) / gap * record.planned)
    return seconds_since * share >= cost
