"""The declarations, one dataclass a section. Names are OneTrainer's wherever it has the setting."""

import math
from dataclasses import dataclass
from typing import Any

from stepforge.options.option import (
    AT_LEAST_ONE,
    BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    UP_TO_ONE,
    Option,
    Range,
    declared,
    option,
)


@dataclass(kw_only=True)
class Common:
    """Common"""

    learning_rate: float | None = option("Learning rate", "The size of a step. Prodigy wants 1.", NON_NEGATIVE)
    beta1: float | None = option("Beta 1", "How much of the momentum is kept at each step.", BELOW_ONE)
    beta2: float | None = option(
        "Beta 2", "How much of the squared-gradient average (Lion: the momentum) is kept at each step.", BELOW_ONE
    )
    momentum: float | None = option("Momentum", "How much of the gradient sum is kept. 0 keeps no state.", UP_TO_ONE)
    eps: float | None = option("Epsilon", "Added to the divisor of the update.", NON_NEGATIVE, needs="not use_atan2")
    weight_decay: float | None = option("Weight decay", "Shrinks weights by rate x decay a step.", NON_NEGATIVE)
    cautious_wd: bool | None = option("Cautious decay", "Decays a weight only where the update shrinks it too.")
    use_bias_correction: bool | None = option("Bias correction", "Makes up for averages that start at zero.")


@dataclass(kw_only=True)
class Memory:
    """Memory and precision"""

    stochastic_rounding: bool | None = option(
        "Stochastic rounding", "Rounds 16-bit weights up or down at random, so that small updates add up."
    )
    nnmf_factor: bool | None = option(
        "Factored state", "Keeps each average as two vectors and one sign bit a weight. Far smaller, less exact."
    )
    vector_reshape: bool | None = option("Factor vectors", "Factors 1-D tensors too.")
    noise_seed: int | None = option("Noise seed", "Seeds the rounding noise and random sketches.", Range(0, 2**32))


@dataclass(kw_only=True)
class Execution:
    """Execution"""

    compile: bool | None = option("Compile", "Runs the step through torch.compile, or eagerly if that fails.")
    fused_back_pass: bool | None = option(
        "Fused back pass", "Asks the trainer to step each tensor during backward and free its gradient."
    )
    offload_state: bool | None = option("Offload state", "Keeps optimizer state in host memory.")
    offload_budget_mb: float | None = option(
        "Offload budget (MB)", "The most device memory that offloaded state may use.", POSITIVE, needs="offload_state"
    )
    on_nonfinite: str | None = option(
        "On NaN or Inf",
        "Whether a tensor with a bad gradient skips the step, or the step raises an error.",
        choices=("skip", "raise"),
    )


@dataclass(kw_only=True)
class UpdateShaping:
    """Update shaping"""

    use_atan2: bool | None = option("Atan2", "Bounds the update with atan2, in place of dividing with epsilon.")
    cautious_mask: bool | None = option("Cautious", "Drops the parts of the update that oppose the gradient.")
    grams_moment: bool | None = option("Grams", "Takes the update's sign from the gradient, its size from momentum.")
    orthogonal_gradient: bool | None = option(
        "OrthoGrad",
        "Removes the part of the gradient that only scales the weights.",
        aliases={"disabled": False, "flattened": True},
    )
    clip_threshold: float | None = option(
        "Clip threshold", "Limits each tensor's gradient norm. 0 is off.", NON_NEGATIVE
    )
    kappa_p: float | None = option(
        "Lion-K exponent", "1 takes the update's sign, 2 keeps its direction.", AT_LEAST_ONE, needs="not auto_kappa_p"
    )
    auto_kappa_p: bool | None = option("Automatic Lion-K", "Uses exponent 2 for convolutions and 1 for the rest.")


