"""Which momenta a rule divides by the second moment's root. 8-bit state stores those relative to that root."""

from collections.abc import Mapping, Sequence

from stepforge.stages.momentum import EXP_AVG
from stepforge.stages.second_moment import EXP_AVG_SQ, Normalise
from stepforge.stages.stage import Stage


def divided_by_root(stages: Sequence[Stage], numbers: Mapping[str, float]) -> frozenset[str]:
    """The slots of the stages between the second moment and the division by its root, in one pass."""
    between: set[str] | None = None
    for stage in stages:
        if EXP_AVG_SQ in stage.slots:
            between = set()
        elif stage.multiplies_matrices:
            between = None
        elif between is not None:
            if isinstance(stage, Normalise):
                return frozenset(between - {EXP_AVG.name} if _outlasts_root(numbers) else between)
            between |= {slot.name for slot in stage.slots}
    return frozenset()


def _outlasts_root(numbers: Mapping[str, float]) -> bool:
    """If so, an idle weight's ratio grows without bound, and would leave no equal steps for its neighbours."""
    beta1 = numbers.get("beta1", 1 - numbers.get(f"{EXP_AVG.name}_rate", 0))
    return beta1**2 >= 1 - numbers.get(f"{EXP_AVG_SQ.name}_rate", 1)
