"""The rules between options that hold for every optimizer that has those options.

A rule of one algorithm goes in the `clashes` or `constraints` of its declaration.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stepforge.errors import ConfigError, Problem
from stepforge.options.auxiliary import AUXILIARY
from stepforge.options.best import interval_problem

# Two switches that cannot both be on. The first is kept, and the second is switched off with a warning.
Clash = tuple[str, str]
# Takes an optimizer's settings, and returns a problem if they break the rule.
Constraint = Callable[[Mapping[str, Any]], Problem | None]

# Where adv_optm has both switches, the one that it keeps is kept.
_CLASHES: tuple[Clash, ...] = (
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


def overruled(settings: Mapping[str, Any], own_clashes: Iterable[Clash]) -> dict[str, tuple[Any, str]]:
    """The settings that must give way to another, each with its new value and a sentence that tells the user."""
    losers: dict[str, tuple[Any, str]] = {}
    for kept, lost in (*_CLASHES, *own_clashes):
        if settings.get(kept) and settings.get(lost) and kept not in losers:
            losers.setdefault(lost, (False, f"{lost} does not work with {kept}, so {lost} is switched off."))
    for prefix in ("", AUXILIARY):
        name = f"{prefix}state_precision"
        if settings.get(f"{prefix}nnmf_factor") and settings.get(name, "auto") not in ("auto", "factored"):
            losers[name] = ("factored", f"{prefix}nnmf_factor is on, so {name} is factored and not {settings[name]}.")
    return losers


def check_together(settings: Mapping[str, Any], own_constraints: Iterable[Constraint]) -> None:
    """Raise `ConfigError` for the first rule that the settings break. The shared rules come before the algorithm's."""
    _raise_first([interval_problem(settings), *_shared_problems(settings)])
    _raise_first(constraint(settings) for constraint in own_constraints)


def check_wrappers(settings: Mapping[str, Any], *, schedule_free: bool) -> None:
    """Raise `ConfigError` if TRAC or Lookahead is on and cannot wrap an optimizer with these settings."""
    _raise_first(_wrapper_problems(settings, schedule_free))


def check_shardable(settings: Mapping[str, Any]) -> None:
    """Raise `ConfigError` for a setting that cannot work on sharded tensors."""
    if settings.get("centered_wd") and (mode := settings["centered_wd_mode"]) in ("int8", "int4"):
        message = f"centered_wd_mode={mode!r} keeps blocks that cross the rows of sharded tensors."
        raise ConfigError(Problem("centered_wd_mode", message, "Set it to float8 or full."))


def _raise_first(problems: Iterable[Problem | None]) -> None:
    for problem in problems:
        if problem:
            raise ConfigError(problem)


def _shared_problems(settings: Mapping[str, Any]) -> Iterator[Problem]:
    for prefix in ("", AUXILIARY):
        if settings.get(switch := f"{prefix}kourkoutas_beta"):
            highest, lowest = settings[f"{prefix}beta2"], settings[f"{prefix}beta2_min"]
            if highest <= lowest:
                yield Problem(switch, f"{switch} needs beta2 ({highest}) to be above {prefix}beta2_min ({lowest}).")
    if settings.get("beta1_warmup") and settings["min_beta1"] is None:
        yield Problem("beta1_warmup", "beta1_warmup needs a min_beta1 to start from.")
    if settings.get("Simplified_AdEMAMix") and settings.get("normed_momentum"):
        message = "normed_momentum averages gradients, and Simplified_AdEMAMix sums them."
        yield Problem("normed_momentum", message, "Switch one off.")
    if settings.get("warmup_init") and not settings["relative_step"]:
        yield Problem("warmup_init", "warmup_init needs relative_step.")


def _wrapper_problems(settings: Mapping[str, Any], schedule_free: bool) -> Iterator[Problem]:
    if settings["trac"] and settings.get("fused_back_pass"):
        yield Problem("trac", "trac needs all gradients at once, and fused_back_pass frees each as it comes.")
    if settings["trac"] and settings.get("ema_decay"):
        message = "trac rewrites the weights after each step, so ema_decay would average others than those."
        yield Problem("trac", message)
    if settings["lookahead"] and settings.get("fused_back_pass") and settings.get("clip_grad_norm"):
        yield Problem("lookahead", "lookahead cannot follow a fused back pass whose steps wait for clip_grad_norm.")
    for name in ("trac", "lookahead"):
        if settings[name] and schedule_free and settings.get("use_schedulefree", True):
            yield Problem(name, f"{name} rewrites the weights, from which a schedule-free optimizer derives its own.")