@dataclass(kw_only=True)
class SlowMomentum:
    """AdEMAMix"""

    use_AdEMAMix: bool | None = option("AdEMAMix", "Adds a second, very slow momentum. Suits long runs.")
    beta3_ema: float | None = option(
        "Slow beta", "How much of the slow momentum is kept at each step.", UP_TO_ONE, needs="use_AdEMAMix"
    )
    alpha: float | None = option("Slow weight", "The slow momentum's weight.", NON_NEGATIVE, needs="use_AdEMAMix")
    Simplified_AdEMAMix: bool | None = option(
        "Simplified AdEMAMix", "Sums gradients, and adds the current one with a large weight."
    )
    alpha_grad: float | None = option(
        "Gradient weight", "The current gradient's weight.", NON_NEGATIVE, needs="Simplified_AdEMAMix"
    )
    beta1_warmup: int | None = option(
        "Beta 1 warm-up", "Steps over which beta 1 rises to its value.", NON_NEGATIVE, optional=True
    )
    min_beta1: float | None = option(
        "First beta 1", "Where beta 1's warm-up starts.", BELOW_ONE, needs="beta1_warmup", optional=True
    )


@dataclass(kw_only=True)
class Kourkoutas:
    """Kourkoutas-beta"""

    kourkoutas_beta: bool | None = option("Kourkoutas-beta", "Lowers a layer's beta 2 after its gradient spikes.")
    beta2_min: float | None = option("Lowest beta 2", "Beta 2 after a huge spike.", BELOW_ONE, needs="kourkoutas_beta")
    ema_alpha: float | None = option(
        "Norm average", "How much of the usual gradient norm is kept at each step.", UP_TO_ONE, needs="kourkoutas_beta"
    )
    tiny_spike: float | None = option(
        "Spike epsilon", "Added to the usual norm before dividing by it.", NON_NEGATIVE, needs="kourkoutas_beta"
    )
    k_warmup_steps: float | None = option(
        "Warm-up steps", "Steps for which beta 2 stays at its highest.", NON_NEGATIVE, needs="kourkoutas_beta"
    )
    k_logging: int | None = option(
        "Log interval",
        "Logs the layers' beta 2 every this many steps. 0 is off.",
        NON_NEGATIVE,
        needs="kourkoutas_beta",
    )


@dataclass(kw_only=True)
class Prodigy:
    """Prodigy"""

    beta3: float | None = option(
        "Beta 3", "How much of d's sums is kept at each step. null is the root of beta 2.", UP_TO_ONE, optional=True
    )
    d0: float | None = option("First d", "The step size that the estimate starts from.", POSITIVE)
    d_coef: float | None = option("d coefficient", "Scales the estimate. Tune this, not the rate.", POSITIVE)
    growth_rate: float | None = option(
        "Growth rate", "The most that d is multiplied by in a step.", Range(1, math.inf, high_open=False)
    )
    safeguard_warmup: bool | None = option("Safeguard warm-up", "Stops a rate warm-up from inflating d.")
    slice_p: int | None = option("Slice", "Estimates d from every n-th weight, to save memory.", AT_LEAST_ONE)
    prodigy_steps: int | None = option(
        "Freeze after", "Fixes d after this many steps and frees its state. 0 is never.", NON_NEGATIVE
    )
    d_limiter: bool | None = option("d limiter", "Lets d at most double in four steps.")
    fsdp_in_use: bool | None = option("Sum over ranks", "Sums d's statistics over all torch.distributed ranks.")


