"""Whether a LoRA's rate, rank and alpha can give a healthy change. It is a rough fit, so only extremes are judged."""

import math
from collections.abc import Iterator
from typing import Any

from stepforge.diagnostics.change import ADAPTER_CHANGE, CHANGE_STEPS, HEALTHY_CHANGE, percent
from stepforge.errors import Problem
from stepforge.jobs.job import Job
from stepforge.jobs.reader import Edit, Hazard, JobReader

_ADAMS = ("ADAM", "ADAMW", "ADAM_8BIT", "ADAMW_8BIT", "ADAMW_ADV")
_RESCALING = ("loraplus_ratio", "trac", "spectral_normalization", "use_AdEMAMix", "Simplified_AdEMAMix")
# After CHANGE_STEPS, AdamW has changed a layer by between these multiples of rate * alpha / sqrt(rank).
_LEAST, _USUAL, _MOST = 8.5, 34, 170
_LONG_RUN = 5000  # steps, where the config gives none
_USUAL_SCALES = (1 / 16, 2)  # of alpha / rank


def hopeless_pace(reader: JobReader[Any], job: Job) -> Iterator[Hazard]:
    part, settings = job.parts[0], job.optimizer.settings()
    lora = next((each for each in part.adapters if each.method == "LoRA"), None)
    plus = reader.file.counterparts().get("loraplus_ratio")
    entry = job.optimizer.entry
    is_rescaled = any(settings.get(name) != entry.defaults.get(name) for name in _RESCALING) or (plus and plus.is_on)
    if entry.name not in _ADAMS or is_rescaled or job.is_continued:  # another alpha would rescale what it has learnt
        return
    if not (lora and lora.rank and lora.alpha and 0 < (rate := job.rate_of(part)) <= entry.plausible_rates[1]):
        return
    pace, steps = rate * lora.alpha / math.sqrt(lora.rank), job.steps or _LONG_RUN
    at_full_rate = min(CHANGE_STEPS, steps - job.warmup_steps)
    if steps >= CHANGE_STEPS and (most := _MOST * pace * steps / CHANGE_STEPS) < ADAPTER_CHANGE.least:
        harm = f"too little: by at most about {percent(most)} in {steps:,} steps"
        is_alphas = lora.alpha / lora.rank < _USUAL_SCALES[0]
    elif (least := _LEAST * pace * at_full_rate / CHANGE_STEPS) > ADAPTER_CHANGE.most:
        harm = f"too much: by about {percent(least)} or more in {at_full_rate:,} steps"
        is_alphas = lora.alpha / lora.rank > _USUAL_SCALES[1]
    else:
        return
    keys = {lora.alpha_key: lora.rank} if is_alphas and lora.alpha_key else {}
    per_rate = _USUAL * (lora.rank if keys else lora.alpha) / math.sqrt(lora.rank)
    low, high = HEALTHY_CHANGE
    better = float(f"{ADAPTER_CHANGE.usual / per_rate:.1g}")
    message = (
        f"At a rate of {rate:g}, rank {lora.rank} and alpha {lora.alpha:g}, the LoRA will change the model {harm}. "
        f"A healthy run reaches {percent(low)} to {percent(high)} in {CHANGE_STEPS} steps."
    )
    edit = Edit(keys, {} if low <= rate * per_rate <= high else {"learning_rate": better})
    yield Hazard(Problem("learning_rate", message, "Change the rate or alpha."), [edit])
