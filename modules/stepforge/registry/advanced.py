"""adv_optm's entries. Defaults are OneTrainer's, and adv_optm's where it shows no such setting."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from stepforge.registry.core import DISTANCE, ROUTING, SELF_TUNING, core_entry, off
from stepforge.registry.entry import Entry


def _entry(name: str, class_name: str, family: str, summary: str, defaults: Mapping[str, Any], **rest: Any) -> Entry:
    shared = off("cautious_wd", "orthogonal_gradient", "nnmf_factor", "vector_reshape")
    return core_entry(name, class_name, family, summary, {**shared, **defaults}, **rest)


_CENTRED = {"centered_wd": 0.0, "centered_wd_mode": "float8"}
_SHAPING = {"nesterov_coef": None, **off("nesterov", "spectral_normalization")}
_SIGN = {**_SHAPING, **_CENTRED, **off("normed_momentum", "snr_cond", "geometric_wd")}
_DISTANCE = {**DISTANCE, "prodigy_steps": 0, "d_limiter": False}
_SPIKES = {"kourkoutas_beta": False, "beta2_min": 0.9, "ema_alpha": 0.95, "tiny_spike": 1e-9, "k_warmup_steps": 0}
_KOURKOUTAS = {**_SPIKES, "k_logging": 0}
_ADAM = {
    "beta1": 0.9,
    "beta2": 0.99,
    "eps": 1e-8,
    "beta3_ema": 0.9999,
    "alpha": 5.0,
    **off("use_atan2", "cautious_mask", "grams_moment", "use_AdEMAMix", "fisher_wd", "factored_2nd"),
    **_SHAPING,
}
_SIMPLIFIED = {"Simplified_AdEMAMix": False, "alpha_grad": 100.0}
_LION = {
    "beta1": 0.9,
    "beta2": 0.99,
    "cautious_mask": False,
    "clip_threshold": 0.0,
    "kappa_p": 1.0,
    "auto_kappa_p": True,
}
AUXILIARY_ADAM: Mapping[str, Any] = MappingProxyType(
    {
        **_ADAM,
        **_SPIKES,
        "weight_decay": 0.0,
        "use_bias_correction": True,
        "state_precision": "auto",
        **off("orthogonal_gradient", "nnmf_factor", "amsgrad"),
    }
)
_MUON = {
    "learning_rate": 1e-3,
    "rms_rescaling": True,
    "ns_steps": 5,
    "ns_eps": 1e-7,
    "ns_coeffs": (3.4445, -4.775, 2.0315),
    "cns_a_bound": None,
    "ortho_rank": 128,
    "normuon_variant": True,
    "mars_gamma": 0.025,
    "n_layers": 1,
    "muon_adam_config": AUXILIARY_ADAM,
    **off("accelerated_ns", "low_rank_ortho", "approx_mars", "spectral_normalization"),
    **_SIMPLIFIED,
    "nesterov_coef": None,
    **_CENTRED,
    **ROUTING,
}
ENTRIES = (
    _entry(
        "ADAMW_ADV",
        "AdamW_adv",
        "Adam",
        "AdamW with every extra. The safe first choice.",
        {
            "learning_rate": 1e-4,
            **_ADAM,
            **_CENTRED,
            "use_bias_correction": True,
            "normed_momentum": False,
            **_KOURKOUTAS,
        },
        null_means={"beta1": 0.0},
    ),
    _entry(
        "ADOPT_ADV",
        "Adopt_adv",
        "Adam",
        "Normalises before it averages, so it converges at any beta 2.",
        {
            "learning_rate": 1e-4,
            **_ADAM,
            **_CENTRED,
            "beta2": 0.9999,
            "eps": 1e-6,
            "use_atan2": True,
            **_SIMPLIFIED,
            **_KOURKOUTAS,
        },
        null_means={"beta1": 0.0, "use_atan2": False},
    ),
    _entry(
        "SIMPLIFIED_AdEMAMix",
        "Simplified_AdEMAMix",
        "Adam",
        "One slow momentum plus the current gradient. Suits small batches.",
        {
            "learning_rate": 1e-4,
            "beta1": 0.99,
            "beta2": 0.99,
            "eps": 1e-8,
            "alpha_grad": 100.0,
            "beta1_warmup": None,
            "min_beta1": 0.9,
            "use_bias_correction": True,
            **_KOURKOUTAS,
        },
    ),
    _entry(
        "PRODIGY_ADV",
        "Prodigy_adv",
        "Prodigy",
        "Adam that finds its own step size. Leave the rate at 1.",
        {**_ADAM, **_CENTRED, **_SIMPLIFIED, **_KOURKOUTAS, **_DISTANCE},
        null_means={"beta1": 0.0, "slice_p": 1},
        **SELF_TUNING,
    ),
    _entry(
        "LION_PRODIGY_ADV",
        "Lion_Prodigy_adv",
        "Prodigy",
        "Lion that finds its own step size. Leave the rate at 1.",
        {**_LION, **_DISTANCE, "d_limiter": True},
        null_means={"slice_p": 1, "d_limiter": False, "auto_kappa_p": False},
        closed_betas=True,
        **SELF_TUNING,
    ),
    _entry(
        "LION_ADV",
        "Lion_adv",
        "Sign",
        "Steps by a sign, with half of Adam's state. Wants a third to a tenth of its rate.",
        {"learning_rate": 3e-5, **_LION, **_CENTRED, **off("stochastic_sign", "spectral_normalization")},
        null_means={"auto_kappa_p": False},
        closed_betas=True,
    ),
    _entry(
        "SIGNSGD_ADV",
        "SignSGD_adv",
        "Sign",
        "The sign of the momentum. At momentum 0 it keeps no averages at all.",
        {
            "learning_rate": 3e-5,
            "momentum": 0.95,
            "kappa_p": 1.0,
            "auto_kappa_p": True,
            "stochastic_sign": False,
            **_SIMPLIFIED,
            **_SIGN,
        },
        null_means={"momentum": 0.0},
    ),
    _entry(
        "SINKSGD_ADV",
        "SinkSGD_adv",
        "Sign",
        "Balances each matrix's rows and columns. One average, or none at momentum 0.",
        {"learning_rate": 1e-4, "momentum": 0.9, "sinkhorn_iterations": 5, "orthogonal_sinkhorn": False, **_SIGN},
        sharding=False,
    ),
    _entry(
        "MUON_ADV",
        "Muon_adv",
        "Muon",
        "Orthogonalised momentum for hidden matrices, and AdamW for the rest.",
        {**_MUON, "beta1": 0.9, "nesterov": True, "beta2_normuon": 0.95, "normuon_eps": 1e-8},
        null_means={"normuon_variant": False, "MuonWithAuxAdam": False},
    ),
    _entry(
        "ADAMUON_ADV",
        "AdaMuon_adv",
        "Muon",
        "Muon with a second moment, and AdamW for the rest.",
        {
            **_MUON,
            "beta1": 0.95,
            "beta2": 0.95,
            "eps": 1e-8,
            "kappa_p": 1.0,
            "auto_projection": True,
            **off("nesterov", "use_atan2", "factored_2nd"),
        },
        null_means={"beta1": 0.9, "beta2": 0.99, "nesterov": True, "normuon_variant": False, "MuonWithAuxAdam": False},
    ),
)
