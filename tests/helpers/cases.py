"""The one table of configurations that the invariant tests run over."""

import pytest
from torch.nn import Module

from stepforge import OptimizerConfig, create_optimizer, registry
from stepforge.factory.parameters import take_inventory
from support import make_params, tag_pairs

CORE = [entry for entry in registry.entries() if entry.on_core]
ENTRIES = [entry.name for entry in CORE]
_MUONS = {entry.name for entry in CORE if entry.family == "Muon"}

# Together with each entry's defaults, these reach every stage and every state format.
_VARIANTS = {
    "factored": dict(nnmf_factor=True, vector_reshape=True),
    "kourkoutas": dict(kourkoutas_beta=True, k_warmup_steps=2),
    "extras": dict(orthogonal_gradient=True, cautious_wd=True, weight_decay=0.1),
}
_SPECIAL = {
    "ADAMW_ADV-ademamix": dict(use_AdEMAMix=True, cautious_mask=True, use_atan2=True),
    "ADAMW_ADV-no-momentum": dict(beta1=0),
    "ADOPT_ADV-clipped": dict(use_atan2=False, grams_moment=True, kourkoutas_beta=True),
    "SIMPLIFIED_AdEMAMix-warm-up": dict(beta1_warmup=6),
    "PRODIGY_ADV-freezes": dict(prodigy_steps=5, slice_p=3, Simplified_AdEMAMix=True),
    "LION_ADV-kappa": dict(auto_kappa_p=False, kappa_p=1.5, clip_threshold=1.0),
    "SIGNSGD_ADV-stateless": dict(momentum=0),
    "MUON_ADV-sketched": dict(low_rank_ortho=True, ortho_rank=4, approx_mars=True, accelerated_ns=True),
    "MUON_ADV-auxiliary": dict(muon_adam_config=dict(kourkoutas_beta=True, use_AdEMAMix=True)),
    "ADAMW_ADV-int8": dict(state_precision="int8_sr", master_weights=True, centered_wd=0.5, centered_wd_mode="int4"),
    "AdEMAMix-int8": dict(state_precision="int8_sr"),
    "AdEMAMix-warm-ups": dict(t_alpha=5, t_beta3=7, beta3=0.99),
    "LION-int8": dict(state_precision="int8_sr"),
    "ADAMW_ADV-normed": dict(normed_momentum=True, nesterov=True, fisher_wd=True, weight_decay=0.1, factored_2nd=True),
    "ADOPT_ADV-spectral": dict(spectral_normalization=True, orthogonal_gradient="iterative", centered_wd=0.5),
    "PRODIGY_ADV-int8": dict(state_precision="int8_sr", slice_p=3, centered_wd=0.5, centered_wd_mode="full"),
    "SIGNSGD_ADV-geometric": dict(
        stochastic_sign=True, normed_momentum=True, snr_cond=True, nesterov=True, geometric_wd=True, weight_decay=0.1
    ),
    "SINKSGD_ADV-geometric": dict(
        orthogonal_sinkhorn=True,
        normed_momentum=True,
        snr_cond=True,
        geometric_wd=True,
        centered_wd=0.5,
        centered_wd_mode="int8",
    ),
    "ADAM-amsgrad": dict(amsgrad=True, weight_decay=0.1, state_precision="fp32"),
    "LION-extras": dict(use_gc=True, adanorm=True, adanorm_r=0.5, cautious=True),
    "PRODIGY-coupled": dict(decouple=False, weight_decay=0.1, use_bias_correction=True),
    "ADAFACTOR-scaled": dict(beta1=0.9, scale_parameter=True, weight_decay=0.1),
    "ADAMW-additions": dict(ema_decay=0.9, ema_warmup=True, clip_grad_norm=8.0, kahan_sum=True),
    "POLORA-additions": dict(ema_decay=0.9, clip_grad_norm=8.0, state_precision="int8_sr", loraplus_ratio=2.0),
    "MUON-polar": dict(polar_express=True, ema_decay=0.9),
    "SCHEDULE_FREE_ADAMW-weighted": dict(warmup_steps=3, r=1.0, state_precision="int8_sr", master_weights=True),
    "PRODIGY_PLUS_SCHEDULE_FREE-speed": dict(use_speed=True, use_adopt=True, weight_decay=0.1, d0=1e-2),
    "PRODIGY_PLUS_SCHEDULE_FREE-cautious": dict(use_cautious=True, factored=False, schedulefree_c=20),
    "PRODIGY_PLUS_SCHEDULE_FREE-momentum": dict(
        use_schedulefree=False, use_adopt=True, use_orthograd=True, eps=None, factored_fp32=False, prodigy_steps=5
    ),
    "MARS-lion": dict(mars_type="lion", optimize_1d=True, cautious=True),
    "MARS-shampoo": dict(mars_type="shampoo"),
    "ADAMUON_ADV-spectral": dict(
        spectral_normalization=True, rms_rescaling=False, normuon_variant=False, nnmf_factor=True, weight_decay=0.1
    ),
}


