"""Rules that involve more than one option."""

from collections.abc import Mapping
from typing import Any

from stepforge.errors import ConfigError

# (kept, switched off). Those that adv_optm has are settled as it settles them.
CLASHES = (
    ("Simplified_AdEMAMix", "use_AdEMAMix"),
    ("Simplified_AdEMAMix", "grams_moment"),
    ("Simplified_AdEMAMix", "cautious_mask"),
    ("Simplified_AdEMAMix", "nesterov"),
    ("grams_moment", "cautious_mask"),
    ("adam_grams_moment", "adam_cautious_mask"),
    ("normuon_variant", "use_atan2"),
    ("spectral_normalization", "rms_rescaling"),
    ("spectral_normalization", "spectral_scaling"),
    ("spectral_scaling", "rms_rescaling"),
    ("polar_express", "accelerated_ns"),
    ("master_weights", "kahan_sum"),
)
# In AdaMuon atan2 acts after the orthogonalisation, where summed momentum does it no harm.
ELEMENTWISE_CLASHES = (*CLASHES, ("Simplified_AdEMAMix", "use_atan2"))


# These need whole columns or blocks of a tensor, where a rank has only some of its rows.
_UNSHARDABLE: dict[str, tuple[Any, ...]] = {
    "nnmf_factor": (True,),
    "factored_2nd": (True,),
    "state_precision": ("int8_sr", "factored"),
    "spectral_normalization": (True,),
    "spectral_scaling": (True,),
    "stochastic_sign": (True,),
    "orthogonal_gradient": ("iterative",),
}


def overruled(settings: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """The settings that must give way, each with its new value and the sentence that tells the user."""
    losers: dict[str, tuple[Any, str]] = {}
    for kept, lost in CLASHES if "ns_steps" in settings else ELEMENTWISE_CLASHES:
        if settings.get(kept) and settings.get(lost) and kept not in losers:
            losers.setdefault(lost, (False, f"{lost} does not work with {kept}, so {lost} is switched off."))
    for prefix in ("", "adam_"):
        name = f"{prefix}state_precision"
        if settings.get(f"{prefix}nnmf_factor") and settings.get(name, "auto") not in ("auto", "factored"):
            losers[name] = ("factored", f"{prefix}nnmf_factor is on, so {name} is factored and not {settings[name]}.")
    return losers


def check_shardable(settings: Mapping[str, Any], *, has_adapters: bool = False) -> None:
    """Kourkoutas-beta follows the lines of an adapter's tagged matrices."""
    refused = [name for name, value in settings.items() if value in _UNSHARDABLE.get(name.removeprefix("adam_"), ())]
    if settings.get("centered_wd") and settings["centered_wd_mode"] in ("int8", "int4"):
        refused.append("centered_wd_mode")
    refused += [name for name in ("kourkoutas_beta", "adam_kourkoutas_beta") if has_adapters and settings.get(name)]
    if refused:
        raise ConfigError(f"{refused[0]}={settings[refused[0]]!r} needs whole tensors, so it cannot be sharded.")


def check_wrappers(settings: Mapping[str, Any], *, schedule_free: bool) -> None:
    if settings["trac"] and settings.get("fused_back_pass"):
        raise ConfigError("trac needs all gradients at once, and fused_back_pass frees each as it comes.")
    if settings["trac"] and settings.get("ema_decay"):
        raise ConfigError("trac rewrites the weights after each step, so ema_decay would average others than those.")
    if settings["lookahead"] and settings.get("fused_back_pass") and settings.get("clip_grad_norm"):
        raise ConfigError("lookahead cannot follow a fused back pass whose steps wait for clip_grad_norm.")
    for wrapper in ("trac", "lookahead"):
        if settings[wrapper] and schedule_free and settings.get("use_schedulefree", True):
            raise ConfigError(f"{wrapper} rewrites the weights, from which a schedule-free optimizer derives its own.")


def check_together(settings: Mapping[str, Any]) -> None:
    for prefix in ("", "adam_"):
        if settings.get(f"{prefix}kourkoutas_beta"):
            highest, lowest = settings[f"{prefix}beta2"], settings[f"{prefix}beta2_min"]
            if highest <= lowest:
                raise ConfigError(
                    f"{prefix}kourkoutas_beta needs beta2 ({highest}) to be above {prefix}beta2_min ({lowest})."
                )
    if settings.get("Simplified_AdEMAMix") and settings.get("beta1") == 0 and "ns_steps" not in settings:
        raise ConfigError("Simplified_AdEMAMix needs beta1 to be above 0.")
    if settings.get("beta1_warmup") and settings["min_beta1"] is None:
        raise ConfigError("beta1_warmup needs a min_beta1 to start from.")
    if settings.get("Simplified_AdEMAMix") and settings.get("normed_momentum"):
        raise ConfigError("normed_momentum averages gradients, and Simplified_AdEMAMix sums them. Switch one off.")
    if settings.get("snr_cond") and not settings["normed_momentum"] and "sinkhorn_iterations" not in settings:
        raise ConfigError("snr_cond needs normed_momentum.")
    if settings.get("scaled_wd") and settings.get("spectral_normalization") and "ns_steps" in settings:
        raise ConfigError("Muon's spectral_normalization scales the decay too. Switch it or scaled_wd off.")
    if settings.get("warmup_init") and not settings["relative_step"]:
        raise ConfigError("warmup_init needs relative_step.")
    if "lr_bump" in settings and settings["min_lr"] > settings["max_lr"]:
        raise ConfigError(f"min_lr ({settings['min_lr']:g}) must not be above max_lr ({settings['max_lr']:g}).")
