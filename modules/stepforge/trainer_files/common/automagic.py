"""How ai-toolkit and diffusion-pipe start their Automagic."""

from typing import Any

from stepforge.interop import ai_toolkit
from stepforge.notices import warn
from stepforge.trainer_files.common.optimizer_class import OptimizerClass
from stepforge.trainer_files.common.trainer_file import RATE, Source, set_by

_HIGHEST_START, _FALLBACK = 1e-3, 1e-6

AUTOMAGIC = OptimizerClass.from_library(ai_toolkit.AUTOMAGIC)


def limit_start(rate: float, settings: dict[str, Any], sources: dict[str, Source], trainer: str) -> None:
    """Lower a starting rate that is too high, as the trainers' Automagic does. Ours would refuse it."""
    ceiling = AUTOMAGIC.entry.options["max_lr"].check(settings["max_lr"] or AUTOMAGIC.entry.defaults["max_lr"])
    start = min(_FALLBACK if rate > _HIGHEST_START else rate, ceiling)
    if start != rate:
        settings[RATE], sources[RATE] = start, set_by(trainer)
        warn(f"Automagic in {trainer} starts at {start:g}, because lr = {rate:g} is over max_lr or {_HIGHEST_START:g}.")
