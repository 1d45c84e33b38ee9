"""The job in a config of SimpleTuner."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError, Problem
from stepforge.jobs.adapters import LYCORIS_METHODS, lora_shapes, lycoris_shapes
from stepforge.jobs.contents import Contents, blocks_of
from stepforge.jobs.job import Adapter, Average, Cast, Job, Part, Source, Swapping, Weight
from stepforge.jobs.layers import Layer, Shape, every_layer, matching
from stepforge.jobs.reader import Edit, Fatal, Hazard, JobReader
from stepforge.jobs.sources import local_path
from stepforge.jobs.trainers.edits import Stop, smaller_state, stopping
from stepforge.jobs.trainers.libraries import (
    ending_in,
    in_diffusers,
    quantised,
    weights_of,
)
from stepforge.jobs.trainers.simpletuner.held_out import DATASETS, best_hazards, read_json
from stepforge.jobs.trainers.simpletuner.models import ASSISTANTS, FAMILIES, QUANTISERS, TARGETS_BY_FAMILY, Family
from stepforge.jobs.trainers.values import number, text, texts, unsized, whole
from stepforge.trainer_files.common.tables import one_table, table_at
from stepforge.trainer_files.simpletuner.file import SimpleTunerFile

_SWAP, _PRECISION, _MODEL = "musubi_blocks_to_swap", "base_model_precision", "pretrained_model_name_or_path"
_UNSIZED = """controlnet control deepspeed_config fsdp_enable quantization_config distillation_method init_lora
slider_lora_target fuse_qkv_projections diffusion_blocks_config crepa_enabled urepa_enabled twinflow_enabled
nextlat_enabled internal_guidance_enabled"""
_PERIODIC = ("sine", "cosine", "cosine_with_warmup", "cosine_with_restarts")  # lr_warmup_steps is their period
_BLOCKS = ("transformer_blocks", "single_transformer_blocks", "layers", "blocks")  # in the order that they run


class SimpleTunerJob(JobReader[SimpleTunerFile]):
    def set(self, key: str, value: Any) -> None:
        self.file.keys.set(key, value)

    @property
    def _name(self) -> str:
        return text(self.file.keys, "model_family")

    @property
    def _family(self) -> Family:
        return FAMILIES.get(self._name, Family("", ""))

    @property
    def _is_lora(self) -> bool:
        return text(self.file.keys, "model_type", "full", ("full", "lora")) == "lora"

    @property
    def _dtype(self) -> str:
        """That of the adapters, the EMA and the text encoders, and of a model that is not quantised."""
        keys = self.file.keys
        mixed = text(keys, "mixed_precision", "bf16", ("no", "fp16", "bf16", "fp8"))
        if self._is_lora and self._precision() and keys.get("base_model_default_dtype") != "fp32":
            return "bf16"
        return mixed if mixed.endswith("16") else "fp32"

    def _precision(self, key: str = _PRECISION) -> str:
        return text(self.file.keys, key).removeprefix("no_change")

    def job(self) -> Job:
        keys = self.file.keys
        self._unknown = unsized(keys, _UNSIZED)
        if self._name not in FAMILIES:
            self._unknown.append(f"stepforge does not know how SimpleTuner loads the model_family {self._name!r}.")
        if keys.get("peft_lora_mode") == "singlora" or keys.get("layer_freeze_strategy") == "bitfit":
            self._unknown.append("stepforge cannot size SingLoRA or BitFit.")
        parts, steps = list(self._parts()), whole(keys, "max_train_steps")
        is_on_card = keys.get("ema_device") == "accelerator" and not keys.is_on("ema_cpu_only")
        folder = local_path(text(keys, "output_dir", "simpletuner-results"), self.lookup)
        resumes = folder and any(folder.glob("checkpoint-*"))  # resume_from_checkpoint is "latest" by default
        return Job(
            self.file.title,
            parts,
            self.reading.config,
            lookup=self.lookup,
            accumulation=whole(keys, "gradient_accumulation_steps", 1, least=1),
            average=Average(is_on_card, self._dtype) if keys.is_on("use_ema") else None,
            steps=steps or None,
            epochs=None if steps else whole(keys, "num_train_epochs", 1) or None,
            warmup_steps=0 if keys.get("lr_scheduler") in _PERIODIC else whole(keys, "lr_warmup_steps"),
            is_continued=bool(keys.get("init_lora") or resumes),
            unknown=list(dict.fromkeys(self._unknown)),
        )

    def _parts(self) -> Iterator[Part]:
        keys, family = self.file.keys, self._family
        addresses = {each.partition(":")[0]: each.rpartition(":")[2] for each in family.flavours.split()}
        name, flavour = text(keys, _MODEL), str(keys.get("model_flavour") or "")
        if not name and (flavour := flavour or next(iter(addresses), "")) in addresses:
            name = family.address.format(addresses[flavour])
        elif not name and self._name in FAMILIES:
            self._unknown.append(f"stepforge does not know where the model_flavour {flavour!r} is. Set {_MODEL}.")
        model = Source(_MODEL, name, family.part, text(keys, "variant"), text(keys, "revision"))
        source, key = model, f"pretrained_{family.part}_model_name_or_path"
        if own := text(keys, key, "ostris/Z-Image-De-Turbo" * (flavour == "ostris-de-turbo")):
            source = model._replace(
                key=key, name=own, part=text(keys, f"pretrained_{family.part}_subfolder", family.part)
            )
        if self._name == "wan" and flavour.endswith("2.2-high"):
            source = source._replace(part="transformer_2")
        if source.name.endswith(".gguf") or flavour.startswith("animegen"):
            self._unknown.append(f"stepforge cannot size SimpleTuner's use of {source.name or flavour}.")
        dtype = self._dtype
        if self._is_lora and self._precision() and "bnb" not in self._precision():
            dtype = text(keys, "base_model_default_dtype", "bf16", ("bf16", "fp32"))
        yield Part(
            "UNet" if family.part == "unet" else "transformer",
            source,
            dtype,
            self._casts(_PRECISION, dtype, family.kept),
            in_diffusers,
            trains=None if self._is_lora else every_layer,
            adapters=self._adapters(dtype) if self._is_lora else (),
            swapping=self._swapping(),
        )
        if (usual := ASSISTANTS.get((self._name, flavour))) is not None and self._is_lora:
            name = "" if keys.is_on("disable_assistant_lora") else text(keys, "assistant_lora_path", usual)
            yield from [Part("assistant LoRA", Source("assistant_lora_path", name), dtype)] * bool(name)
        if any(map(keys.is_on, ("text_cache_ondemand", "text_cache_disable", *["train_text_encoder"] * self._is_lora))):
            self._unknown += unsized(keys, "ramtorch_text_encoder group_offload_text_encoder")
            self._unknown += ["stepforge cannot size this model's text encoders."] * (not family.encoders)
            for count in range(1, family.encoders + 1):
                folder = model._replace(part=f"text_encoder_{count}".removesuffix("_1"))
                casts = self._casts(f"text_encoder_{count}_precision", self._dtype, family.kept)
                name = f"text encoder {count}" if family.encoders > 1 else "text encoder"
                yield Part(name, folder, self._dtype, casts, in_diffusers)
        if any(map(keys.is_on, ("keep_vae_loaded", "vae_cache_ondemand", "vae_cache_disable"))):
            vae = text(keys, key := "pretrained_vae_model_name_or_path", "madebyollin/sdxl-vae-fp16-fix")
            is_own = "sdxl" in vae and self._name != "sdxl"
            source = model._replace(part="vae") if is_own else Source(key, vae, "vae")
            yield Part("VAE", source, "fp32" if keys.get("vae_dtype") == "fp32" else "bf16")

    def _casts(self, key: str, dtype: str, kept: str) -> list[Cast]:
        if not (name := self._precision(key)):
            return []
        is_quanto, left = name.endswith("quanto"), matching(kept)
        if name not in QUANTISERS or not self._is_lora or (key != _PRECISION and not is_quanto):
            self._unknown.append(f"stepforge cannot size this job with {key} at {name!r}.")
            return []

        def picks(layer: Layer) -> bool:
            is_conv = layer.kind == "conv" and len(layer.shape) == 4
            return (layer.kind == "linear" or (is_quanto and is_conv)) and not (is_quanto and left(layer))

        return [quantised(name, QUANTISERS[name], picks, dtype)]

    def _path(self, name: str) -> Path | None:
        """SimpleTuner also looks for config/X beside its configs, and for config/examples/X among its examples."""
        names = (name, name.removeprefix("config/"), name.removeprefix("config/examples/"))
        return next(filter(None, (local_path(each, self.lookup) for each in names)), None)

    def _json(self, key: str, name: str) -> Any:
        if (path := self._path(name)) is None:
            self._unknown.append(f"There is no file {name!r}, which {key} names.")
            return None
        return read_json(path)

    def datasets(self) -> Any:
        """What the file of datasets holds, or None if it is not found."""
        path = self._path(text(self.file.keys, DATASETS, "multidatabackend.json"))
        return path and read_json(path)

    def _adapters(self, dtype: str) -> list[Adapter]:
        keys, key = self.file.keys, "peft_lora_target_modules"
        if text(keys, "lora_type", "standard", ("standard", "lycoris")) == "lycoris":
            return self._lycoris()
        rank, given = whole(keys, "lora_rank", 16, least=1), keys.get(key)
        if isinstance(given, str) and given != "None":
            with suppress(json.JSONDecodeError):  # the text is then refused below
                given = json.loads(given) if given.startswith("[") else self._json(key, given)
        targets = [each.strip() for each in texts(one_table({key: given if given != "None" else None}), key) or ()]
        if not any(targets):
            table, key = TARGETS_BY_FAMILY.get(self._name, {}), "flux_lora_target" * (self._name in TARGETS_BY_FAMILY)
            targets = table.get(text(keys, key, "all"), self._family.targets).split()
        is_dora = keys.is_on("use_dora") and "quanto" not in self._precision()

        def shapes(layer: Layer) -> dict[str, Shape]:
            return lora_shapes(layer, rank) | ({"lora_magnitude_vector": layer.shape[:1]} if is_dora else {})

        alpha, method = number(keys, "lora_alpha", rank), "DoRA" if is_dora else "LoRA"
        return [Adapter(method, dtype, ending_in(targets), shapes, rank, alpha, "lora_alpha", key)]

    def _lycoris(self) -> list[Adapter]:
        config = self._json("lycoris_config", text(self.file.keys, "lycoris_config", "config/lycoris_config.json"))
        if not isinstance(config, dict | None):
            raise ConfigError("The file that lycoris_config names must hold a mapping.")
        preset, classes = table_at(config or {}, "apply_preset"), self._family.classes
        targets, by_class = texts(one_table(preset), "target_module") or [""], table_at(preset, "module_algo_map")
        self._unknown += unsized(one_table(config or {}), "train_norm preset")
        self._unknown += unsized(one_table(preset), "target_name name_algo_map exclude_name")
        if strange := [each for each in (*targets, *by_class) if each and not (each in classes and each in targets)]:
            self._unknown.append(f"stepforge does not know which layers LyCORIS takes for {strange[0]} in this model.")
        targets = sorted(targets, key=lambda name: name.endswith("Block"))  # an inner class keeps its own options
        patterns = [classes.get(name, "") for name in targets]
        return [
            self._of_lycoris((config or {}) | table_at(by_class, name), patterns[place], patterns[:place])
            for place, name in enumerate(targets)
        ]

    def _of_lycoris(self, options: dict[str, Any], pattern: str, taken: Sequence[str]) -> Adapter:
        keys, inside, others = one_table(options, "LyCORIS's {}"), matching(pattern), [*map(matching, taken)]
        algo, own_rank = text(keys, "algo", "lora").casefold(), whole(keys, "dim")
        rank = own_rank or whole(keys, "linear_dim", 4, least=1)
        kernel_rank = own_rank or whole(keys, "conv_dim") or rank
        if algo not in LYCORIS_METHODS:
            self._unknown.append(f"stepforge cannot size LyCORIS's {algo}.")
        alpha = number(keys, "alpha", 0) or int(number(keys, "linear_alpha", 1)) or rank
        return Adapter(
            LYCORIS_METHODS.get(algo, algo),
            self._dtype,
            lambda layer: inside(layer) and not any(other(layer) for other in others),
            lambda layer: lycoris_shapes(layer, algo, rank if layer.is_pointwise else kernel_rank, options),
            None if options.get("full_matrix") else rank,
            None if algo in ("lokr", "diag-oft") else alpha,  # a LoKr's scale differs from layer to layer
            targets_key="lycoris_config",
        )

    def _swapping(self) -> Swapping | None:
        """Whatever runs must be on the card, so the largest block or layers never count as saved."""
        keys, count = self.file.keys, whole(self.file.keys, _SWAP)
        if not self._is_lora:
            self._unknown += unsized(keys, f"ramtorch enable_group_offload {_SWAP}")
        if keys.is_on("ramtorch"):
            share, given = number(keys, "ramtorch_transformer_percent", 100), keys.get("ramtorch_target_modules")
            self._unknown += ["stepforge can size ramtorch only at 0 or 100 percent."] * (0 < share < 100)
            given = ",".join(map(str, given)) if isinstance(given, list) else text(keys, "ramtorch_target_modules", "*")
            globs = ["*"] if keys.get("ramtorch_disable_extensions") is False else [*map(str.strip, given.split(","))]
            return Swapping("ramtorch", partial(_streamed, globs)) if share else None
        if keys.is_on("enable_group_offload"):
            held = whole(keys, "group_offload_blocks_per_group", 1, least=1)
            return Swapping("enable_group_offload", lambda own: sum(sorted(_blocks(own))[:-held]))
        self._unknown += [f"stepforge cannot size this model with {_SWAP}."] * (count > 0 and not self._family.swaps)
        return Swapping(f"{_SWAP}={count}", lambda own: sum(sorted(_blocks(own)[1:][-count:])[:-1])) if count else None

    def hazards(self, job: Job) -> Iterator[Hazard]:
        keys, precision, group, encoder = (
            self.file.keys,
            self._precision(),
            "enable_group_offload",
            "train_text_encoder",
        )
        streams, is_lycoris = keys.is_on("ramtorch"), self._is_lora and keys.get("lora_type") == "lycoris"
        steps, epochs = whole(keys, "max_train_steps"), whole(keys, "num_train_epochs", 1)
        may_quantise = self._is_lora or keys.is_on("i_know_what_i_am_doing") or keys.is_on("controlnet")
        lacks_fp8 = precision == "fp8-quanto" and self._name in ("sd1x", "sdxl", "sd3", "wan")
        stops: list[Stop] = [
            (steps and epochs, "num_train_epochs", "needs it at 0 beside max_train_steps", {"num_train_epochs": 0}),
            (not (steps or epochs), "max_train_steps", "needs this or num_train_epochs above 0", {}),
            (precision and not may_quantise, _PRECISION, "quantises only for a LoRA", {_PRECISION: "no_change"}),
            (lacks_fp8, _PRECISION, "refuses fp8-quanto for this model", {_PRECISION: "int8-quanto"}),
            (streams and whole(keys, _SWAP), _SWAP, "cannot swap blocks beside ramtorch", {_SWAP: 0}),
            (streams and keys.is_on(group), group, "cannot offload groups beside ramtorch", {group: False}),
            (self._family.part == "unet" and keys.is_on(group), group, "offloads no UNet", {group: False}),
            (is_lycoris and keys.is_on(encoder), encoder, "refuses that beside LyCORIS", {encoder: False}),
        ]
        yield from stopping(self.file.title, stops)
        if self.reading.config.settings()["keep_best"]:
            yield from best_hazards(keys.get, self.datasets())
        if self._is_lora and not is_lycoris and keys.is_on("use_dora"):
            said = "SimpleTuner will stop at use_dora: it then asks PEFT for an initialisation that does not exist."
            if "quanto" in precision:
                said = f"SimpleTuner trains a plain LoRA in spite of use_dora, since {_PRECISION} is {precision}."
            kind = Hazard if "quanto" in precision else Fatal
            yield kind(Problem("use_dora", said, "Switch use_dora off. For a DoRA, use LyCORIS with dora_wd."))

    def savings(self, job: Job, contents: Sequence[Contents]) -> Sequence[Sequence[Edit]]:
        average = Edit({"ema_device": "cpu"}, price="The average is then updated in RAM.")
        ways = [[average] * bool(job.average), smaller_state(self.file)]
        if not self._is_lora:
            return ways
        narrow = [Edit({_PRECISION: "int8-quanto"}, price="Quantised weights are less exact.")] * (
            not self._precision()
        )
        counts = range(2, len(_blocks(contents[0].own))) if self._family.swaps else ()
        swaps = [Edit({_SWAP: count}, price="Swapping blocks makes a step slower.") for count in counts]
        streams = Edit({"ramtorch": True}, price="Every layer then comes from RAM, which makes a step much slower.")
        return [*ways, narrow, swaps or [streams] * (self._family.part != "unet")]


def _blocks(own: Sequence[Weight]) -> list[int]:
    return [size for name in _BLOCKS for size in blocks_of(own, name)]


def _streamed(globs: Sequence[str], own: Sequence[Weight]) -> int:
    def picks(layer: Layer) -> bool:
        names = (layer.name, f"transformer.{layer.name}", "Linear")
        return layer.kind == "linear" and any(
            fnmatchcase(name, glob + end) for name in names for glob in globs for end in ("", ".*")
        )

    return sum(sorted(each.nbytes for each in weights_of(own, picks))[:-2])
