"""The declarations of the classes that stand for adv_optm's.

Positions and defaults are those of adv_optm 2.2.3, except that the step is compiled by default.
"""

import math
from collections.abc import Mapping
from typing import Any

from stepforge.errors import Problem
from stepforge.interop import ADAM_FORMATS, LION_FORMATS
from stepforge.options.option import AUTO
from stepforge.registry.declaration import AS_ONETRAINER, FOR_FINE_TUNING, Declaration, EntrySpec
from stepforge.registry.entry import PRODIGYS_BETA3, SELF_TUNING, off, redefine


def fourth_root(step: int) -> float:
    """ADOPT's bound on the normalised gradient."""
    return float(step**0.25)


def _summed_momentum_needs_beta1(settings: Mapping[str, Any]) -> Problem | None:
    if settings["Simplified_AdEMAMix"] and settings["beta1"] == 0:
        return Problem("Simplified_AdEMAMix", "Simplified_AdEMAMix needs beta1 to be above 0.")
    return None


def _snr_needs_normed_momentum(settings: Mapping[str, Any]) -> Problem | None:
    if settings["snr_cond"] and not settings["normed_momentum"]:
        return Problem("snr_cond", "snr_cond needs normed_momentum.")
    return None


def _muon_scales_decay_once(settings: Mapping[str, Any]) -> Problem | None:
    if settings["scaled_wd"] and settings["spectral_normalization"]:
        message = "Muon's spectral_normalization scales the decay too."
        return Problem("spectral_normalization", message, "Switch it or scaled_wd off.")
    return None


# AdaMuon does not have this clash: its atan2 acts after the orthogonalisation, where summed momentum does no harm.
_SUMMED_MOMENTUM_OVER_ATAN2 = ("Simplified_AdEMAMix", "use_atan2")

# Runs of arguments that several classes have in the same order.
_DECAY = {"weight_decay": 0.0, "cautious_wd": False}
_MASKS = off("cautious_mask", "grams_moment", "orthogonal_gradient")
_SLOW_MOMENTUM = {"use_AdEMAMix": False, "beta3_ema": 0.9999, "alpha": 5.0}
_SUMMED_MOMENTUM = {"Simplified_AdEMAMix": False, "alpha_grad": 100.0}
_SPIKES = {"kourkoutas_beta": False, "beta2_min": 0.9, "ema_alpha": 0.95, "tiny_spike": 1e-9, "k_warmup_steps": 0}
_KOURKOUTAS = {**_SPIKES, "k_logging": 0, "layer_key_fn": None}
_FACTORS = {**off("nnmf_factor", "vector_reshape"), "compiled_optimizer": AUTO}
_NESTEROV = {"nesterov": False, "nesterov_coef": None}
_CENTRED = {"centered_wd": 0.0, "centered_wd_mode": "float8"}
_SCALED = {"scaled_wd": False}
_GRADUAL = {"k_gradual_warmup": False}
_NEWER_ADAM = {"fisher_wd": False, **_NESTEROV, **off("spectral_normalization", "factored_2nd"), **_GRADUAL}
_LION = {
    "betas": (0.9, 0.99),
    **_DECAY,
    "stochastic_rounding": True,
    **off("orthogonal_gradient", "cautious_mask"),
    "clip_threshold": 0.0,
    "kappa_p": 1.0,
    "auto_kappa_p": False,
    **_FACTORS,
}
_DISTANCE = {
    "beta3": None,
    "d0": 1e-6,
    "d_coef": 1.0,
    "growth_rate": math.inf,
    **off("safeguard_warmup", "fsdp_in_use"),
    "slice_p": 11,
    "prodigy_steps": 0,
}
_NEWTON_SCHULZ = {
    "ns_steps": 5,
    "ns_eps": 1e-7,
    "ns_coeffs": (3.4445, -4.775, 2.0315),
    "stochastic_rounding": True,
    "orthogonal_gradient": False,
}
_LOW_RANK = {"low_rank_ortho": False, "ortho_rank": 128}
_AUXILIARY_ADAM = {
    "betas": (0.9, 0.99),
    "eps": 1e-8,
    "weight_decay": 0.0,
    "use_bias_correction": True,
    "use_atan2": False,
    **_MASKS,
    **_SLOW_MOMENTUM,
    **_SPIKES,
    "nnmf_factor": False,
}
_MUON_TAIL = {
    "accelerated_ns": False,
    "cns_a_bound": None,
    "approx_mars": False,
    "mars_gamma": 0.025,
    "n_layers": 1,
    "spectral_normalization": False,
    "compiled_optimizer": AUTO,
    **{f"adam_{name}": value for name, value in _AUXILIARY_ADAM.items()},
}
_NEWER_MUON = {
    "nesterov_coef": None,
    **off("polar_express", "spectral_scaling"),
    **_CENTRED,
    **_SCALED,
    **{f"adam_{name}": value for name, value in {**_NEWER_ADAM, "state_precision": "auto", "amsgrad": False}.items()},
}

