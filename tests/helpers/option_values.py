"""For each option, a value other than its default, and the settings with which it has something to act on."""

from stepforge.options import OPTIONS
from stepforge.options.auxiliary import AUXILIARY_OPTIONS
from stepforge.registry.library_choice import outside_core

# These change how a step runs or who gets which tensor, and have tests of their own.
NOT_NUMERICAL = {name for name, option in OPTIONS.items() if option.section in ("Execution", "Best weights")}
NOT_NUMERICAL |= {"k_logging", "fsdp_in_use", *AUXILIARY_OPTIONS, "muon_te1_adam_lr", "muon_te2_adam_lr"}
NOT_NUMERICAL |= {"no_schedule", "ema_offload", "is_paged", "diagnostics", "diagnostics_every", "diagnostics_dir"}
ONLY_IN_16_BITS = {"stochastic_rounding", "noise_seed", "master_weights", "kahan_sum", "factored_fp32"}

OTHER_VALUES = dict(
    eps=0.05,
    weight_decay=0.5,
    noise_seed=1,
    clip_threshold=0.3,
    kappa_p=1.5,
    beta1_warmup=5,
    t_alpha=5,
    t_beta3=5,
    tiny_spike=1.0,
    k_warmup_steps=4,
    beta3=0.5,
    growth_rate=1.01,
    slice_p=2,
    prodigy_steps=2,
    ns_steps=2,
    ns_eps=100.0,
    ns_coeffs=[1.5, -0.5, 0],
    cns_a_bound=0.001,
    ortho_rank=3,
    normuon_eps=0.5,
    n_layers=4,
    muon_hidden_layers="layer1",
    state_precision="bf16_sr",
    centered_wd_mode="int4",
    nesterov_coef=0.3,
    sinkhorn_iterations=1,
    wd_ban_list=["layer1"],
    eps2=0.5,
    decay_rate=-0.3,
    mars_type="lion",
    shampoo_beta=0.3,
    precondition_frequency=2,
    max_precondition_dim=12,
    trac_num_coefs=3,
    lookahead_k=2,
    centered_wd=0.5,
    momentum=0.5,
    clip_grad_norm=0.01,
    loraplus_ratio=4,
    ema_decay=0.9,
    min_8bit_size=5000,
    max_lr=0.0105,
)
# What must be set for an option to have anything to act on, besides the switch that it declares.
CONTEXT = dict(
    weight_decay_by_lr=dict(weight_decay=0.01),
    weight_lr_power=dict(warmup_steps=6, silent_sgd_phase=True),
    cautious_wd=dict(weight_decay=0.5),
    decouple=dict(weight_decay=0.5),
    decoupled_decay=dict(weight_decay=0.5),
    geometric_wd=dict(weight_decay=0.5),
    scaled_wd=dict(weight_decay=0.01),
    k_gradual_warmup=dict(k_warmup_steps=6),
    wd_ban_list=dict(weight_decay=0.5),
    snr_cond=dict(normed_momentum=True),
    factored_2nd=dict(normuon_variant=False),
    precondition_1d=dict(max_precondition_dim=64),
    relative_step=dict(learning_rate=1e-3),
    adanorm=dict(adanorm_r=0.5),
    vector_reshape=dict(nnmf_factor=True),
    safeguard_warmup=dict(learning_rate=0.5),
    d_limiter=dict(d_coef=3),
    d_coef=dict(d_limiter=False),
    beta3=dict(d_limiter=False),
    slice_p=dict(d_limiter=False),
    kappa_p=dict(auto_projection=False),
    use_atan2=dict(normuon_variant=False),
    muon_adam_regex=dict(muon_hidden_layers="layer[1]|layer2"),
)
MORE_VALUES = dict(
    state_precision=["fp32", "int8_sr", "factored"],
    master_weights=["24bit"],
    centered_wd_mode=["full", "int8"],
    orthogonal_gradient=["iterative"],
    mars_type=["shampoo"],
)


def other_value(name, current, options=OPTIONS):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if isinstance(current, bool):
        return not current
    if options[name].words:
        return next(value for value in options[name].words.values() if value != current)
    if options[name].type is int:
        return (current or 0) // 2 or 2
    return (current or 1) / 2


def context_for(name, defaults, options=OPTIONS):
    context = dict(CONTEXT.get(name, {}))
    for switch in options[name].switches[:1]:
        is_off = options[name].needs.startswith("not ")
        context.setdefault(switch, False if is_off else OTHER_VALUES.get(switch, True))
    if name == "safeguard_warmup":
        context["d_limiter"] = False
    return {key: value for key, value in context.items() if key in defaults}


def numerical(entry):
    """Its options that steer the core's step. A schedule-free entry refuses the wrappers that rewrite weights."""
    refused = [name for name in entry.options if entry.schedule_free and name.startswith(("trac", "lookahead"))]
    return [name for name in entry.options if name not in (*NOT_NUMERICAL, *outside_core(entry), *refused)]
