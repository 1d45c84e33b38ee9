"""No option on offer is ignored, and each works with every dtype of weights."""

import pytest
import torch

from cases import CORE, config_for, pair_for, params_for
from stepforge import create_optimizer
from stepforge.options import OPTIONS
from stepforge.options.auxiliary import AUXILIARY_OPTIONS, auxiliary_part, has_auxiliary
from stepforge.options.families import FAMILY_OPTIONS
from stepforge.registry.library_choice import outside_core
from support import flat, gap, make_params, quietly, run, tag_pairs
from variants import BACK_ENDS, EVERYTHING, mostly_eager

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


def named(params, first=0):
    if any(vars(param).get("_is_lora_A") for param in params):  # the tags then say which two are a pair
        return [(f"layer{index}.weight", param) for index, param in enumerate(params, first)]
    return [(f"layer{index}.lora_{'AB'[index % 2]}.weight", param) for index, param in enumerate(params, first)]


def trajectory(entry, settings, dtype):
    params = params_for(entry.name, dtype=dtype)
    given = [{"params": named(params)[:4]}, {"params": named(params)[4:]}] if "split_groups" in entry.defaults else None
    optimizer = quietly(create_optimizer, given or named(params), config_for(entry.name, **settings))
    run(optimizer, params, 6)
    for group in optimizer.param_groups if "warmup_only" in entry.defaults else ():
        group["lr"] *= 0.9  # a decay, for that option to ignore
    run(optimizer, params, 6, start=6)
    optimizer.eval()  # some options change only the average
    return flat(params)


def is_only_a_number(entry, name):
    """Changing it then needs no kernel but the entry's own."""
    value = entry.defaults[name]
    return type(value) is float and value != 0 and not context_for(name, entry.defaults, entry.options)


def each_option():
    """Numbers run on the default back end. Most others run eagerly, as each would build a kernel."""
    rows = [(entry, name) for entry in CORE for name in numerical(entry)]
    return [
        pytest.param(entry, name, compiles, id=f"{entry.name}-{name}-{back_end}")
        for place, (entry, name) in enumerate(rows)
        for back_end, compiles in BACK_ENDS.items()
        if EVERYTHING or bool(compiles) == (is_only_a_number(entry, name) or place % 17 == 0)
    ]


@pytest.fixture(scope="module")
def usual_runs():
    """Most of an entry's options are compared with the same run."""
    return {}


@pytest.mark.parametrize(("entry", "name", "compiles"), each_option())
def test_option_changes_the_trajectory(entry, name, compiles, usual_runs):
    context = context_for(name, entry.defaults, entry.options) | dict(compile=compiles)
    if name == "vector_reshape" and has_auxiliary(entry.defaults):
        context["muon_adam_config"] = dict(nnmf_factor=True)
    dtype = torch.bfloat16 if name in ONLY_IN_16_BITS else torch.float32
    values = [other_value(name, config_for(entry.name, **context).settings()[name], entry.options)]
    if name in entry.extra_options and name not in FAMILY_OPTIONS and isinstance(values[0], float):
        # A limit may act only far from its default.
        values += [far for far in (values[0] / 1000, values[0] * 1000) if far in entry.options[name].range]
    if (key := (entry.name, repr(context), dtype)) not in usual_runs:
        usual_runs[key] = trajectory(entry, context, dtype)
    usual = usual_runs[key]
    assert any(not torch.equal(usual, trajectory(entry, {**context, name: value}, dtype)) for value in values)


@mostly_eager(
    "entry name",
    [(entry, name) for entry in CORE for name in auxiliary_part(entry.defaults)],
    one_in=9,
    ids=lambda value: getattr(value, "name", value),
)
def test_auxiliary_option_changes_the_trajectory(entry, name, compiles):
    defaults = auxiliary_part(entry.defaults)
    context = context_for(name, defaults)
    changed = {**context, name: other_value(name, defaults[name])}
    # AdamW needs matrices too, for the options that factor them.
    split = dict(muon_hidden_layers="layer1", compile=compiles)
    results = [trajectory(entry, dict(split, muon_adam_config=each), torch.float32) for each in (context, changed)]
    assert not torch.equal(*results)


MORE_VALUES = dict(
    state_precision=["fp32", "int8_sr", "factored"],
    master_weights=["24bit"],
    centered_wd_mode=["full", "int8"],
    orthogonal_gradient=["iterative"],
    mars_type=["shampoo"],
)
DTYPES = (torch.bfloat16, torch.float16, torch.float64)
# Steps of a millionth show only in small 16-bit weights.
WEIGHT_SCALES = dict(warmup_init=2**-12)


def each_setting():
    """Each value with the first entry that has the option, or with all of them under STEPFORGE_TEST_EVERYTHING."""
    chosen = {}
    for entry in CORE:
        # In a few steps TRAC moves less than 16 bits show, silent RAdam not at all, and a vector's basis is arbitrary.
        unseen = {"trac", "trac_num_coefs", "precondition_1d", "silent_sgd_phase"}
        for name in sorted(set(numerical(entry)) - unseen):
            key = (entry.name, name) if EVERYTHING else name
            chosen.setdefault(key, (entry.name, name))
    rows = [(*pair, value) for pair in chosen.values() for value in (None, *MORE_VALUES.get(pair[1], ()))]
    return [
        pytest.param(*row, DTYPES if EVERYTHING else [DTYPES[place % len(DTYPES)]], "auto", id="-".join(map(str, row)))
        for place, row in enumerate(rows)
    ]


@pytest.mark.parametrize(("case", "name", "value", "on_the_default", "compiles"), each_setting())
def test_option_follows_the_eager_fp32_run_in_every_dtype(case, name, value, on_the_default, compiles):
    """Each dtype runs eagerly, and they take turns on the default back end."""
    entry = config_for(case).entry
    context = context_for(name, entry.defaults, entry.options)
    value = value or other_value(name, config_for(case, **context).settings()[name], entry.options)
    shapes = [(24, 16), (36,), *pair_for(case)]
    start = [param.detach() * WEIGHT_SCALES.get(name, 1) for param in make_params(shapes, torch.bfloat16)]

    def trained(dtype, compiles):
        params = [torch.nn.Parameter(param.to(dtype, copy=True)) for param in start]
        tag_pairs(params[2:])
        config = config_for(case, compile=compiles, **{**context, name: value})
        return quietly(run, quietly(create_optimizer, named(params, 1), config), params, 4)

    exact = trained(torch.float32, False)
    travelled = (flat(exact) - flat(start)).norm()
    for dtype, choice in [*((dtype, False) for dtype in DTYPES), *((dtype, compiles) for dtype in on_the_default)]:
        rounding = torch.finfo(dtype).eps * flat(exact).norm() / travelled  # four roundings, each of about a third
        bound = rounding + (0.02 if dtype is torch.float64 else 0.1)
        assert bound < 1, "Weights that never moved would pass. Give the option a smaller WEIGHT_SCALES."
        assert gap(trained(dtype, choice), exact, start) < bound, (dtype, choice)
