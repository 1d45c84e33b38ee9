"""The options that are fields of a config, in one dataclass for each section, whose docstring is its heading.

A setting that OneTrainer also has takes OneTrainer's name.
"""

import math
from dataclasses import dataclass
from typing import Any

from stepforge.options.option import (
    AT_LEAST_ONE,
    AUTO,
    BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    UP_TO_ONE,
    Option,
    Range,
    declared,
    option,
)

_DECOUPLED = "Shrinks the weights directly. When off, the decay is added to the gradient."


@dataclass(kw_only=True)
class Common:
    """Common"""

    learning_rate: float | None = option(
        "Learning rate", "The size of a step. Leave it at 1 for Prodigy.", NON_NEGATIVE
    )
    beta1: float | None = option("Beta 1", "How much of the momentum is kept at each step.", BELOW_ONE)
    beta2: float | None = option(
        "Beta 2", "How much of the squared-gradient average (Lion: the momentum) is kept at each step.", BELOW_ONE
    )
    beta3: float | None = option("Beta 3", "How much of the third average is kept at each step.", UP_TO_ONE)
    momentum: float | None = option("Momentum", "How much of the gradient sum is kept. 0 keeps no state.", UP_TO_ONE)
    eps: float | None = option("Epsilon", "Added to the divisor of the update.", NON_NEGATIVE, needs="not use_atan2")
    weight_decay: float | None = option("Weight decay", "Shrinks weights by rate x decay a step.", NON_NEGATIVE)
    use_bias_correction: bool | None = option("Bias correction", "Makes up for averages that start at zero.")
    clip_grad_norm: float | None = option(
        "Clip gradients", "The most that the norm of all gradients together may be. 0 is off.", NON_NEGATIVE
    )
    loraplus_ratio: float | None = option(
        "LoRA+ ratio",
        "Multiplies the rate of each LoRA's or DoRA's B, or up, matrix. Other methods have none. 1 is off.",
        POSITIVE,
    )
    no_schedule: bool | None = option(
        "Constant rate", "Asks the trainer to hold the rate, with no warm-up or schedule."
    )
    warmup_only: bool | None = option(
        "Warm-up only",
        "Follows a schedule's warm-up, and then holds the highest rate. The average takes the place of a decay.",
        needs="use_schedulefree",
    )


@dataclass(kw_only=True)
class Decay:
    """Weight decay"""

    cautious_wd: bool | None = option("Cautious decay", "Decays a weight only where the update shrinks it too.")
    decouple: bool | None = option("Decoupled decay", _DECOUPLED)
    decoupled_decay: bool | None = option("Decoupled decay", _DECOUPLED)
    fisher_wd: bool | None = option("Fisher decay", "Decays most where gradients are small.", needs="weight_decay")
    geometric_wd: bool | None = option("Geometric decay", "Shapes the decay as the rule shapes its update.")
    scaled_wd: bool | None = option(
        "Scaled decay",
        "Divides the decay by each matrix's inputs, and has it follow the schedule but not the rate's size. "
        "Vectors get none.",
    )
    centered_wd: float | None = option("Centred decay", "Pulls weights back towards where they started.", NON_NEGATIVE)
    centered_wd_mode: str | None = option(
        "Anchor precision",
        "How the starting weights are kept.",
        choices=("full", "float8", "int8", "int4"),
        needs="centered_wd",
    )
    wd_ban_list: list[str] | None = option(
        "Exempt from decay", "A parameter gets no decay if its name, or its module's class name, contains one of these."
    )


@dataclass(kw_only=True)
class Memory:
    """Memory and precision"""

    stochastic_rounding: bool | None = option(
        "Stochastic rounding",
        "Rounds 16-bit weights up or down at random, so that small updates add up.",
        needs="not master_weights or kahan_sum",
    )
    master_weights: bool | str | None = option(
        "Master weights",
        "Keeps 16-bit weights more exactly: in fp32 (four more bytes each), or in 24 bits (one more).",
        aliases={"off": False, "fp32": True, "24bit": "24bit", "24-bit": "24bit", "24": "24bit"},
    )
    kahan_sum: bool | None = option(
        "Kahan summation",
        "Keeps what rounding takes from each 16-bit weight, in two more bytes, and adds it to the next update.",
    )
    state_precision: str | None = option(
        "State precision",
        "How averages are kept. auto follows the weights. int8_sr takes one byte each.",
        choices=("auto", "fp32", "bf16_sr", "int8_sr", "factored"),
    )
    factored_2nd: bool | None = option("Factored second moment", "Factors only the squared-gradient average.")
    nnmf_factor: bool | None = option(
        "Factored state", "Keeps each average as two vectors and one sign bit a weight. Far smaller, less exact."
    )
    vector_reshape: bool | None = option("Factor vectors", "Factors 1-D tensors too.")
    noise_seed: int | None = option("Noise seed", "Seeds the rounding noise and random sketches.", Range(0, 2**32))


