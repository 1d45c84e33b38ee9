"""The job in a config of ai-toolkit."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import translate
from functools import cache, partial
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.jobs.adapters import lora_shapes
from stepforge.jobs.contents import Contents
from stepforge.jobs.job import Adapter, Average, Cast, Job, Part, Source, Swapping, Weight
from stepforge.jobs.layers import BITS, Header, Layer, Pick, Shape, every_layer, matching
from stepforge.jobs.reader import Edit, Hazard, WillStopError
from stepforge.jobs.sources import local_path, read_header
from stepforge.jobs.trainers.ai_toolkit.hazards import hazards_in
from stepforge.jobs.trainers.ai_toolkit.models import ARCHS, BESIDE_A_FILE, BFL, QUANTISERS, WAN, on_hub
from stepforge.jobs.trainers.ai_toolkit.process import IDLE_STEPS, PROCESSES, ProcessReader
from stepforge.jobs.trainers.edits import smaller_state
from stepforge.jobs.trainers.libraries import (
    in_diffusers,
    kronecker_shapes,
    quantised,
    weights_of,
)
from stepforge.jobs.trainers.values import number, text, texts, unsized, whole
from stepforge.trainer_files.common.tables import Tables, table_at

_TYPES = dict.fromkeys(("fp32", "float32", "float", "single"), "fp32") | {"bf16": "bf16", "bfloat16": "bf16"}
_TYPES |= dict.fromkeys(("fp16", "float16", "half"), "fp16")
_OFFLOADED = "layer_offloading_{}_percent"
_IN_FLIGHT = 8  # offloaded layers that its buffers hold, in the type that they are computed in
_TOKENS = matching("token_embedding$", "table")


class AiToolkitJob(ProcessReader):
    @property
    def _dtype(self) -> str:
        return _TYPES[text(self.keys("train"), "dtype", "fp32", _TYPES)]

    def job(self) -> Job:
        top, train, model = self.keys(), self.keys("train"), self.keys("model")
        self._unknown = [
            f"stepforge cannot size a job's {each}." for each in ("adapter", "decorator") if self._has(each)
        ]
        self._unknown += unsized(train, "do_paramiter_swapping")
        self._unknown += unsized(
            model, "refiner_name_or_path split_model_over_gpus te_name_or_path inference_lora_path"
        )
        self._unknown += unsized(self.keys("network"), "all_layers layer_offloading")
        self._unknown += unsized(self.keys("network", "network_kwargs"), "full_if_contains full_train_in_out")
        self._unknown += unsized(self.keys("network", "network_kwargs"), "parameter_threshold")
        if top.get("type") not in PROCESSES or self.file.processes[1:]:
            self._unknown.append(f"stepforge can size only a single process of the type {' or '.join(PROCESSES[:3])}.")
        elif self.family not in ARCHS:
            self._unknown.append(f"stepforge does not know how ai-toolkit loads a model of the arch {self.family!r}.")
        parts = [*self._denoisers(), *self._encoders(), *self._helpers()]
        if any(part.trains and (part.casts or part.swapping) for part in parts):
            self._unknown.append("stepforge cannot size a fine-tune of quantised or offloaded weights.")
        every = max(whole(train, IDLE_STEPS, 1, least=-1), 1)
        warms_up = train.get("lr_scheduler") == "constant_with_warmup"
        warmup = whole(self.keys("train", "lr_scheduler_params"), "num_warmup_steps", 1000) if warms_up else 0
        optimizer, averages = self.reading.config, self.keys("train", "ema_config").is_on("use_ema")
        if averages:  # the reading has this average as ema_decay, which would count it twice
            optimizer = OptimizerConfig.from_dict({k: v for k, v in optimizer.to_dict().items() if k != "ema_decay"})
        return Job(
            self.file.title,
            parts,
            optimizer,
            lookup=self.lookup,
            accumulation=every * whole(train, "gradient_accumulation", 1, least=1),
            average=Average(is_on_card=True) if averages else None,
            steps=whole(train, "steps", 1000) // every,
            warmup_steps=warmup // every,
            is_continued=self._is_continued,
            unknown=list(dict.fromkeys(self._unknown)),
        )

    @property
    def _is_continued(self) -> bool:
        """It resumes by itself from whatever its folder holds."""
        name = self.keys().get("name") or table_at(self.file.data, "config").get("name")
        folder = local_path(f"{text(self.keys(), 'training_folder', 'output')}/{name}", self.lookup)
        return bool(folder or self.keys("network").get("pretrained_lora_path"))

    def _source(self, part: str, elsewhere: str = "", file: str = "") -> Source:
        """A part of the model's own folder wins over one from `elsewhere`."""
        name = text(self.keys("model"), "name_or_path")
        path = local_path(name, self.lookup) if name else None
        if name and elsewhere and not (path and (path / part).is_dir() and not self.arch.file):
            return Source("model.arch", elsewhere, part)
        if name and file and not name.endswith(".safetensors"):
            name = str(path / file) if path else on_hub(name, file)
        return Source("model.name_or_path", name, part)

    def _extra(self, part: str, elsewhere: str, file: str = "") -> Source:
        keys = self.keys("model")
        beside = BESIDE_A_FILE.get(self.family, "") * text(keys, "name_or_path").endswith(".safetensors")
        extras = text(keys, "extras_name_or_path") if self.arch.offloads or keys.get("arch") == "flux_kontext" else ""
        return self._source(part, elsewhere or (extras or beside) * (not file), file)

    def _denoisers(self) -> list[Part]:
        keys, arch = self.keys("model"), self.arch
        name = text(keys, "name_or_path")
        folder, is_trained = "transformer" if arch.blocks else "unet", self._is_on("train", "train_unet")
        source = self._source(folder, file=arch.file)
        if self.family == "chroma" and (found := re.fullmatch(r"(lodestones/(Chroma(1-.*)?))(/v.*)?", name)):
            # Without a version it takes the newest from 28 on, and all have the same layers.
            file = found[2] if found[3] else f"chroma-unlocked-{(found[4] or '/v28')[1:]}"
            source = source._replace(name=on_hub(found[1], f"{file}.safetensors"))
        part = Part(
            "transformer" if arch.blocks else "UNet",
            source,
            self._dtype,
            self._casts("qtype", arch.kept) if keys.is_on("quantize") and arch.blocks else (),
            in_diffusers if arch.blocks != BFL else dict,
            swapping=self._offloading("transformer"),
        )
        if self.family != "wan22_14b":
            return [self._trained(part, folder) if is_trained else part]
        stages = {"high": part.source, "low": part.source._replace(part="transformer_2")}
        on = [stage for stage in stages if is_trained and self._is_on("model", "model_kwargs", f"train_{stage}_noise")]
        parts: list[Part] = []
        for stage in sorted(stages, key=lambda stage: stage not in on):
            each = replace(part, name=f"{stage}-noise transformer", source=stages[stage])
            if parts and keys.is_on("low_vram"):
                each = replace(each, swapping=Swapping("low_vram", lambda own: sum(each.nbytes for each in own)))
            prefix = f"transformer.transformer_{1 + (stage == 'low')}" if on[1:] else "transformer"
            parts.append(self._trained(each, prefix) if stage in on else each)
        return parts

    def _is_on(self, *path: str) -> bool:
        """A switch that is on unless the file says otherwise."""
        keys = self.keys(*path[:-1])
        return not keys.holders(path[-1]) or keys.is_on(path[-1])

    def _trained(self, part: Part, prefix: str) -> Part:
        if self._has("network"):
            return replace(part, adapters=self._adapters("lora_unet" if prefix == "unet" else prefix))
        if any(map(self._has, ("embedding", "adapter", "decorator"))):
            return part
        wanted = self._filter(self.keys("model"), lambda layer: [f"{prefix}.{layer.name}.weight"])
        frozen = ("time_embedding.",) if prefix == "unet" else ()
        return replace(part, trains=lambda layer: wanted(layer) and not layer.name.startswith(frozen))

    @staticmethod
    def _filter(keys: Tables, spellings: Callable[[Layer], Sequence[str]]) -> Pick:
        """Only the first of a layer's `spellings` is searched for the words to ignore."""
        only, ignored = texts(keys, "only_if_contains"), texts(keys, "ignore_if_contains") or ()

        def picks(layer: Layer) -> bool:
            names = spellings(layer)
            is_wanted = only is None or any(word in name for word in only for name in names)
            return is_wanted and not any(word in names[0] for word in ignored)

        return picks

    def _adapters(self, prefix: str) -> list[Adapter]:
        keys, more, blocks = self.keys("network"), self.keys("network", "network_kwargs"), self.arch.blocks
        kind, rank = text(keys, "type", "lora").casefold(), self.rank
        is_whole = kind == "lokr" and self._is_on("network", "lokr_full_rank")
        conv = 10**10 if is_whole else whole(keys, "conv")
        if kind in ("locon", "lycoris", "lorm", "fullrank"):
            self._unknown.append(f"stepforge cannot size a network of the type {kind}.")
        if prefix.startswith("lora_te"):
            inside = r"\.(self_attn|mlp)\."
        elif blocks:
            inside = blocks * self._is_on("network", "transformer_only")
        else:
            inside = r"\.attentions\." + r"|\.(resnets|downsamplers|upsamplers)\." * (
                is_whole or keys.get("conv") is not None
            )
        joint, within = "$$" if blocks else "_", matching(inside)
        wanted = self._filter(more, lambda each: [name := f"{prefix}.{each.name}", name.replace(".", joint)])
        targets = "network.network_kwargs" * bool(
            more.get("only_if_contains") is not None or more.get("ignore_if_contains")
        )

        def adapter(rank: int, is_pointwise: bool, alpha_key: str, alpha: float) -> Adapter:
            def picks(layer: Layer) -> bool:
                return (
                    within(layer)
                    and wanted(layer)
                    and len(layer.shape) in (2, 4)
                    and layer.is_pointwise == is_pointwise
                )

            if kind == "lokr":
                shapes = partial(kronecker_shapes, rank=rank, factor=whole(keys, "lokr_factor", -1, least=-1))
                return Adapter("LoKr", "fp32", picks, shapes, None if is_whole else rank, targets_key=targets)
            method, shapes = (
                ("DoRA", partial(_dora, rank=rank)) if kind == "dora" else ("LoRA", partial(lora_shapes, rank=rank))
            )
            alpha, key = (rank, "") if blocks else (number(keys, alpha_key, alpha) or rank, f"network.{alpha_key}")
            return Adapter(method, "fp32", picks, shapes, rank, alpha, key, targets)

        linear = adapter(10**10 if is_whole else rank, True, "linear_alpha", number(keys, "alpha", 1))
        has_kernels = conv and prefix == "lora_unet"
        return [linear, adapter(conv, False, "conv_alpha", conv)] if has_kernels else [linear]

    def _casts(self, key: str, kept: str = "^$", is_encoder: bool = False) -> list[Cast]:
        keys = self.keys("model")
        name = text(keys, key, "qfloat8").partition("|")[0]
        has_assistant = self.family == "zimage" and keys.get("assistant_lora_path") and not is_encoder
        name = "float8" if name == "qfloat8" and (keys.is_on("layer_offloading") or has_assistant) else name
        if name not in QUANTISERS:
            self._unknown.append(f"stepforge does not know how large weights are with model.{key} at {name!r}.")
            return []
        excluded = [] if is_encoder or self.arch.offloads else texts(self.keys("model", "quantize_kwargs"), "exclude")
        left = matching("|".join([kept, *(f"^{translate(each)}" for each in excluded or ())]))
        kinds = matching("", "linear conv" if name.startswith("q") else "linear")
        recovery = None if is_encoder else self._recovery()
        recovered = cache(lambda: {_bare(each) for each in read_header(recovery, self.lookup)} if recovery else set())

        def picks(layer: Layer) -> bool:
            if recovery:
                return layer.name.replace(".", "_") in recovered()
            return kinds(layer) and len(layer.shape) in (2, 4) and not left(layer)

        return [quantised(name, QUANTISERS[name], picks, self._dtype)]

    def _recovery(self) -> Source | None:
        """A frozen adapter that makes up for the quantisation. Only the layers that it has are quantised."""
        keys = self.keys("model")
        name = text(keys, "qtype").partition("|")[2] or text(keys, "accuracy_recovery_adapter")
        if not (name and self.arch.offloads and keys.is_on("quantize")):
            return None
        if self.arch.blocks == WAN.blocks:
            self._unknown.append("stepforge cannot size Wan with an accuracy recovery adapter.")
        return self._adapter_file("model.qtype", name)

    def _adapter_file(self, key: str, name: str) -> Source:
        is_on_hub = name.count("/") == 2 and not local_path(name, self.lookup)
        return Source(key, on_hub(*name.rsplit("/", 1)) if is_on_hub else name)

    def _offloading(self, part: str) -> Swapping | None:
        keys, key = self.keys("model"), _OFFLOADED.format(part)
        share = min(number(keys, key, 1), 1)
        if not (self.arch.offloads and (keys.is_on("layer_offloading") or keys.is_on("auto_memory")) and share):
            return None

        def saves(own: Sequence[Weight]) -> int:
            """It draws the layers at random, so this is what to expect on average."""
            moved = weights_of(own, lambda layer: layer.kind in ("linear", "conv") and len(layer.shape) in (2, 4))
            sizes = [math.prod(each.shape) * BITS[self._dtype] // 8 for each in moved if each.shape[1:]] or [0]
            return max(round(share * sum(each.nbytes for each in moved) - _IN_FLIGHT * sum(sizes) / len(sizes)), 0)

        return Swapping(f"{key}={share:g}", saves)

    def _encoders(self) -> Iterator[Part]:
        keys, train, arch = self.keys("model"), self.keys("train"), self.arch
        switch = "quantize_te" if keys.holders("quantize_te") and self.family != "sd3" else "quantize"
        dtype = self._dtype if arch.blocks else _TYPES[text(keys, "te_dtype", self._dtype, _TYPES)]
        for count in range(1, arch.encoders + 1):
            folder = "text_encoder_2" if self.family == "chroma" else f"text_encoder_{count}".removesuffix("_1")
            name, is_clip = f"text encoder {count}" if arch.encoders > 1 else "text encoder", count <= arch.clips
            is_quantised = keys.is_on(switch) and not is_clip
            casts = self._casts("qtype_te" if arch.reads_qtype_te else "qtype", is_encoder=True) if is_quantised else ()
            part = Part(name, self._extra(folder, arch.encoder), dtype, casts, partial(self._encoder, is_quantised))
            part = replace(part, is_on_card=not self.unloads, swapping=self._offloading("text_encoder"))
            is_trained = train.is_on("train_text_encoder") and (
                count > 2 or self._is_on("model", f"use_text_encoder_{count}")
            )
            if is_trained and is_clip and self._has("network"):
                part = replace(part, adapters=self._adapters(f"lora_te{count}" if arch.encoders > 1 else "lora_te"))
            elif is_trained and not (self._has("network") or self._has("embedding")):
                part = replace(part, trains=every_layer)
                self._unknown += ["stepforge cannot size a fine-tune of this model's text encoders."] * bool(
                    arch.blocks
                )
            yield self._with_tokens(part) if self._has("embedding") else part

    def _encoder(self, is_quantised: bool, header: Header) -> Header:
        """T5 ties its two tables. Qwen 3 ties its last layer to its table, until quantising gives it a copy."""
        dropped = ("encoder.embed_tokens.",) * ("shared.weight" in header)
        dropped += ("visual.", "model.visual.") * (self.family == "qwen_image")
        header = {name: each for name, each in in_diffusers(header).items() if not name.startswith(dropped)}
        if self._has("embedding"):  # it keeps a copy, to undo each step's change to the other tokens
            header |= {f"{name}_copy": each for name, each in header.items() if "token_embedding" in name}
        if is_quantised and self.arch.reads_qtype_te and "model.embed_tokens.weight" in header:
            header.setdefault("lm_head.weight", header["model.embed_tokens.weight"])
        return header

    def _with_tokens(self, part: Part) -> Part:
        """The optimizer gets the whole table of tokens."""
        tokens, rate = whole(self.keys("embedding"), "tokens", 4, least=1), self.keys("train").rate("embedding_lr")
        self._unknown += ["stepforge can size an embedding only for SD 1, SD 2 and SDXL."] * bool(self.arch.blocks)
        new = Adapter("embedding", part.dtype or "", _TOKENS, lambda layer: {"new_tokens": (tokens, layer.shape[1])})
        return replace(part, trains=_TOKENS, adapters=[*part.adapters, new], rate=rate.value if rate else None)

    def _helpers(self) -> Iterator[Part]:
        keys, arch = self.keys("model"), self.arch
        vae = self._extra("vae", arch.vae, "ae.safetensors" * bool(arch.file))
        if keys.get("vae_path") and (arch.file or arch.clips):
            vae = Source("model.vae_path", text(keys, "vae_path"), "vae")
        yield Part("VAE", vae, self._dtype, is_on_card=not all(self._cached("cache_latents", "cache_latents_to_disk")))
        if recovery := self._recovery():
            yield Part("accuracy recovery adapter", recovery, self._dtype)

    def hazards(self, job: Job) -> Iterator[Hazard]:
        return hazards_in(self, job)

    def widenings(self, job: Job) -> Sequence[Edit]:
        return [Edit({"train.dtype": "fp32"}, price="The whole model then takes twice the memory.")]

    def savings(self, job: Job, contents: Sequence[Contents]) -> Sequence[Sequence[Edit]]:
        def way(holds: object, price: str, *ladder: dict[str, Any]) -> list[Edit]:
            return [Edit(keys, price=price) for keys in ladder] if holds else []

        arch, is_frozen = self.arch, not any(part.trains for part in job.parts)
        quantises, inexact = arch.blocks and is_frozen, "Quantised weights are less exact."
        caches = not (self._has("embedding") or self.keys("train").is_on("train_text_encoder"))
        shares = [
            {"model.layer_offloading": True, f"model.{_OFFLOADED.format('transformer')}": n / 10} for n in range(1, 11)
        ]
        return [
            way(caches, "Captions are then neither shuffled nor varied.", {"train.cache_text_embeddings": True}),
            way(is_frozen and self._dtype == "fp32", "The model is then computed in bf16.", {"train.dtype": "bf16"}),
            way(self.family == "wan22_14b", "The two transformers take turns on the card.", {"model.low_vram": True}),
            smaller_state(self.file),
            way(quantises, inexact, {"model.quantize": True}),
            way(arch.blocks and caches, inexact, {"model.quantize_te": True}),
            way(quantises and arch.offloads, "Offloading layers makes a step slower.", *shares),
            way(
                quantises and not self._recovery(),
                "Weights in 4 bits are much less exact.",
                {"model.quantize": True, "model.qtype": "uint4"},
            ),
        ]


def _dora(layer: Layer, rank: int) -> dict[str, Shape]:
    if layer.kind == "conv":
        raise WillStopError(f"ai-toolkit will stop at {layer.name}, since its DoRA cannot adapt a convolution.")
    return lora_shapes(layer, rank) | {"magnitude": layer.shape[:1]}


def _bare(name: str) -> str:
    """The layer that a tensor of an adapter's file is for, with _ for each dot."""
    return re.sub(r"^(lycoris_|diffusion_model\.|transformer\.)|\.(lora|lokr)_.*", "", name).replace(".", "_")
