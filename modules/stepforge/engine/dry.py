"""The tallies of a dry kernel, which measures a step for diagnostics without writing anything."""

from collections.abc import Callable

from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.maths import local_total

# The first is the squared norm of the whole raw gradient. The others are sums over this rank's elements.
TALLIES = ("dry_grad_sq", "dry_weight_sq", "dry_update_sq", "dry_kept", "dry_beta_rate", "dry_along")
GRAD_SQ, WEIGHT_SQ, UPDATE_SQ, KEPT, BETA_RATE, ALONG = TALLIES


def tally_update(step: StepContext, before: Tensor, rounded: Callable[[Tensor], Tensor] | None) -> None:
    """Tally the squared norms of the weights and the update, and how much of the update survives rounding.

    That last is the dot product of the stored change with the update, so unbiased rounding errors cancel in it.
    """
    update = step.weight - before
    step.tally[WEIGHT_SQ], step.tally[UPDATE_SQ] = local_total(before * before), local_total(update * update)
    step.tally[ALONG] = local_total(before * update)  # decay acts along the weights
    step.tally[KEPT] = local_total((update if rounded is None else rounded(step.weight) - before) * update)


def tally_beta(step: StepContext) -> None:
    """Tally the sum of 1 - beta2 over the elements, if a stage has adapted it."""
    if step.adapted_rate is not None:  # one value for the tensor, or for each of its lines
        step.tally[BETA_RATE] = local_total(step.grad * 0 + step.adapted_rate)
