"""Learning rates that do not suit the optimizer, in any part that is trained."""

from collections.abc import Iterator

from stepforge.errors import Problem
from stepforge.jobs.job import Job
from stepforge.jobs.reader import Edit, Fatal, Hazard
from stepforge.trainer_files.common.trainer_file import RATE, TrainerFile

# Their libraries raise an error for groups with different rates.
_TAKE_ONE_RATE = ("PRODIGY", "DADAPT_ADAM", "DADAPT_LION", "DADAPT_SGD")
_ADAPTERS_RATE, _MODELS_RATE = 1e-4, 1e-5


def unsuitable_rates(file: TrainerFile, job: Job) -> Iterator[Hazard]:
    resolution, rates = job.optimizer.resolution(), _rates_of(file, job)
    entry = resolution.offering
    if not entry.options[RATE].is_active(resolution.config_settings):
        return
    spared = _embeddings_rates(file) if entry.takes_pairs else set()
    low, high = entry.plausible_rates
    is_adapter = any(part.adapters for part in job.parts)
    usual = entry.defaults[RATE] if high > 1 or entry.takes_pairs else _ADAPTERS_RATE if is_adapter else _MODELS_RATE
    is_librarys = not (resolution.entry.on_core and file.runs_on_core(entry))
    must_agree = entry.name in _TAKE_ONE_RATE and is_librarys and len(set(rates)) > 1

    def suitable(rate: float) -> float:
        rate = rates[0] if must_agree else rate
        return rate if low <= rate <= high or rate in spared else usual

    if odd := [rate for rate in rates if not (low <= rate <= high or rate in spared)]:
        message = f"A learning rate of {odd[0]:g} is implausible for {entry.name}, where {usual:g} is usual."
    elif must_agree:
        listed = " and ".join(f"{rate:g}" for rate in dict.fromkeys(rates))
        message = f"The run will stop, since {entry.name} needs one rate for all parts, and gets {listed}."
    else:
        return
    yield (Hazard if odd else Fatal)(
        Problem(RATE, message, f"Set every rate to about {usual:g}."), [Edit(rates=suitable)]
    )


def _embeddings_rates(file: TrainerFile) -> set[float]:
    rates = file.rates()
    return set(rates.other_values) - {rates.effective, *rates.without_own_embeddings().other_values}


def _rates_of(file: TrainerFile, job: Job) -> list[float]:
    """The main one first. A file may also have rates for parts that it does not train."""
    rates, own = file.rates(), [part.rate for part in job.parts[1:] if part.is_trained]
    return list(filter(None, [rates.effective, *(rates.other_values if None in own else own)]))
