"""The options of each adv_optm class, and how a run of ours is compared with one of theirs."""

import math

from support import gap, quietly

_COMMON = [
    dict(weight_decay=0.3),
    dict(weight_decay=0.3, cautious_wd=True),
    dict(orthogonal_gradient=True),
    dict(nnmf_factor=True),
    dict(nnmf_factor=True, vector_reshape=True),
]
_KOURKOUTAS = [
    dict(kourkoutas_beta=True),
    dict(kourkoutas_beta=True, beta2_min=0.5, ema_alpha=0.6, tiny_spike=0.5, k_warmup_steps=4),
    dict(kourkoutas_beta=True, layer_key_fn=id),
]
_ADAM = [
    dict(betas=(0.8, 0.95)),
    dict(eps=0.01),
    dict(use_atan2=True),
    dict(cautious_mask=True),
    dict(grams_moment=True),
    dict(use_AdEMAMix=True, beta3_ema=0.95, alpha=2.0),
    dict(betas=(0.0, 0.99)),
]
_SIMPLIFIED = [dict(Simplified_AdEMAMix=True, alpha_grad=7.0)]
_KAPPA = [dict(auto_kappa_p=False, kappa_p=kappa) for kappa in (1.0, 1.5, 2.0)] + [dict(auto_kappa_p=True)]
_LION = [dict(betas=(0.7, 0.9)), dict(cautious_mask=True), dict(clip_threshold=3.0), *_KAPPA]
_DISTANCE = [
    dict(beta3=0.7),
    dict(d0=1e-6),
    dict(d_coef=0.5),
    dict(growth_rate=1.1),
    dict(safeguard_warmup=True, lr=0.5),
    dict(slice_p=1),
    dict(prodigy_steps=5),
    dict(d_limiter=True),
    dict(d_limiter=False),
    dict(fsdp_in_use=True),
]
_MUON = [
    dict(nesterov=True),
    dict(nesterov=False),
    dict(ns_steps=3),
    dict(ns_eps=50.0),
    dict(ns_coeffs=(1.875, -1.25, 0.375)),
    dict(rms_rescaling=False),
    dict(normuon_variant=True),
    dict(accelerated_ns=True, cns_a_bound=0.02),
    dict(approx_mars=True, mars_gamma=0.1),
    *_SIMPLIFIED,
    *_COMMON[:3],
]
_AUXILIARY = [
    dict(adam_betas=(0.5, 0.9)),
    dict(adam_eps=0.01),
    dict(adam_use_bias_correction=False, adam_weight_decay=0.3),
    dict(adam_use_atan2=True),
    dict(adam_cautious_mask=True),
    dict(adam_grams_moment=True),
    dict(adam_orthogonal_gradient=True),
    dict(adam_use_AdEMAMix=True, adam_beta3_ema=0.9, adam_alpha=2.0),
    dict(adam_nnmf_factor=True, vector_reshape=True),
    dict(
        adam_use_bias_correction=False,
        adam_kourkoutas_beta=True,
        adam_beta2_min=0.5,
        adam_ema_alpha=0.6,
        adam_tiny_spike=0.5,
        adam_k_warmup_steps=3,
    ),
]
OPTIONS = {
    "AdamW_adv": [*_COMMON, *_ADAM, *_KOURKOUTAS, dict(use_bias_correction=False)],
    "Adopt_adv": [
        *_COMMON,
        *_ADAM,
        *_KOURKOUTAS,
        *_SIMPLIFIED,
        dict(clip_lambda=None),
        dict(clip_lambda=lambda step: min(0.3 * math.sqrt(step), 1)),
    ],
    "Simplified_AdEMAMix": [
        *_COMMON,
        *_KOURKOUTAS,
        *_ADAM[:2],
        dict(alpha_grad=3.0),
        dict(beta1_warmup=10, min_beta1=0.5),
        dict(use_bias_correction=False),
    ],
    "Prodigy_adv": [*_COMMON, *_ADAM, *_KOURKOUTAS, *_SIMPLIFIED, *_DISTANCE],
    "Lion_adv": [*_COMMON, *_LION, dict(betas=(1.0, 0.9))],
    "Lion_Prodigy_adv": [*_COMMON, *_LION, *_DISTANCE],
    "SignSGD_adv": [*_COMMON, *_KAPPA, *_SIMPLIFIED, dict(momentum=0.5)],
    "Muon_adv": [*_MUON, *_AUXILIARY, dict(beta1=0.7), dict(normuon_variant=True, beta2_normuon=0.5, normuon_eps=0.1)],
    "AdaMuon_adv": [
        *_MUON,
        *_AUXILIARY,
        dict(betas=(0.7, 0.8)),
        dict(eps=0.1),
        dict(use_atan2=True),
        *(dict(auto_projection=False, kappa_p=kappa) for kappa in (1.0, 1.5, 2.0)),
    ],
}


def clear_of_faults(name, options):
    """Steer round what adv_optm gets wrong, keeping the option under test switched on."""
    options = {**(dict(d0=1e-4) if "Prodigy" in name else dict(lr=3e-3)), **options}
    if name == "AdamW_adv" and options.get("weight_decay"):
        options["use_bias_correction"] = False
    if options.get("nnmf_factor") and name == "Prodigy_adv":
        options["d0"] = 1e-3
    if options.get("nnmf_factor") and name == "Lion_Prodigy_adv":
        options["betas"] = (0.9, 0.9)
    if options.get("Simplified_AdEMAMix") and options.get("betas", (1,))[0] == 0:
        del options["betas"]
    return options


def construct(library, name, params, options, compiles=False):
    """Eager unless `compiles` says otherwise, as most options need a kernel of their own."""
    if "Muon" in name:
        split = [([p for p in params if p.dim() > 1], True), ([p for p in params if p.dim() == 1], False)]
        params = [dict(params=part, use_muon=use_muon) for part, use_muon in split if part]
    return quietly(getattr(library, name), params, compiled_optimizer=compiles, **options)


def assert_follows(name, ours, theirs, start):
    for is_matrix in (True, False):
        parts = [[p for p in params if (p.dim() > 1) == is_matrix] for params in (ours, theirs, start)]
        if parts[0]:
            assert gap(*parts) < (0.03 if "Muon" in name and is_matrix else 1e-3)


def label(value):
    return ",".join(value) if isinstance(value, dict) else value