@dataclass(kw_only=True)
class Muon:
    """Muon"""

    nesterov: bool | None = option("Nesterov", "Looks one step ahead along the momentum.")
    rms_rescaling: bool | None = option("RMS rescaling", "Sets the step's RMS to 0.2 x rate, so AdamW's rates fit.")
    ns_steps: int | None = option("Newton-Schulz steps", "Iterations of the orthogonalisation.", AT_LEAST_ONE)
    ns_eps: float | None = option(
        "Newton-Schulz epsilon",
        "The least norm that a matrix is divided by.",
        NON_NEGATIVE,
        needs="not spectral_normalization",
    )
    ns_coeffs: list[float] | None = option(
        "Newton-Schulz coefficients", "a, b and c of ax + bx^3 + cx^5.", length=3, needs="not accelerated_ns"
    )
    accelerated_ns: bool | None = option("Accelerated Newton-Schulz", "Uses cheaper cubics, fitted to each iteration.")
    cns_a_bound: float | None = option(
        "Least singular value",
        "What the accelerated iteration assumes. null takes it from the shape.",
        Range(0, 1, low_open=True, high_open=False),
        needs="accelerated_ns",
        optional=True,
    )
    low_rank_ortho: bool | None = option("Low-rank", "Orthogonalises a random low-rank projection only.")
    ortho_rank: int | None = option("Rank", "The projection's rank. 0 is full.", NON_NEGATIVE, needs="low_rank_ortho")
    normuon_variant: bool | None = option("NorMuon", "Evens out the update between output neurons.")
    beta2_normuon: float | None = option(
        "NorMuon beta", "How much of each neuron's average is kept at each step.", BELOW_ONE, needs="normuon_variant"
    )
    normuon_eps: float | None = option(
        "NorMuon epsilon", "Added to each neuron's divisor.", NON_NEGATIVE, needs="normuon_variant"
    )
    auto_projection: bool | None = option(
        "Automatic projection", "Takes the momentum's sign, but for convolutions. Overrides the Lion-K exponent."
    )
    approx_mars: bool | None = option("MARS-M", "Corrects the gradient by its last change. Stores one more copy.")
    mars_gamma: float | None = option("MARS gamma", "The correction's strength.", NON_NEGATIVE, needs="approx_mars")
    spectral_normalization: bool | None = option(
        "Spectral normalisation", "Sets the step's spectral norm from the shape, so rates carry across widths."
    )
    n_layers: int | None = option(
        "Depth", "The model's layer count, which scales the epsilons.", AT_LEAST_ONE, needs="spectral_normalization"
    )


@dataclass(kw_only=True)
class AuxiliaryAdam:
    """Muon's auxiliary AdamW"""

    MuonWithAuxAdam: bool | None = option(
        "Auxiliary AdamW", "Keeps Muon to the hidden matrices. When off, every matrix goes to Muon."
    )
    muon_hidden_layers: str | None = option(
        "Hidden layers",
        "Comma-separated parts of the names of Muon's matrices. null finds them.",
        needs="MuonWithAuxAdam",
        optional=True,
    )
    muon_adam_regex: bool | None = option(
        "Patterns are regexes", "Reads the hidden layers as regular expressions.", needs="muon_hidden_layers"
    )
    muon_adam_lr: float | None = option(
        "AdamW rate", "null is the learning rate.", NON_NEGATIVE, needs="MuonWithAuxAdam", optional=True
    )
    muon_te1_adam_lr: float | None = option(
        "AdamW rate, text encoder 1",
        "For groups named text_encoder or text_encoder_1. null is the AdamW rate.",
        NON_NEGATIVE,
        needs="MuonWithAuxAdam",
        optional=True,
    )
    muon_te2_adam_lr: float | None = option(
        "AdamW rate, text encoder 2",
        "For groups named text_encoder_2. null is the AdamW rate.",
        NON_NEGATIVE,
        needs="MuonWithAuxAdam",
        optional=True,
    )
    muon_adam_config: dict[str, Any] | None = option("AdamW settings", "The auxiliary AdamW's own options.")


@dataclass(kw_only=True)
class Options(AuxiliaryAdam, Muon, Prodigy, Kourkoutas, SlowMomentum, UpdateShaping, Execution, Memory, Common):
    """Every section together. A dataclass lists its last base's fields first."""


OPTIONS: dict[str, Option] = {
    name: each
    for section in reversed(Options.__bases__)
    for name, each in declared(section, section.__doc__ or "").items()
}