ADAMW_ADV = Declaration(
    name="AdamW_adv",
    module="adamw",
    family="Adam",
    positional={
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        **_DECAY,
        "use_bias_correction": True,
        "stochastic_rounding": True,
        "use_atan2": False,
        **_MASKS,
        **_SLOW_MOMENTUM,
        **_KOURKOUTAS,
        **_FACTORS,
    },
    keywords={**_NEWER_ADAM, **_CENTRED, **_SCALED, "normed_momentum": False},
    continues=ADAM_FORMATS,
    entries=(
        EntrySpec(
            "ADAMW_ADV",
            "AdamW with every extra. The safe first choice.",
            {FOR_FINE_TUNING: {"learning_rate": 1e-4}, AS_ONETRAINER: {"beta2": 0.99}},
            {"null_means": {"beta1": 0.0}},
        ),
    ),
)

ADOPT_ADV = Declaration(
    name="Adopt_adv",
    module="adopt",
    family="Adam",
    positional={
        "lr": 1e-4,
        "betas": (0.9, 0.9999),
        "eps": 1e-6,
        **_DECAY,
        "clip_lambda": fourth_root,
        "use_atan2": False,
        "stochastic_rounding": True,
        **_MASKS,
        **_SLOW_MOMENTUM,
        **_SUMMED_MOMENTUM,
        **_KOURKOUTAS,
        **_FACTORS,
    },
    keywords={**_NEWER_ADAM, **_CENTRED, **_SCALED},
    clashes=(_SUMMED_MOMENTUM_OVER_ATAN2,),
    constraints=(_summed_momentum_needs_beta1,),
    entries=(
        EntrySpec(
            "ADOPT_ADV",
            "Normalises before it averages, so it converges at any beta 2.",
            {AS_ONETRAINER: {"use_atan2": True}},
            {"null_means": {"beta1": 0.0, "use_atan2": False}},
        ),
    ),
)

SIMPLIFIED_ADEMAMIX = Declaration(
    name="Simplified_AdEMAMix",
    module="simplified_ademamix",
    family="Adam",
    positional={
        "lr": 1e-5,
        "betas": (0.99, 0.999),
        "eps": 1e-8,
        **_DECAY,
        "alpha_grad": 100.0,
        "beta1_warmup": None,
        "min_beta1": 0.9,
        "use_bias_correction": True,
        "stochastic_rounding": True,
        "orthogonal_gradient": False,
        **_KOURKOUTAS,
        **_FACTORS,
    },
    entries=(
        EntrySpec(
            "SIMPLIFIED_AdEMAMix",
            "One slow momentum plus the current gradient. Suits small batches.",
            {FOR_FINE_TUNING: {"learning_rate": 1e-4}, AS_ONETRAINER: {"beta2": 0.99}},
        ),
    ),
)

PRODIGY_ADV = Declaration(
    name="Prodigy_adv",
    module="prodigy.classes",
    family="Prodigy",
    positional={
        "lr": 1.0,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        **_DECAY,
        "stochastic_rounding": True,
        "use_atan2": False,
        **_MASKS,
        **_SLOW_MOMENTUM,
        **_SUMMED_MOMENTUM,
        **_FACTORS,
        **_DISTANCE,
        "d_limiter": False,
        **_KOURKOUTAS,
    },
    keywords={**_NEWER_ADAM, **_CENTRED, **_SCALED},
    redefined=redefine(beta3=PRODIGYS_BETA3),
    clashes=(_SUMMED_MOMENTUM_OVER_ATAN2,),
    constraints=(_summed_momentum_needs_beta1,),
    entries=(
        EntrySpec(
            "PRODIGY_ADV",
            "Adam that finds its own step size. Leave the rate at 1.",
            {AS_ONETRAINER: {"beta2": 0.99}},
            {"null_means": {"beta1": 0.0, "slice_p": 1}, **SELF_TUNING},
        ),
    ),
)

LION_PRODIGY_ADV = Declaration(
    name="Lion_Prodigy_adv",
    module="prodigy.classes",
    family="Prodigy",
    positional={"lr": 1.0, **_LION, **_DISTANCE, "d_limiter": True},
    closed_betas=True,
    redefined=redefine(beta3=PRODIGYS_BETA3),
    entries=(
        EntrySpec(
            "LION_PRODIGY_ADV",
            "Lion that finds its own step size. Leave the rate at 1.",
            {AS_ONETRAINER: {"auto_kappa_p": True}},
            {"null_means": {"slice_p": 1, "d_limiter": False, "auto_kappa_p": False}, **SELF_TUNING},
        ),
    ),
)