def config_for(name, **settings):
    """With steps that are large enough to show in bf16 weights."""
    defaults = registry.get(name).defaults
    lively = dict(d0=1e-3) if "d0" in defaults else dict(learning_rate=1e-2)
    if "muon_adam_lr" in defaults:
        lively["muon_adam_lr"] = 3e-3
    if name == "SOAP":  # a basis is arbitrary where gradients have not reached, so only short dimensions get one
        lively |= dict(max_precondition_dim=16, precondition_frequency=3)
    if "min_8bit_size" in defaults:
        lively["min_8bit_size"] = 100
    if "lr_bump" in defaults:
        lively |= dict(min_lr=8e-3, max_lr=0.012, lr_bump=1e-3)
    if name == "SCHEDULE_FREE_RADAM":  # or its first four steps would move nothing, and the next few hardly
        lively |= dict(silent_sgd_phase=False, learning_rate=0.05, beta2=0.9)
    if name == "POLORA":
        lively |= dict(learning_rate=0.2, auxiliary_lr_ratio=0.05)
    if name == "SCHEDULE_FREE_SGD":
        lively["learning_rate"] = 0.05
    return OptimizerConfig.from_dict({"optimizer": name, **lively, **settings})


CASES = {entry.name: (entry.name, {}) for entry in CORE}
CASES |= {
    f"{entry.name}-{label}": (entry.name, settings)
    for entry in CORE
    for label, settings in _VARIANTS.items()
    if settings.keys() <= entry.defaults.keys()
}
CASES |= {label: (label.partition("-")[0], settings) for label, settings in _SPECIAL.items()}
# These variants add the same stages to every entry, so the slowest tests try them on a few.
REPEATS = {
    case
    for case in CASES
    if case.endswith(("-extras", "-kourkoutas", "-factored"))
    and not case.startswith(("ADAMW_ADV", "MUON_ADV", "LION-", "PRODIGY_ADV-kourkoutas"))
}

# A step that clips waits for every gradient, and measures each by itself on a CPU.
UNCLIPPED = [case for case, (_, settings) in CASES.items() if "clip_grad_norm" not in settings]

every_case = pytest.mark.parametrize("case", CASES)
every_entry = pytest.mark.parametrize("case", ENTRIES)
# For tests of a whole model, or of a tensor by itself.
every_entry_without_pairs = pytest.mark.parametrize("case", [entry.name for entry in CORE if not entry.takes_pairs])


def pair_for(case):
    """The shapes of a LoRA's A and B, if the case needs one among its tensors."""
    return [(4, 32), (20, 4)] if registry.get(CASES[case][0]).takes_pairs else []


def params_for(name, **details):
    """The usual tensors, with a pair among them if the entry needs one."""
    return tag_pairs(make_params(**details)) if registry.get(name).takes_pairs else make_params(**details)


def build(case, params, **settings):
    name, own = CASES[case]
    if registry.get(name).takes_pairs:
        tag_pairs(take_inventory(params := params if isinstance(params, Module) else list(params)).params)
    return create_optimizer(params, config_for(name, **{**own, **settings}))


def tolerance(case):
    """The gap that another order of summation may cause. Newton-Schulz runs in bf16, and magnifies it."""
    if case.partition("-")[0] in _MUONS or "shampoo" in case:
        return 0.03
    # So do eigenvectors, and a code or a bf16 sum that rounds the other way.
    return 3e-3 if any(part in case for part in ("SOAP", "8", "PLUS", "weighted")) else 1e-4
