"""What a dry kernel tallies for each tensor. Diagnostics run one just before the real step, which they leave alone."""

from collections.abc import Callable

from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.maths import local_total

# The first is of the whole gradient as it arrived. The others are sums over this rank's elements.
TALLIES = ("dry_grad_sq", "dry_weight_sq", "dry_update_sq", "dry_kept", "dry_beta_rate")
GRAD_SQ, WEIGHT_SQ, UPDATE_SQ, KEPT, BETA_RATE = TALLIES


def tally_update(step: StepContext, before: Tensor, rounded: Callable[[Tensor], Tensor] | None) -> None:
    """What is kept is the stored change's product with the update, so rounding errors that cancel lose nothing."""
    update = step.weight - before
    step.tally[WEIGHT_SQ], step.tally[UPDATE_SQ] = local_total(before * before), local_total(update * update)
    step.tally[KEPT] = local_total((update if rounded is None else rounded(step.weight) - before) * update)


def tally_beta(step: StepContext) -> None:
    if step.adapted_rate is not None:  # one value for the tensor, or for each of its lines
        step.tally[BETA_RATE] = local_total(step.grad * 0 + step.adapted_rate)
