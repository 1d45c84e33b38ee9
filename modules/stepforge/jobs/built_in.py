"""The job of a preset on a model, and what training settings such as lora_rank change in any job."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from stepforge.errors import ConfigError, nearest
from stepforge.jobs.adapters import lora_shapes
from stepforge.jobs.job import Adapter, Cast, Job, Lookup, Part, Source
from stepforge.jobs.layers import BITS, Header, Layer, Pick, every_layer, layers_of, matching
from stepforge.jobs.sources import DENOISERS, local_parts, read_header
from stepforge.options.training import TrainSettings
from stepforge.presets import Preset

_BLOCKS_LINEAR = matching(r"^(?!.*(embed|(^|[._])emb([._]|$))).*(^|\.)\d+(\.|$)", "linear")
# diffusers renames these layers of an old attention block as it loads them.
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_OLD_ATTENTION = re.compile(rf"(attentions\.\d+\.)({'|'.join(_OLD_NAMES)})\b")
_PLAIN_UNET = re.compile(r"attentions\.\d+\.to_q$")  # a UNet2DModel, which the built-in trainer takes


def job_for(preset: Preset, model: str, parts: Sequence[str] = (), frozen_bits: int | None = None) -> Job:
    """A fine-tune of the named parts or else the denoiser, unless the preset has a LoRA's rank."""
    known = local_parts(model)
    for name in parts:
        if known and name not in known:
            raise ConfigError(f"The model has no part {name!r}, only {', '.join(known)}. {nearest(name, known)}")
    names = [*dict.fromkeys(parts)] or [next((name for name in DENOISERS if name in known), "")]
    sources = [Source("", model, name) for name in names]
    whole = [Part(source.part or "model", source, converts=_with_new_names, trains=every_layer) for source in sources]
    if not preset.train_settings.lora_rank:  # a whole model is bf16 unless its file is wider
        whole = [replace(part, dtype=_usual_type(read_header(part.source, Lookup()))) for part in whole]
    return with_training(Job("stepforge", whole, preset.optimizer), preset.training, frozen_bits)


def with_model(job: Job, model: str) -> Job:
    """The job on another model. Parts that have a key of their own in the config keep their source."""
    key = job.parts[0].source.key
    parts = [
        replace(part, source=part.source._replace(name=model, revision="")) if part.source.key == key else part
        for part in job.parts
    ]
    return replace(job, parts=parts)


def with_training(job: Job, training: Mapping[str, Any], frozen_bits: int | None = None) -> Job:
    """The job with the given lora_rank, lora_targets, precision and accumulation, and these bits under a LoRA."""
    parts = [_changed(part, job.lookup, training, frozen_bits) if part.is_trained else part for part in job.parts]
    return replace(job, parts=parts, accumulation=training.get("accumulation", job.accumulation))


def _changed(part: Part, lookup: Lookup, training: Mapping[str, Any], frozen_bits: int | None) -> Part:
    old = next((adapter for adapter in part.adapters if adapter.rank), None)
    if training.get("lora_rank") == 0 and old:
        part = replace(part, adapters=(), casts=(), trains=every_layer)
    elif training.get("lora_rank") or (old and "lora_targets" in training):
        rank: int = training.get("lora_rank") or (old and old.rank) or 0
        keeps_targets = old and "lora_targets" not in training
        picks = (
            old.picks if old and keeps_targets else _targets(training, part.converts(read_header(part.source, lookup)))
        )
        lora = Adapter("LoRA", old.dtype if old else "fp32", picks, partial(lora_shapes, rank=rank), rank)
        part = replace(part, adapters=[lora], trains=None)
    if precision := training.get("precision"):
        part = replace(part, adapters=[replace(adapter, dtype=precision) for adapter in part.adapters])
        if part.trains or (precision == "bf16" and part.dtype is None and _is_wide(read_header(part.source, lookup))):
            part = replace(part, dtype=precision)
    if frozen_bits and not part.trains:
        packed = Cast(f"{frozen_bits} bits", nbytes=lambda shape: math.prod(shape) * frozen_bits // 8)
        part = replace(part, dtype="fp32" if frozen_bits == 32 else "bf16", casts=[packed] * (frozen_bits < 16))
    return part


def _targets(training: Mapping[str, Any], header: Header) -> Pick:
    layers = [layer for layer in layers_of(header) if layer.kind in ("linear", "conv")]
    settings = TrainSettings(**training)
    if "lora_targets" in training or any(_PLAIN_UNET.search(layer.name) for layer in layers):
        return partial(_is_among, {*settings.lora_layers([layer.name for layer in layers])})
    if not any(map(_BLOCKS_LINEAR, layers)):
        raise ConfigError("The model has no linear layer in a numbered block. Name some with lora_targets=.")
    return _BLOCKS_LINEAR


def _with_new_names(header: Header) -> Header:
    return {_OLD_ATTENTION.sub(lambda old: old[1] + _OLD_NAMES[old[2]], name): each for name, each in header.items()}


def _is_among(names: set[str], layer: Layer) -> bool:
    return layer.name in names


def _is_wide(header: Header) -> bool:
    wide = sum(each.size for each in header.values() if BITS.get(each.dtype, 0) >= 32)
    return 2 * wide > sum(each.size for each in header.values())


def _usual_type(header: Header) -> str:
    return "fp32" if _is_wide(header) else "bf16"
