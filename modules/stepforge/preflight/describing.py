"""A job and its memory, in words."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from stepforge.errors import StepforgeError
from stepforge.jobs.contents import Contents
from stepforge.jobs.job import Adapter, Job, Part
from stepforge.jobs.sources import read_header
from stepforge.sizing.memory import Memory
from stepforge.trainer_files.common.trainer_file import Reading
from stepforge.utils.tables import amount


def about_job(job: Job, reading: Reading, memory: Memory | None) -> list[str]:
    """A line for the model, each part, the optimizer and the length."""
    known = {each.part.name: each for each in memory.contents} if memory else {}
    settings, entry = job.optimizer.settings(), job.optimizer.entry
    rates = dict.fromkeys(f"{job.rate_of(part):g}" for part in job.parts if part.is_trained)
    has_rate = rates and entry.options["learning_rate"].is_active(settings)
    lines = [f"{job.trainer} will train {job.parts[0].source.name or 'a model that the config does not name'}."]
    lines += [f"{part.name}: {_about_part(part, known.get(part.name))}." for part in job.parts]
    lines += [
        f"Optimizer: {entry.name}" + f", at a rate of {' and '.join(rates)}" * bool(has_rate) + f". {reading.runner}"
    ]
    length = [
        f"{job.steps:,} steps" if job.steps else f"{job.epochs:,} epochs" if job.epochs else "",
        f"a warm-up of {job.warmup_steps:,} steps" * bool(job.warmup_steps),
        f"{job.accumulation} batches a step" * (job.accumulation > 1),
        f"an EMA {'on the card' if job.average.is_on_card else 'in RAM'}" if job.average else "",
    ]
    lines += [f"Run: {', '.join(filter(None, length))}."] * any(length)
    return lines + ([_about_best(settings)] if settings["keep_best"] else [])


def about_memory(memory: Memory) -> str:
    size = memory.footprint
    state = "not known" if size.state is None else amount(size.state + size.buffers)
    shares = f"weights {amount(size.weights)}, gradients {amount(size.gradients)}, optimizer state {state}"
    return (
        f"Memory: {'at least ' * (size.state is None)}{amount(size.at_least)} without activations: {shares}"
        + f", EMA {amount(size.average)}" * bool(size.average)
        + f". Another {amount(size.offloaded)} stays in RAM" * bool(size.offloaded)
        + f". keep_best takes up to {amount(size.best)} of RAM, and no VRAM" * bool(size.best)
        + "."
    )


def about_model(job: Job) -> list[str]:
    """A line on the main part's file, for a job that cannot be sized although its header can be read."""
    try:
        header = read_header(job.parts[0].source, job.lookup) if job.unknown else {}
    except StepforgeError:
        return []
    count, size = sum(each.size for each in header.values()), sum(each.nbytes for each in header.values())
    return [f"The model itself has {count:,} weights, which take {amount(size)} as they are stored."] * bool(header)


def method_of(contents: Contents) -> str:
    """What is trained in the part, such as "rank-16 LoRA on 722 layers, fp32"."""
    part = contents.part
    own = Counter(weight.dtype for weight in contents.own if weight.is_trained)
    methods = (
        [f"{'full' if own.total() == len(contents.own) else 'some layers'}, {own.most_common()[0][0]}"] if own else []
    )
    for adapter, layers in zip(part.adapters, contents.adapted, strict=True):
        where = f" on {len(layers):,} layer{'s' * (len(layers) != 1)}" * (adapter.method != "embedding")
        methods.append(f"{_name_of(adapter)}{where}, {adapter.dtype}")
    return " and ".join(methods)


def _about_best(settings: Mapping[str, Any]) -> str:
    scored = "average of the weights" if settings["keep_best_decay"] else "weights"
    patience = settings["patience"]
    ending = f" The run ends after {patience:,} score{'s' * (patience != 1)} without a new best." * bool(patience)
    saves = f"keep_best: saves the {scored} with the lowest loss on the held-out images, beside the last ones."
    return f"{saves}{ending} Those images are checked here only if the files that list them can be read."


def _about_part(part: Part, contents: Contents | None) -> str:
    if not part.is_on_card:
        return "frozen, and off the card during the steps" + f". {part.source.key} is not set" * (not part.source.name)
    if contents is None:
        methods = ["fine-tuned"] * (part.trains is not None) + [_name_of(each) for each in part.adapters]
        types = [cast.dtype for cast in part.casts if cast.nbytes] or [part.dtype or "its stored type"]
        words = [f"{' and '.join(methods) or 'frozen'}, with the model in {types[-1]}"]
    else:
        shares = Counter[str]()
        for weight in contents.own:
            shares[weight.dtype] += math.prod(weight.shape)
        trained = sum(math.prod(weight.shape) for weight in contents.trained)
        held = f"{shares.total():,} weights in {shares.most_common()[0][0]}"
        words = [held, f"trains {trained:,}: {method_of(contents)}" if trained else "frozen"]
    words += [f"alpha {each.alpha:g}" for each in part.adapters[:1] if each.alpha is not None]
    return "; ".join([*words, *([part.swapping.words] if part.swapping else [])])


def _name_of(adapter: Adapter) -> str:
    return f"rank-{adapter.rank} {adapter.method}" if adapter.rank else adapter.method
