"""The Automagic of ai-toolkit, which diffusion-pipe has too."""

from typing import Any

from stepforge.hosts.common.optimizer_class import OptimizerClass, taking
from stepforge.hosts.common.trainer_file import RATE
from stepforge.notices import warn

_HIGHEST_START, _FALLBACK = 1e-3, 1e-6

AUTOMAGIC = OptimizerClass(
    **taking("AUTOMAGIC", "min_lr max_lr lr_bump eps clip_threshold beta2 weight_decay"),
    defaults={"stochastic_rounding": True},
    usual={"do_paramiter_swapping": False, "paramiter_swapping_factor": 0.1},
    unused=("eps2",),
    rate=1e-6,
    remark="It keeps the rates in 127 steps of each tensor's highest, so they stray from ours over a long run.",
)


def limit_start(rate: float, settings: dict[str, Any], sources: dict[str, str], trainer: str) -> None:
    """Their class replaces a start that is too high, where ours would refuse it."""
    ceiling = AUTOMAGIC.entry.options["max_lr"].check(settings["max_lr"] or AUTOMAGIC.entry.defaults["max_lr"])
    start = min(_FALLBACK if rate > _HIGHEST_START else rate, ceiling)
    if start != rate:
        settings[RATE], sources[RATE] = start, f"set by {trainer}"
        warn(f"Automagic in {trainer} starts at {start:g}, because lr = {rate:g} is over max_lr or {_HIGHEST_START:g}.")
