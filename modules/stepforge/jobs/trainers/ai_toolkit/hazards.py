"""What will go wrong in a job of ai-toolkit, for reasons that are its own."""

from collections.abc import Iterator

from stepforge.errors import Problem
from stepforge.jobs.job import Job
from stepforge.jobs.reader import Edit, Fatal, Hazard
from stepforge.jobs.trainers.ai_toolkit.models import ARCHS
from stepforge.jobs.trainers.ai_toolkit.process import IDLE_STEPS, PROCESSES, ProcessReader
from stepforge.jobs.trainers.ai_toolkit.validation import obstacles
from stepforge.jobs.trainers.edits import Stop, stopping
from stepforge.jobs.trainers.values import number, whole


def hazards_in(reader: ProcessReader, job: Job) -> Iterator[Hazard]:
    if reader.reading.config.settings()["keep_best"]:
        yield from map(Fatal, obstacles(reader.file.processes[0], reader.lookup))
    if reader.keys().get("type") in PROCESSES:
        yield from _in_training(reader, job)


def _in_training(reader: ProcessReader, job: Job) -> Iterator[Hazard]:
    train, model, network, arch = reader.keys("train"), reader.keys("model"), reader.keys("network"), reader.arch
    every, key = whole(train, IDLE_STEPS, 1, least=-1), f"train.{IDLE_STEPS}"
    is_twice = every != 1 and whole(train, "gradient_accumulation") > 1
    if every > 1 and not is_twice:
        said = f"With {key}, ai-toolkit throws away the gradients of all but the last of every {every} batches."
        cure = {key: 1, "train.gradient_accumulation": every, "train.steps": max(job.steps or 0, 1)}
        price = f"Each step then counts {every} batches, also for save_every, sample_every and a warm-up."
        yield Hazard(Problem(key, said), [Edit(cure, price=price)])
    encoder, unload = "train.train_text_encoder", "train.unload_text_encoder"
    is_edit = model.get("arch") == "qwen_image_edit" and train.is_on("unload_text_encoder")
    stops: list[Stop] = [
        (is_twice, key, "refuses that beside gradient_accumulation", {key: 1}),
        (reader.unloads and train.is_on("train_text_encoder"), encoder, "cannot also unload or cache it", {}),
        (is_edit, unload, "can only cache with this model", {unload: False, "train.cache_text_embeddings": True}),
    ]
    yield from stopping(reader.file.title, stops)
    if reader.family not in ARCHS:
        return
    key = "linear_alpha" if network.get("linear_alpha") is not None else "alpha"
    is_lora = any(each.method != "LoKr" for each in job.parts[0].adapters)
    if arch.blocks and is_lora and number(network, key, 0) not in (0, reader.rank):
        said = f"ai-toolkit ignores network.{key} for this model, and takes the rank, {reader.rank}, for alpha."
        yield Hazard(Problem(f"network.{key}", said), [Edit({f"network.{key}": reader.rank})])
    for key, acts in (("quantize", arch.blocks), ("layer_offloading", arch.offloads)):
        if model.is_on(key) and not acts:
            said = f"model.{key} saves no memory with this model, since ai-toolkit does not apply it."
            yield Hazard(Problem(f"model.{key}", said), [Edit({f"model.{key}": False})])
