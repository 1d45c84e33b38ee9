"""The entries that run on our own core. Defaults are OneTrainer's, and adv_optm's where it shows no such setting."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from stepforge.options.arguments import ARGUMENT_NAMES, AUXILIARY, as_arguments
from stepforge.options.defaults import EXECUTION_DEFAULTS
from stepforge.registry.entry import Entry

if TYPE_CHECKING:
    from torch.optim import Optimizer

# `create_optimizer` acts on these before the factory is called.
ROUTING = {
    "MuonWithAuxAdam": True,
    "muon_hidden_layers": None,
    "muon_adam_regex": False,
    "muon_adam_lr": 1e-6,
    "muon_te1_adam_lr": None,
    "muon_te2_adam_lr": None,
}


@dataclass(frozen=True)
class CoreFactory:
    class_name: str

    def __call__(self, groups: list[dict[str, Any]], settings: dict[str, Any]) -> "Optimizer":
        arguments = {ARGUMENT_NAMES.get(key, key): value for key, value in settings.items() if key not in ROUTING}
        arguments |= {AUXILIARY + key: value for key, value in arguments.pop("muon_adam_config", {}).items()}
        optimizer: Optimizer = resolve_name(f"stepforge.optimizers:{self.class_name}")(
            groups, **as_arguments(arguments)
        )
        return optimizer


def _off(*switches: str) -> dict[str, Any]:
    return dict.fromkeys(switches, False)


EVERY = {
    "weight_decay": 0.0,
    "stochastic_rounding": True,
    **_off("cautious_wd", "orthogonal_gradient", "nnmf_factor", "vector_reshape", "compile"),
    **EXECUTION_DEFAULTS,
}
_SPIKES = {"kourkoutas_beta": False, "beta2_min": 0.9, "ema_alpha": 0.95, "tiny_spike": 1e-9, "k_warmup_steps": 0}
_KOURKOUTAS = {**_SPIKES, "k_logging": 0}
_ADAM = {
    "beta1": 0.9,
    "beta2": 0.99,
    "eps": 1e-8,
    "beta3_ema": 0.9999,
    "alpha": 5.0,
    **_off("use_atan2", "cautious_mask", "grams_moment", "use_AdEMAMix"),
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
DISTANCE = {
    "learning_rate": 1.0,
    "beta3": None,
    "d0": 1e-6,
    "d_coef": 1.0,
    "growth_rate": math.inf,
    "slice_p": 11,
    "prodigy_steps": 0,
    **_off("safeguard_warmup", "d_limiter", "fsdp_in_use"),
}
AUXILIARY_ADAM: Mapping[str, Any] = MappingProxyType(
    {
        **_ADAM,
        **_SPIKES,
        "weight_decay": 0.0,
        "use_bias_correction": True,
        **_off("orthogonal_gradient", "nnmf_factor"),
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
    **_off("accelerated_ns", "low_rank_ortho", "approx_mars", "spectral_normalization"),
    **_SIMPLIFIED,
    **ROUTING,
}
SELF_TUNING: dict[str, Any] = {"learning_rate_free": True, "plausible_rates": (0.01, 10.0)}


def core_entry(
    name: str, class_name: str, family: str, summary: str, defaults: Mapping[str, Any], **rest: Any
) -> Entry:
    return Entry(name, family, summary, CoreFactory(class_name), {**EVERY, **defaults}, **rest)


ENTRIES = (
    core_entry(
        "ADAMW_ADV",
        "AdamW_adv",
        "Adam",
        "AdamW with every extra. The safe first choice.",
        {"learning_rate": 1e-4, **_ADAM, "use_bias_correction": True, **_KOURKOUTAS},
        null_means={"beta1": 0.0},
    ),
    core_entry(
        "ADOPT_ADV",
        "Adopt_adv",
        "Adam",
        "Normalises before it averages, so it converges at any beta 2.",
        {"learning_rate": 1e-4, **_ADAM, "beta2": 0.9999, "eps": 1e-6, "use_atan2": True, **_SIMPLIFIED, **_KOURKOUTAS},
        null_means={"beta1": 0.0, "use_atan2": False},
    ),
    core_entry(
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
    core_entry(
        "PRODIGY_ADV",
        "Prodigy_adv",
        "Prodigy",
        "Adam that finds its own step size. Leave the rate at 1.",
        {**_ADAM, **_SIMPLIFIED, **_KOURKOUTAS, **DISTANCE},
        null_means={"beta1": 0.0, "slice_p": 1},
        **SELF_TUNING,
    ),
    core_entry(
        "LION_PRODIGY_ADV",
        "Lion_Prodigy_adv",
        "Prodigy",
        "Lion that finds its own step size. Leave the rate at 1.",
        {**_LION, **DISTANCE, "d_limiter": True},
        null_means={"slice_p": 1, "d_limiter": False, "auto_kappa_p": False},
        closed_betas=True,
        **SELF_TUNING,
    ),
    core_entry(
        "LION_ADV",
        "Lion_adv",
        "Sign",
        "Steps by a sign, with half of Adam's state. Wants a third to a tenth of its rate.",
        {"learning_rate": 3e-5, **_LION},
        null_means={"auto_kappa_p": False},
        closed_betas=True,
    ),
    core_entry(
        "SIGNSGD_ADV",
        "SignSGD_adv",
        "Sign",
        "The sign of the momentum. At momentum 0 it keeps no averages at all.",
        {"learning_rate": 3e-5, "momentum": 0.95, "kappa_p": 1.0, "auto_kappa_p": True, **_SIMPLIFIED},
        null_means={"momentum": 0.0},
    ),
    core_entry(
        "MUON_ADV",
        "Muon_adv",
        "Muon",
        "Orthogonalised momentum for hidden matrices, and AdamW for the rest.",
        {**_MUON, "beta1": 0.9, "nesterov": True, "beta2_normuon": 0.95, "normuon_eps": 1e-8},
        null_means={"normuon_variant": False, "MuonWithAuxAdam": False},
    ),
    core_entry(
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
            **_off("nesterov", "use_atan2"),
        },
        null_means={"beta1": 0.9, "beta2": 0.99, "nesterov": True, "normuon_variant": False, "MuonWithAuxAdam": False},
    ),
)
