"""The settings that go in a config's `extra`: those that only other libraries have, and the families' own."""

from dataclasses import dataclass

from stepforge.options.families import FAMILY_OPTIONS
from stepforge.options.option import AT_LEAST_ONE, NON_NEGATIVE, UP_TO_ONE, Range, declared, option


@dataclass(kw_only=True)
class _Library:
    adam_debias: bool = option("Skip first correction", "Corrects only the second moment's bias.")
    adam_w_mode: bool = option("AdamW mode", "Decouples the decay.")
    ams_bound: bool = option("AMSBound", "Divides by the highest second moment so far.")
    bias_correction: bool = option("Bias correction", "Makes up for averages that start at zero.")
    block_wise: bool = option("Block-wise", "Gives each block of 8-bit state its own scale.")
    centered: bool = option("Centred", "Divides by the gradient's variance, not its mean square.")
    dampening: float = option(
        "Dampening", "The share of each gradient that the momentum leaves out.", UP_TO_ONE, needs="momentum"
    )
    degenerated_to_sgd: bool = option(
        "SGD at first", "Takes plain steps until the variance is trusted.", needs="rectify"
    )
    differentiable: bool = option("Differentiable", "Lets autograd record the step.")
    etas: list[float] = option(
        "Step factors", "What a step is multiplied by as the sign flips, and as it stays.", length=2
    )
    fixed_decay: bool = option("Fixed decay", "Does not multiply the decay by the rate.", needs="decoupled_decay")
    foreach: bool = option("Foreach", "Steps many tensors at once, in more memory.")
    initial_accumulator: float = option("First average", "What the averages start at.", NON_NEGATIVE)
    initial_accumulator_value: float = option("First sum", "What the sum of squares starts at.", NON_NEGATIVE)
    k: int = option("Projections", "How often momentum and gradient are projected onto each other.", AT_LEAST_ONE)
    lambd: float = option("Lambda", "How fast the rate falls, and a decay of its own.", NON_NEGATIVE)
    log_every: int = option("Log interval", "Logs d every this many steps. 0 is off.", NON_NEGATIVE)
    lr_decay: float = option("Rate decay", "Lowers the rate as steps go by.", NON_NEGATIVE)
    max_unorm: float = option("Largest update", "Limits the update's norm to this share of the weights'.", NON_NEGATIVE)
    momentum_decay: float = option("Momentum schedule", "How fast the momentum rises to beta 1.", NON_NEGATIVE)
    n_sma_threshold: int = option(
        "Rectify from", "The average's length at which it is trusted.", NON_NEGATIVE, needs="rectify"
    )
    no_prox: bool = option("No proximal step", "Decays as AdamW does.")
    optim_bits: int = option("State bits", "8 or 32.", Range(8, 32, high_open=False))
    percentile_clipping: int = option(
        "Percentile clipping",
        "Clips to this percentile of recent gradient norms. 100 is off.",
        Range(1, 100, high_open=False),
    )
    rectify: bool = option("Rectify", "Warms up as RAdam does.")
    rho: float = option("Rho", "How much of both averages is kept at each step.", UP_TO_ONE)
    step_sizes: list[float] = option("Step bounds", "The least and the largest step.", length=2)
    t0: float = option("Average from", "The step at which the averaging starts.", NON_NEGATIVE)
    xi: float = option("Xi", "Added to the projections' divisors.", NON_NEGATIVE)


LIBRARY_OPTIONS = declared(_Library, "Library settings") | FAMILY_OPTIONS