@dataclass(kw_only=True)
class WeightAverage:
    """Average of the weights"""

    ema_decay: float | None = option(
        "EMA decay",
        "Keeps an average of the weights for sampling and saving, and this share of it at each step. 0 is off.",
        BELOW_ONE,
    )
    ema_warmup: bool | None = option(
        "EMA warm-up", "Keeps at most (1 + t) / (10 + t) of the average in step t.", needs="ema_decay"
    )
    ema_offload: bool | None = option("Offload the EMA", "Keeps the average in RAM.", needs="ema_decay")


@dataclass(kw_only=True)
class BestWeights:
    """Best weights"""

    keep_best: bool | None = option(
        "Keep the best weights",
        "Scores an average of the weights on the trainer's validation images, and saves the best beside the last.",
    )
    keep_best_every: float | None = option(
        "Scoring interval",
        "Steps between scores, or below 1 that share of the run. null keeps scoring under a tenth of the run's time.",
        POSITIVE,
        needs="keep_best",
        optional=True,
    )
    keep_best_decay: float | None = option(
        "Decay of the scored average",
        "How much of that average is kept at each step. 0 scores the plain weights, and needs less RAM.",
        BELOW_ONE,
        needs="keep_best",
    )
    patience: int | None = option(
        "Patience", "Ends the run after this many scores without a new best. 0 is off.", NON_NEGATIVE, needs="keep_best"
    )


@dataclass(kw_only=True)
class Execution:
    """Execution"""

    compile: bool | str | None = option(
        "Compile",
        "With auto, the step runs on generated kernels, or eagerly if they cannot be built. They need a C compiler on "
        "a CPU, and only torch on NVIDIA and AMD cards. With on, torch.compile is tried before eager code.",
        aliases={AUTO: AUTO, "on": True, "off": False},
    )
    compile_backend: str | None = option(
        "Compile back end",
        "Picks generated kernels or torch.compile (inductor), and runs eagerly if that fails. auto follows compile.",
        choices=("auto", "generated", "inductor"),
        needs="compile",
    )
    fused_back_pass: bool | None = option(
        "Fused back pass", "Asks the trainer to step each tensor during backward and free its gradient."
    )
    offload_state: bool | None = option("Offload state", "Keeps optimizer state in RAM.")
    offload_budget_mb: float | None = option(
        "Offload budget (MB)",
        "The most device memory that offloaded state may use.",
        POSITIVE,
        needs="offload_state or ema_offload or is_paged",
    )
    on_nonfinite: str | None = option(
        "On NaN or Inf",
        "Whether a tensor with a bad gradient skips the step, or the step raises an error.",
        choices=("skip", "raise"),
    )
    use_library: bool | None = option(
        "Use the library's build", "Has the package that the optimizer comes from build it, in place of our core."
    )


@dataclass(kw_only=True)
class Diagnostics:
    """Diagnostics"""

    diagnostics: bool | None = option(
        "Diagnostics", "Records what the steps do to each layer, for `stepforge report`. It changes no result."
    )
    diagnostics_every: int | None = option(
        "Diagnostics interval", "Steps between records.", AT_LEAST_ONE, needs="diagnostics"
    )
    diagnostics_dir: str | None = option(
        "Diagnostics folder",
        "Each run gets a new file in here. null is stepforge-diagnostics, in OneTrainer's workspace or else in the "
        "folder that the trainer starts in.",
        needs="diagnostics",
        optional=True,
    )


