"""The job of one of sd-scripts' scripts (commit 48d368f and v0.11.1)."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from stepforge.jobs.contents import Contents, blocks_of
from stepforge.jobs.job import Adapter, Cast, Job, Part, Source, Weight
from stepforge.jobs.layers import Pick, every_layer, matching
from stepforge.jobs.reader import Edit, Fatal, Hazard
from stepforge.jobs.trainers.kohya import weights
from stepforge.jobs.trainers.kohya.arguments import CACHE_TEXT
from stepforge.jobs.trainers.kohya.datasets import CACHE_LATENTS, INPAINTING, Datasets
from stepforge.jobs.trainers.kohya.models import (
    ANIMA_RATES,
    BLOCKWISE,
    FP8,
    FULL,
    GROUPS,
    MODELS,
    STREAMS,
    TELLING_KEYS,
    TO_DISK,
    Model,
)
from stepforge.jobs.trainers.kohya.networks import KOHYAS_LYCORIS, Network
from stepforge.jobs.trainers.kohya.reader import BF16_PRICE, FP8_PRICE, SWAP, KohyaReader, stops
from stepforge.jobs.trainers.kohya.validation import no_validation, validation_hazards
from stepforge.jobs.trainers.kohya.weights import Blocks
from stepforge.jobs.trainers.values import as_number
from stepforge.trainer_files.kohya.names import FUSED

_MODEL = "pretrained_model_name_or_path"
_LECO = "(sdxl_)?train_leco"
_STEPS = """time_embedding add_embedding conv_in down_blocks mid_block up_blocks conv_norm_out conv_out resnets
attentions norm proj_in transformer_blocks proj_out attn1 ff attn2 norm1 conv1 time_emb_proj norm2 conv2 to_q
to_k to_v weight"""
_SDXL_ORDER = {step: place for place, step in enumerate(_STEPS.split())}


def _all_but(*patterns: str) -> Pick:
    return lambda layer: not any(re.search(pattern, layer.name) for pattern in patterns)


class SdScriptsReader(KohyaReader):
    @property
    def _named(self) -> str:
        """The script that the file names, if it is one of those that are known here."""
        model = f"({'|'.join(MODELS)})_"
        known = f"({model})?train_(network|textual_inversion)|{model}train|train_db|fine_tune|{_LECO}"
        return self.arguments.script if re.fullmatch(known, self.arguments.script) else ""

    @property
    def _is_foreign(self) -> bool:
        """Whether the script is another, such as a ControlNet's or a fork's."""
        keys = ("cond_emb_dim", "controlnet_model_name_or_path", "lllite_target_layers", "lllite_cond_dim")
        return self._named != self.arguments.script or any(map(self.arguments.get, keys))

    @property
    def _is_leco(self) -> bool:
        """Those scripts keep only the U-Net and its network on the card, and the network in fp32."""
        return bool(re.fullmatch(_LECO, self._named)) if self.arguments.script else self.file.is_leco

    @cached_property
    def family(self) -> str:
        """The model, as the script's name, the keys or the header shows it. Empty if nothing does."""
        arguments = self.arguments
        if script := self._named:
            return next((name for name in MODELS if script.startswith(f"{name}_")), "sd")
        module = arguments.text("network_module").removeprefix("networks.lora_")
        told = next((name for key, name in TELLING_KEYS.items() if arguments.get(key)), module * (module in MODELS))
        return told or self.told_by_header(self._source(_MODEL, "unet"), {n: each.sign for n, each in MODELS.items()})

    @cached_property
    def kind(self) -> str:
        """The end of the script's name. Empty for a fine-tune."""
        arguments = self.arguments
        if self._is_leco:
            return "network"
        if script := self._named:
            return next((kind for kind in ("network", "textual_inversion") if kind in script), "")
        if any(arguments.get(key) for key in ("network_module", "network_dim", "unet_lr")):
            return "network"
        return "textual_inversion" * bool(arguments.get("token_string"))

    @cached_property
    def script(self) -> str:
        get = self.arguments.get
        if self._named or not self.family:
            return self._named
        if self.family != "sd" or self.kind:
            return f"{self.family}_train_{'leco' if self._is_leco else self.kind}".removeprefix("sd_").rstrip("_")
        if get("in_json") or get("train_text_encoder") is not None:
            return "fine_tune"
        its_own = ("train_data_dir", "reg_data_dir", "prior_loss_weight", "stop_text_encoder_training")
        return "train_db" * any(get(key) is not None for key in its_own)

    @cached_property
    def _model(self) -> Model:
        return MODELS[self.family or "sd"]

    @cached_property
    def takes(self) -> list[str]:
        if self._is_leco:
            return []
        return {"network": self._model.networks_take, "": self._model.fine_tunes_take}.get(self.kind, FULL).split()

    @property
    def blocks(self) -> Blocks | None:
        return self._model.blocks

    @cached_property
    def _network(self) -> Network:
        default = "networks.lora" * self._is_leco
        return Network(self.arguments, self._model.targets, self.family, self.trained_type, default)

    @property
    def counts_epochs(self) -> bool:
        return not self._is_leco

    @cached_property
    def _datasets(self) -> Datasets:
        return Datasets(self.arguments, self.lookup)

    @property
    def _caches_text(self) -> bool:
        keys = (CACHE_TEXT, TO_DISK, *["use_t5xxl_cache_only"] * (self.script == "sd3_train"))
        return CACHE_TEXT in self.takes and any(map(self.arguments.is_on, keys))

    @property
    def _swapped(self) -> int:
        arguments = self.arguments
        older = {"flux_train_network": 18 * arguments.is_on("split_mode")}
        older["flux_train"] = arguments.whole("double_blocks_to_swap") + arguments.whole("single_blocks_to_swap") // 2
        return arguments.whole(SWAP, older.get(self.script, 0)) if SWAP in self.takes else 0

    def job(self) -> Job:
        keys = enumerate(self._model.encoders.split())
        is_chroma = self.family == "flux" and self.arguments.get("model_type") == "chroma"
        encoders = [self._encoder(at, key) for at, key in keys if not (is_chroma and key == "clip_l")]
        others = [] if self._is_leco else [*encoders, self._vae()]
        return self.job_of([self._denoiser(), *others], list(self._unknown()))

    def _unknown(self) -> Iterator[str]:
        arguments = self.arguments
        if self._is_foreign:
            yield f"stepforge cannot size a run of {arguments.script or 'a ControlNet'}."
        elif not self.family:
            yield self.why_untold(self._source(_MODEL, "unet"))
        elif not self.script:
            yield (
                "The config does not show whether it is for train_db.py, which trains the text encoder, or for "
                "fine_tune.py, which does not. Check the script that runs it, or add train_text_encoder."
            )
        yield from (
            f"stepforge cannot size a run with {key}."
            for key in ("deepspeed", "num_last_block_to_freeze")
            if arguments.is_on(key)
        )
        if self.kind == "network" and not self._network.module:
            yield "The config has a network's keys, but no network_module."
        elif self.kind == "network" and self.family:
            others = "networks.oft " * self._network.is_unet + KOHYAS_LYCORIS * (self.family in ("sdxl", "anima"))
            yield from self._network.unknown(others)

    def _source(self, key: str, part: str) -> Source:
        """Only a pipeline of SD 1 to 3 holds its other parts."""
        if key == _MODEL or not (self.arguments.get(key) or self.family not in ("", "sd", "sdxl", "sd3")):
            return Source(_MODEL, self.arguments.text(_MODEL), part)
        return Source(key, self.arguments.text(key))

    def _denoiser(self) -> Part:
        arguments, model = self.arguments, self._model
        name = "transformer" if model.blocks else "unet"
        part = partial(
            Part,
            name,
            self._source(_MODEL, name),
            swapping=model.blocks.swapping(self._swapped) if model.blocks else None,
        )
        converts = model.converts
        if self.kind == "network":
            rate = arguments.real("learning_rate" if arguments.get("unet_lr") is None else "unet_lr")
            is_trained = not arguments.is_on("network_train_text_encoder_only") and rate != 0
            adapters = self._network.on_denoiser() if is_trained else []
            if self.is_on("fp8_scaled"):
                casts = [weights.scaled_fp8(rf"{STREAMS}(?!.*(norm|_emb))")]
                return part(None, casts, weights.unquantised, adapters=adapters)
            return part("fp8" if any(map(self.is_on, FP8.split())) else self.mixed, (), converts, adapters=adapters)
        if self.kind or (arguments.real("learning_rate") == 0 and self.family in ("sdxl", "sd3", "anima")):
            return part(self.mixed, (), converts)
        # Some scripts never widen what they have loaded.
        loaded = {"flux": self.mixed, "lumina": self.mixed, "sd3": None}.get(self.family, "fp32")
        frozen = [regex for key, regex in ANIMA_RATES.items() if self.family == "anima" and arguments.real(key) == 0]
        dtype = loaded if self.trained_type == "fp32" else self.trained_type
        return part(dtype, (), converts, _all_but(*frozen, "^pos_embed$"))

    def _encoder(self, at: int, key: str) -> Part:
        arguments, is_t5 = self.arguments, key == "t5xxl"
        name = f"text_encoder_{at + 1}".removesuffix("_1")
        converts = partial(weights.as_text_encoder, is_sd=self.family == "sd")
        part = partial(Part, name if key == "-" else key, self._source(key, name), converts=converts)
        if self.family == "hunyuan_image":
            casts = [Cast("fp8", matching("", "linear"))] * (arguments.is_on("fp8_vl") and not at)
            return part(
                "fp16" if at else "bf16",
                casts,
                is_on_card=not (self._caches_text or arguments.is_on("text_encoder_cpu")),
            )
        if self.kind == "network":
            given = arguments.get("text_encoder_lr")
            rates = [
                as_number(each, "text_encoder_lr")
                for each in (given if isinstance(given, list) else [given])
                if each is not None
            ]
            is_first = self.family == "sdxl" or self._network.is_lycoris
            rate = rates[0 if is_first else min(at, len(rates) - 1)] if rates else self.file.rates().base.value
            is_used = not arguments.is_on("network_train_unet_only")
            adapters = self._network.on_text(key) if is_used and rate else []
            narrowed = matching("", "linear" if is_t5 else "linear conv other")
            casts = [Cast("fp8", narrowed)] * (self.is_on("fp8_base") and not self.is_on("fp8_base_unet"))
            stays = bool(adapters) or not self._caches_text or (is_used and not is_t5)
            return part(self.mixed, casts, adapters=adapters, rate=rate, is_on_card=stays)
        if self.kind:  # the optimizer gets a longer copy of the whole table, in place of the old one
            table, count = matching("token_embedding", "table"), arguments.whole("num_vectors_per_token", 1, least=1)
            longer = Adapter(
                "embedding",
                self.trained_type,
                table,
                lambda layer: {"weight": (layer.shape[0] + count, layer.shape[1])},
            )
            return part(self.trained_type, [Cast(self.trained_type, table, lambda shape: 0)], adapters=[longer])
        own = arguments.real("learning_rate_te" if self.family == "sd" else f"learning_rate_te{at + 1}")
        is_trained = arguments.is_on("train_t5xxl" if is_t5 else "train_text_encoder") and self.family in (
            "sd",
            "sdxl",
            "sd3",
        )
        if self.script == "train_db":
            is_trained = arguments.whole("stop_text_encoder_training", least=-(2**31)) >= 0
        if is_trained and (own != 0 or self.family == "sd"):
            trains = _all_but(r"layers\.11\.|final_layer_norm") if (self.family, at) == ("sdxl", 0) else every_layer
            return part(self.mixed if self.family == "sd3" else self.trained_type, trains=trains, rate=own)
        keeps_clips = self.script == "sd3_train" and arguments.is_on("use_t5xxl_cache_only") and not is_t5
        return part(self.mixed, is_on_card=keeps_clips or not self._caches_text)

    def _vae(self) -> Part:
        can_widen = bool(self.kind) or self.script in ("fine_tune", "sdxl_train")
        dtype = "fp32" if can_widen and self.arguments.is_on("no_half_vae") else self.mixed
        is_cached = self.arguments.is_on("cache_latents") or self.arguments.is_on("cache_latents_to_disk")
        stays = not is_cached or self.kind == "textual_inversion"  # which never moves it back
        is_2d = self.family == "anima" and self.arguments.is_on("qwen_image_vae_2d")
        return Part(
            "vae",
            self._source(self._model.vae, "vae"),
            "fp16" if self.family == "hunyuan_image" else dtype,
            converts=weights.without_time if is_2d else dict,
            is_on_card=stays,
        )

    def held_gradients(self, weights: Sequence[Weight]) -> int:
        """Each optimizer of a group or a block frees its gradients as soon as it has them all."""
        if self.is_on(BLOCKWISE) and self.blocks:
            blocks = blocks_of(weights, self.blocks.lists.replace(" ", "|"))
            waiting = sum(each.nbytes for each in weights if each.name.startswith("final_layer"))  # for its group
            return max(waiting + max(blocks, default=0), super().held_gradients(weights) - sum(blocks))
        if GROUPS in self.takes and (groups := self.arguments.whole(GROUPS)):
            sizes, count = (
                [each.nbytes for each in sorted(weights, key=_place_in_sdxl)],
                math.ceil(len(weights) / groups),
            )
            return max(sum(sizes[start : start + count]) for start in range(0, len(sizes), count))
        return super().held_gradients(weights)

    def scripts_hazards(self) -> Iterator[Hazard]:
        if self.reading.settings.get("keep_best"):
            yield from self._best_hazards()
        if self._is_foreign:
            return
        yield from super().scripts_hazards()
        arguments, is_network = self.arguments, self.kind == "network"
        if any(map(self.is_on, FP8.split())) and self.mixed == "fp32" and not self.is_on("fp8_scaled"):
            yield stops("fp8_base needs a mixed_precision of fp16 or bf16", mixed_precision="bf16")
        if is_network:
            clashes = self.family in ("sdxl", "anima") and not arguments.is_on("network_train_unet_only")
            clashes |= self.family in ("flux", "sd3") and self._network.trains_t5
        else:
            clashes = arguments.is_on("train_text_encoder") and self.family in ("sdxl", "sd3")
            clashes &= not arguments.is_on("use_t5xxl_cache_only")
        if clashes and self._caches_text and (is_network or arguments.is_on(CACHE_TEXT) or self.family == "sd3"):
            off = dict.fromkeys(filter(arguments.is_on, (CACHE_TEXT, TO_DISK)), False)
            yield stops("a text encoder cannot be trained while its outputs are cached", **off)
        if caches := [key for key in (CACHE_LATENTS, f"{CACHE_LATENTS}_to_disk") if arguments.is_on(key)]:
            if arguments.is_on(INPAINTING):
                yield stops(f"{INPAINTING} does not work with {caches[0]}", **dict.fromkeys(caches, False))
            elif CACHE_LATENTS in caches:
                yield from self._datasets.clashes(CACHE_LATENTS)
        if self.is_on(CACHE_TEXT) and self.script != "lumina_train_network":  # which has no such check
            yield from self._datasets.clashes(CACHE_TEXT, takes_dropout=self.family == "anima")
        offloads = {"flux": ["cpu"], "sd3": ["cpu"] * is_network, "anima": ["cpu", "unsloth"]}.get(self.family, [])
        for key in (f"{name}_offload_checkpointing" for name in offloads):
            if arguments.whole(SWAP) and arguments.is_on(key):
                yield stops(f"{SWAP} does not work with {key}", **{key: False})
        if (
            self.script == "flux_train_network"
            and arguments.get("model_type") == "chroma"
            and not arguments.is_on("apply_t5_attn_mask")
        ):
            yield stops("Chroma needs apply_t5_attn_mask", apply_t5_attn_mask=True)
        if self.script == "anima_train_network" and arguments.is_on("compile"):
            for key, other in (("torch_compile", "compile"), ("compile_fullgraph", "split_attn")):
                if arguments.is_on(key) and arguments.is_on(other):
                    yield stops(f"{key} does not work with {other}", **{key: False})

    def _best_hazards(self) -> Iterator[Hazard]:
        """A fork's script may derive from train_network.py, whatever its name."""
        if self.kind == "network" and not (self._is_foreign or self._is_leco):
            yield from validation_hazards(self.arguments, self._datasets, self.lookup)
        elif self._named or self._is_leco or self.kind != "network":
            script = self.arguments.script or (self.script * (not self._is_foreign))
            yield Fatal(no_validation(f"{script}.py" if script else "the script for this config"))

    def widenings(self, job: Job) -> Sequence[Edit]:
        return super().widenings(job) if self.kind or self.family in ("sd", "sdxl", "anima") else []

    def savings(self, job: Job, contents: Sequence[Contents]) -> Sequence[Sequence[Edit]]:
        entry = job.optimizer.entry
        can_split = job.accumulation == 1 and self.mixed != "fp16" and not self.is_on(FUSED)
        can_split &= not (entry.learning_rate_free or entry.keeps_average(self.reading.settings))
        price = "The trainer then clips each gradient by itself."
        fusings = [
            Edit({key: value}, price=price)
            for key, value in {GROUPS: 10, BLOCKWISE: True}.items()
            if can_split and key in self.takes
        ]
        caches = [CACHE_LATENTS] * (not self._is_leco) + [CACHE_TEXT] * (CACHE_TEXT in self.takes)
        fp8 = "fp8_scaled" if "fp8_scaled" in self.takes else "fp8_base"
        return [
            *([Edit({key: True})] for key in filter(self._datasets.allows, caches)),
            [Edit({"mixed_precision": "bf16"}, price=BF16_PRICE)] * (self.mixed == "fp32"),
            *self.optimizers_savings(job, fusings),
            [Edit({fp8: True}, price=FP8_PRICE)] * (fp8 in self.takes),
            self.swaps(contents),
        ]


def _place_in_sdxl(weight: Weight) -> list[int]:
    """A header is in alphabetical order, and the script groups the tensors in the model's."""
    name = re.sub(r"(resnets|attentions)\.(\d)", r"\2.\1", weight.name)
    return [int(step) if step.isdigit() else _SDXL_ORDER.get(step, 99) for step in name.split(".")]
