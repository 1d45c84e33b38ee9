"""What will go wrong in any trainer, for reasons other than memory."""

from collections.abc import Iterator
from typing import Any

from stepforge.errors import Problem, StepforgeError
from stepforge.jobs.contents import Contents
from stepforge.jobs.hub import repository_of
from stepforge.jobs.job import Job
from stepforge.jobs.reader import Edit, Fatal, Hazard, JobReader, WillStopError
from stepforge.jobs.sources import local_path
from stepforge.preflight.pace import hopeless_pace
from stepforge.preflight.rates import unsuitable_rates
from stepforge.sizing.memory import Memory

# The gap between a type's values around 0.03, the usual size of a weight. AdamW's steps are a quarter of its rate.
_GAPS = {"bf16": 2**-13, "fp16": 2**-16}
_ADAMS_STEP = 0.25
_WITHOUT_PAIRS = {"LoHa", "LoKr", "OFT", "embedding", "dylora", "networks.dylora", "networks.lora_fa"}
# By a word in the fault.
_AGAINST_FAULTS = {
    "fused": Edit(settings={"fused_back_pass": False}, price="The run then needs more memory."),
    "relative step": Edit(
        settings=dict.fromkeys(("relative_step", "warmup_init", "scale_parameter"), False),
        price="Adafactor then follows the config's rate and schedule.",
    ),
}


def hazards_of(reader: JobReader[Any], job: Job, memory: Memory | StepforgeError) -> list[Hazard]:
    return [
        *_refusals(reader),
        *reader.hazards(job),
        *([memory.hazard] if isinstance(memory, WillStopError) else []),
        *_idle_parts(job, memory if isinstance(memory, Memory) else None),
        *(_missing_files(job, memory) if isinstance(memory, Memory) else ()),
        *_optimizers_own(job),
        *unsuitable_rates(reader.file, job),
        *hopeless_pace(reader, job),
        *_lost_updates(reader, job),
        *_long_warm_up(job),
    ]


def _refusals(reader: JobReader[Any]) -> Iterator[Hazard]:
    for fault in reader.reading.faults:
        problem = Problem(None, f"{reader.file.title} will not run this file: {fault}.")
        yield Fatal(problem, [edit for word, edit in _AGAINST_FAULTS.items() if word in fault])


def _idle_parts(job: Job, memory: Memory | None) -> Iterator[Hazard]:
    if not (job.unknown or any(part.is_trained for part in job.parts)):
        yield Fatal(Problem(None, "Nothing will be trained.", "Switch on some part of the model, with a rate above 0."))
    elif memory and (part := _idle_part(memory)):
        key = next((adapter.targets_key for adapter in part.part.adapters if adapter.targets_key), "the layers' filter")
        example = next((each.name for each in part.own if len(each.shape) == 2), part.own[0].name)
        cure = f"Check that it is the right model, {key} and the type of the weights. Its names look like {example!r}."
        yield Hazard(
            Problem(None, f"The {part.part.name} will not be trained, since none of its layers is picked.", cure)
        )


def _idle_part(memory: Memory) -> Contents | None:
    """A filter that is meant for the main part may leave the others out."""
    meant = [each for each in memory.contents if each.part.is_trained]
    return meant[0] if meant and not meant[0].trained else None


def _missing_files(job: Job, memory: Memory) -> Iterator[Hazard]:
    """Of the parts that are off the card, whose headers are not needed."""
    sized = {each.part.source.name for each in memory.contents}
    for source in {part.source.name: part.source for part in job.parts if part.source.name not in sized}.values():
        if source.name and not (local_path(source.name, job.lookup) or repository_of(source)):
            message = f"There is no file or folder {source.name!r}, which {source.key} names."
            yield Fatal(Problem(source.key, message, "Correct it. A relative path starts where the trainer does."))


def _optimizers_own(job: Job) -> Iterator[Hazard]:
    resolution = job.optimizer.resolution()
    methods = {adapter.method for part in job.parts for adapter in part.adapters}
    has_no_lora = not job.unknown and methods.isdisjoint(("LoRA", "DoRA"))
    is_of_another_kind = methods - {"embedding"} and methods <= _WITHOUT_PAIRS  # even if it cannot be sized
    if resolution.entry.takes_pairs and (has_no_lora or is_of_another_kind):
        message = f"The run will stop, since {resolution.entry.name} needs a plain LoRA or DoRA, and this job has none."
        yield Fatal(Problem(None, message, "Choose another optimizer, such as ADAMW."))
    if has_no_lora and resolution.settings.get("loraplus_ratio", 1) != 1:
        problem = Problem("loraplus_ratio", "loraplus_ratio has no effect, because this job trains no LoRA or DoRA.")
        yield Hazard(problem, [Edit(settings={"loraplus_ratio": 1})])
    for problem in resolution.problems:
        if problem in resolution.objections or problem.setting in resolution.offering.above_zero:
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