@dataclass(kw_only=True)
class UpdateShaping:
    """Update shaping"""

    use_atan2: bool | None = option("Atan2", "Bounds the update with atan2, in place of dividing with epsilon.")
    cautious_mask: bool | None = option("Cautious", "Drops the parts of the update that oppose the gradient.")
    grams_moment: bool | None = option("Grams", "Takes the update's sign from the gradient, its size from momentum.")
    cautious: bool | None = option("Cautious", "Drops the parts of the momentum that oppose the gradient.")
    amsgrad: bool | None = option("AMSGrad", "Divides by the highest squared-gradient average so far.")
    maximize: bool | None = option("Maximise", "Climbs the loss instead of descending it.")
    nesterov: bool | None = option("Nesterov", "Looks one step ahead along the momentum.")
    nesterov_coef: float | None = option(
        "Nesterov share",
        "The momentum's share of the update. null is its beta.",
        UP_TO_ONE,
        needs="nesterov",
        optional=True,
    )
    normed_momentum: bool | None = option("Normed momentum", "Normalises each gradient before it is averaged.")
    snr_cond: bool | None = option("Signal to noise", "Steps further where the momentum is steady.", needs="momentum")
    spectral_normalization: bool | None = option(
        "Spectral normalisation", "Sets the step's spectral norm from the shape, so rates carry across widths."
    )
    use_gc: bool | None = option("Centralise", "Takes each output's mean out of its gradient.")
    adanorm: bool | None = option("AdaNorm", "Raises a small gradient to the usual norm before it is averaged.")
    adanorm_r: float | None = option(
        "AdaNorm beta", "How much of the usual norm is kept at each step.", UP_TO_ONE, needs="adanorm"
    )
    stochastic_sign: bool | None = option("Stochastic sign", "Draws each sign at random, by the element's size.")
    sinkhorn_iterations: int | None = option("Sinkhorn steps", "Rounds of balancing rows and columns.", AT_LEAST_ONE)
    orthogonal_sinkhorn: bool | None = option("Orthogonal Sinkhorn", "Also keeps each line from scaling the weights.")
    orthogonal_gradient: bool | str | None = option(
        "OrthoGrad",
        "Removes the part of the gradient that only scales the weights. iterative does so by rows and columns.",
        aliases={"disabled": False, "flattened": True, "iterative": "iterative"},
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
    t_alpha: float | None = option(
        "Slow weight warm-up", "Steps over which the slow momentum's weight rises from 0.", NON_NEGATIVE, optional=True
    )
    t_beta3: float | None = option(
        "Beta 3 warm-up", "Steps over which beta 3 rises from beta 1 to its value.", NON_NEGATIVE, optional=True
    )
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
    k_gradual_warmup: bool | None = option(
        "Gradual warm-up", "Lets spikes act more and more during the warm-up.", needs="kourkoutas_beta"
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

    rms_rescaling: bool | None = option("RMS rescaling", "Sets the step's RMS to 0.2 x rate, so AdamW's rates fit.")
    spectral_scaling: bool | None = option(
        "Spectral scaling", "Sets the step's spectral norm as the other optimizers do, and leaves the decay alone."
    )
    ns_steps: int | None = option("Newton-Schulz steps", "Iterations of the orthogonalisation.", AT_LEAST_ONE)
    ns_eps: float | None = option(
        "Newton-Schulz epsilon",
        "The least norm that a matrix is divided by.",
        NON_NEGATIVE,
        needs="not spectral_normalization",
    )
    ns_coeffs: list[float] | None = option(
        "Newton-Schulz coefficients",
        "The a, b and c of the iteration's polynomial, ax + bx^3 + cx^5.",
        length=3,
        needs="not accelerated_ns or polar_express",
    )
    accelerated_ns: bool | None = option("Accelerated Newton-Schulz", "Uses cheaper cubics, fitted to each iteration.")
    polar_express: bool | None = option(
        "Polar Express", "Gives each Newton-Schulz iteration the quintic that lifts small singular values fastest."
    )
    cns_a_bound: float | None = option(
        "Least singular value",
        "The least singular value that the accelerated iteration assumes. null takes it from the shape.",
        Range(0, 1, low_open=True, high_open=False),
        needs="accelerated_ns",
        optional=True,
    )
    low_rank_ortho: bool | None = option("Low-rank", "Orthogonalises a random low-rank projection only.")
    ortho_rank: int | None = option(
        "Rank", "The rank of the random projection. 0 is full rank.", NON_NEGATIVE, needs="low_rank_ortho"
    )
    normuon_variant: bool | None = option("NorMuon", "Evens out the update between output neurons.")
    beta2_normuon: float | None = option(
        "NorMuon beta", "How much of each neuron's average is kept at each step.", BELOW_ONE, needs="normuon_variant"
    )
    normuon_eps: float | None = option(
        "NorMuon epsilon", "Added to each neuron's divisor.", NON_NEGATIVE, needs="normuon_variant"
    )
    auto_projection: bool | None = option(
        "Automatic projection", "Takes the momentum's sign, except in convolutions. Overrides the Lion-K exponent."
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
        "AdamW rate",
        "The auxiliary AdamW's learning rate. null follows Muon's, so that the steps of both are of one size.",
        NON_NEGATIVE,
        needs="MuonWithAuxAdam",
        optional=True,
    )
    muon_te1_adam_lr: float | None = option(
        "AdamW rate, text encoder 1",
        "AdamW's learning rate in groups named text_encoder or text_encoder_1. null is muon_adam_lr.",
        NON_NEGATIVE,
        needs="MuonWithAuxAdam",
        optional=True,
    )
    muon_te2_adam_lr: float | None = option(
        "AdamW rate, text encoder 2",
        "AdamW's learning rate in groups named text_encoder_2. null is muon_adam_lr.",
        NON_NEGATIVE,
        needs="MuonWithAuxAdam",
        optional=True,
    )
    muon_adam_config: dict[str, Any] | None = option("AdamW settings", "The auxiliary AdamW's own options.")


@dataclass(kw_only=True)
class Adafactor:
    """Adafactor"""

    eps2: float | None = option(
        "Epsilon 2", "The least weight RMS that scales the rate.", NON_NEGATIVE, needs="scale_parameter"
    )
    decay_rate: float | None = option(
        "Decay rate", "Step t keeps 1 - t^rate of the squared-gradient average.", Range(-math.inf, 0, True, False)
    )
    factor_matrices_only: bool | None = option(
        "Factor matrices only", "Takes a 1 x 1 convolution as a matrix, and any other as a vector."
    )
    scale_parameter: bool | None = option("Scale by weights", "Multiplies the rate by each tensor's RMS.")
    relative_step: bool | None = option("Relative step", "Uses 0.01, later 1 / root(step), in place of the rate.")
    warmup_init: bool | None = option("Warm up", "Raises the relative step from 1e-6.", needs="relative_step")


@dataclass(kw_only=True)
class Mars:
    """MARS"""

    approx_mars: bool | None = option("MARS-M", "Corrects the gradient by its last change. Stores one more copy.")
    mars_gamma: float | None = option(
        "MARS gamma", "The strength of MARS's correction.", NON_NEGATIVE, needs="approx_mars"
    )
    mars_type: str | None = option(
        "Type", "The rule that takes the corrected gradient.", choices=("adamw", "lion", "shampoo")
    )
    optimize_1d: bool | None = option("Correct vectors", "Treats vectors as matrices. When off, they get plain AdamW.")
    lr_1d: float | None = option(
        "Vectors' rate",
        "The learning rate of vectors. It follows the schedule too.",
        NON_NEGATIVE,
        needs="not optimize_1d",
    )
    beta1_1d: float | None = option("Vectors' beta 1", "Beta 1 for vectors.", BELOW_ONE, needs="not optimize_1d")
    beta2_1d: float | None = option("Vectors' beta 2", "Beta 2 for vectors.", BELOW_ONE, needs="not optimize_1d")
    weight_decay_1d: float | None = option(
        "Vectors' decay", "Weight decay for vectors.", NON_NEGATIVE, needs="not optimize_1d"
    )


@dataclass(kw_only=True)
class Soap:
    """SOAP"""

    shampoo_beta: float | None = option(
        "Covariance beta", "How much of each covariance is kept at each step. null is beta 2.", BELOW_ONE, optional=True
    )
    precondition_frequency: int | None = option("Basis interval", "Steps between new bases.", AT_LEAST_ONE)
    max_precondition_dim: int | None = option(
        "Largest dimension", "A longer dimension gets no basis. A basis of length n takes 8 n^2 bytes.", AT_LEAST_ONE
    )
    merge_dims: bool | None = option("Merge dimensions", "Joins neighbouring dimensions, up to the largest.")
    precondition_1d: bool | None = option("Rotate vectors", "Gives vectors a basis too.")
    normalize_gradient: bool | None = option("Normalise update", "Sets each tensor's update to an RMS of 1.")


@dataclass(kw_only=True)
class Wrappers:
    """Wrappers"""

    trac: bool | None = option("TRAC", "Learns how far to stay from the first weights. Stores a copy of them.")
    trac_num_coefs: int | None = option(
        "TRAC coefficients",
        "The number of terms in TRAC's series for the error function.",
        Range(2, 1025),
        needs="trac",
    )
    orthograd: bool | None = option(
        "OrthoGrad wrapper", "Rewrites each gradient without the part that scales the weights."
    )
    lookahead: bool | None = option("Lookahead", "Pulls the weights back towards a slow copy, which it stores.")
    lookahead_k: int | None = option(
        "Lookahead interval", "Steps between the pulls towards the slow copy.", AT_LEAST_ONE, needs="lookahead"
    )
    lookahead_alpha: float | None = option(
        "Lookahead share", "How much of the way since the last pull is kept.", UP_TO_ONE, needs="lookahead"
    )


@dataclass(kw_only=True)
class Options(
    Wrappers,
    Kourkoutas,
    SlowMomentum,
    UpdateShaping,
    Decay,
    Diagnostics,
    Execution,
    BestWeights,
    WeightAverage,
    Memory,
    Soap,
    Mars,
    Adafactor,
    AuxiliaryAdam,
    Muon,
    Prodigy,
    Common,
):
    """Every section together. The bases are in reverse order, because a dataclass lists its last base first."""


OPTIONS: dict[str, Option] = {
    name: each
    for section in reversed(Options.__bases__)
    for name, each in declared(section, section.__doc__ or "").items()
}