LION_ADV = Declaration(
    name="Lion_adv",
    module="lion",
    family="Sign",
    positional={"lr": 1e-4, **_LION},
    keywords={**off("stochastic_sign", "spectral_normalization"), **_CENTRED, **_SCALED},
    closed_betas=True,
    continues=LION_FORMATS,
    entries=(
        EntrySpec(
            "LION_ADV",
            "Steps by a sign, with half of Adam's state. Wants a third to a tenth of its rate.",
            {FOR_FINE_TUNING: {"learning_rate": 3e-5}, AS_ONETRAINER: {"auto_kappa_p": True}},
            {"null_means": {"auto_kappa_p": False}},
        ),
    ),
)

SIGNSGD_ADV = Declaration(
    name="SignSGD_adv",
    module="sign_sgd",
    family="Sign",
    positional={
        "lr": 1e-4,
        "momentum": 0.9,
        **_DECAY,
        "stochastic_rounding": True,
        "orthogonal_gradient": False,
        "kappa_p": 1.0,
        "auto_kappa_p": True,
        "alpha_grad": 1.0,
        "Simplified_AdEMAMix": False,
        **_FACTORS,
    },
    keywords={
        **off("geometric_wd", "stochastic_sign", "normed_momentum", "snr_cond", "spectral_normalization"),
        **_NESTEROV,
        **_CENTRED,
        **_SCALED,
    },
    constraints=(_snr_needs_normed_momentum,),
    entries=(
        EntrySpec(
            "SIGNSGD_ADV",
            "The sign of the momentum. At momentum 0 it keeps no averages at all.",
            {FOR_FINE_TUNING: {"learning_rate": 3e-5}, AS_ONETRAINER: {"momentum": 0.95, "alpha_grad": 100.0}},
            {"null_means": {"momentum": 0.0}},
        ),
    ),
)

SINKSGD_ADV = Declaration(  # from adv_optm 2.5.16
    name="SinkSGD_adv",
    module="sink_sgd",
    family="Sign",
    positional={
        "lr": 1e-3,
        "momentum": 0.0,
        "weight_decay": 0.0,
        "sinkhorn_iterations": 5,
        **off("orthogonal_sinkhorn", "normed_momentum", "snr_cond"),
        **_NESTEROV,
        **off("geometric_wd", "cautious_wd"),
        "stochastic_rounding": True,
        "orthogonal_gradient": "disabled",
        "spectral_normalization": False,
        **_CENTRED,
        "state_precision": "auto",
        **_FACTORS,
    },
    keywords=_SCALED,
    redefined=redefine(momentum={"help": "How much of the momentum is kept at each step. 0 keeps no state."}),
    entries=(
        EntrySpec(
            "SINKSGD_ADV",
            "Balances each matrix's rows and columns. One average, or none at momentum 0.",
            {FOR_FINE_TUNING: {"learning_rate": 1e-4, "momentum": 0.9}},
        ),
    ),
)

MUON_ADV = Declaration(
    name="Muon_adv",
    module="muon.classes",
    family="Muon",
    positional={
        "lr": 1e-3,
        "beta1": 0.95,
        **_DECAY,
        "nesterov": True,
        **_NEWTON_SCHULZ,
        "rms_rescaling": True,
        **_SUMMED_MOMENTUM,
        **off("nnmf_factor", "vector_reshape"),
        "use_muon": None,
        **_LOW_RANK,
        "normuon_variant": False,
        "beta2_normuon": 0.95,
        "normuon_eps": 1e-8,
        **_MUON_TAIL,
    },
    keywords=_NEWER_MUON,
    constraints=(_muon_scales_decay_once,),
    entries=(
        EntrySpec(
            "MUON_ADV",
            "Orthogonalised momentum for hidden matrices, and AdamW for the rest.",
            {AS_ONETRAINER: {"beta1": 0.9, "normuon_variant": True}},
            {"null_means": {"normuon_variant": False, "MuonWithAuxAdam": False}},
        ),
    ),
)

ADAMUON_ADV = Declaration(
    name="AdaMuon_adv",
    module="muon.adamuon",
    family="Muon",
    positional={
        "lr": 1e-3,
        "betas": (0.95, 0.95),
        "eps": 1e-8,
        **_DECAY,
        "nesterov": False,
        "rms_rescaling": True,
        **_NEWTON_SCHULZ,
        "use_atan2": False,
        **_SUMMED_MOMENTUM,
        "normuon_variant": False,
        "use_muon": None,
        "kappa_p": 1.0,
        "auto_projection": True,
        **_LOW_RANK,
        **off("vector_reshape", "nnmf_factor"),
        **_MUON_TAIL,
    },
    keywords={**_NEWER_MUON, "factored_2nd": False},
    constraints=(_muon_scales_decay_once,),
    entries=(
        EntrySpec(
            "ADAMUON_ADV",
            "Muon with a second moment, and AdamW for the rest.",
            {AS_ONETRAINER: {"normuon_variant": True}},
            {
                "null_means": {
                    "beta1": 0.9,
                    "beta2": 0.99,
                    "nesterov": True,
                    **off("normuon_variant", "MuonWithAuxAdam"),
                }
            },
        ),
    ),
)
