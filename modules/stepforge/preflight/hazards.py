"""What will go wrong in any trainer, for reasons other than memory."""

from collections.abc import Iterator
from typing import Any

from stepforge.errors import Problem, StepforgeError
from stepforge.jobs.job import Job
from stepforge.jobs.reader import Edit, Hazard, JobReader, WillStopError
from stepforge.preflight.pace import hopeless_pace
from stepforge.sizing.memory import Memory

_RATE = "learning_rate"
# The gap between a type's values around 0.03, the usual size of a weight. AdamW's steps are a quarter of its rate.
_GAPS = {"bf16": 2**-13, "fp16": 2**-16}
_ADAMS_STEP = 0.25


def hazards_of(reader: JobReader[Any], job: Job, memory: Memory | StepforgeError) -> list[Hazard]:
    return [
        *_refusals(reader),
        *reader.hazards(job),
        *([memory.hazard] if isinstance(memory, WillStopError) else []),
        *_idle_parts(job, memory if isinstance(memory, Memory) else None),
        *_optimizers_own(job),
        *hopeless_pace(reader, job),
        *_lost_updates(reader, job),
        *_long_warm_up(job),
    ]


def _refusals(reader: JobReader[Any]) -> Iterator[Hazard]:
    for fault in reader.reading.faults:
        problem = Problem(None, f"{reader.file.title} will not run this file: {fault}.")
        yield Hazard(problem, [Edit(settings={"fused_back_pass": False})] if "fused" in fault else [])


def _idle_parts(job: Job, memory: Memory | None) -> Iterator[Hazard]:
    if not (job.unknown or any(part.is_trained for part in job.parts)):
        yield Hazard(Problem(None, "Nothing will be trained.", "Switch on the training of some part of the model."))
    elif memory and not memory.trained and not memory.absent:
        part = next(part for part in memory.contents if part.part.is_trained)
        key = next((adapter.targets_key for adapter in part.part.adapters if adapter.targets_key), "the layers' filter")
        example = next((each.name for each in part.own if len(each.shape) == 2), part.own[0].name)
        cure = f"Check {key} and the type of the weights. The model's names look like {example!r}."
        yield Hazard(Problem(None, f"Nothing will be trained, since no layer of the {part.part.name} is picked.", cure))


def _optimizers_own(job: Job) -> Iterator[Hazard]:
    resolution = job.optimizer.resolution()
    entry = resolution.offering
    methods = {adapter.method for part in job.parts for adapter in part.adapters}
    if resolution.settings.get("loraplus_ratio", 1) != 1 and not job.unknown and methods.isdisjoint(("LoRA", "DoRA")):
        problem = Problem("loraplus_ratio", "loraplus_ratio has no effect, because this job trains no LoRA or DoRA.")
        yield Hazard(problem, [Edit(settings={"loraplus_ratio": 1})])
    for problem in resolution.problems:
        if problem.setting == _RATE:
            rate = entry.defaults[_RATE] if entry.plausible_rates[1] > 1 else 1e-4 if methods else 1e-5
            yield Hazard(problem, [Edit(settings={_RATE: rate})])
        elif problem in resolution.objections or problem.setting in entry.above_zero:
            yield Hazard(problem)


def _lost_updates(reader: JobReader[Any], job: Job) -> Iterator[Hazard]:
    if reader.reading.keeps_small_updates or job.optimizer.entry.learning_rate_free:
        return
    for part in job.parts:
        rate = job.rate_of(part)
        types = [part.dtype] * (part.trains is not None) + [each.dtype for each in part.adapters]
        if short := [each for each in types if 0 < _ADAMS_STEP * rate < _GAPS.get(each or "", 0) / 2]:
            message = (
                f"The {part.name} is trained in {short[0]} and rounded to the nearest value, so much of each update at "
                f"a rate of {rate:g} is too small to change its weights, and is lost."
            )
            problem = Problem(None, message, "Train fp32 weights, or use an optimizer with stochastic rounding.")
            wider, rounded = reader.widenings(job), Edit(settings={"stochastic_rounding": True})
            yield Hazard(problem, [rounded, *wider] if part.trains else [*wider, rounded])  # an adapter is small
            return


def _long_warm_up(job: Job) -> Iterator[Hazard]:
    if job.steps and job.warmup_steps > job.steps:
        message = f"The warm-up takes {job.warmup_steps:,} steps, and the run ends after {job.steps:,}."
        yield Hazard(Problem(None, message, "Shorten the warm-up to about a tenth of the run."))
