"""The job in a config of diffusion-pipe."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stepforge.errors import ConfigError, Problem
from stepforge.jobs.adapters import lora_shapes
from stepforge.jobs.contents import Contents, blocks_of
from stepforge.jobs.job import Adapter, Cast, Job, Part, Source, Swapping, Weight
from stepforge.jobs.layers import BITS, Header, Layer, every_layer, matching
from stepforge.jobs.reader import Edit, Fatal, Hazard, JobReader, WillStopError
from stepforge.jobs.trainers.edits import Stop, smaller_state, stopping
from stepforge.jobs.trainers.libraries import ending_in, in_diffusers, kronecker_shapes
from stepforge.jobs.trainers.values import text, texts, unsized, whole
from stepforge.trainer_files.common.class_file import apply_changes
from stepforge.trainer_files.common.tables import Tables, one_table, table_at
from stepforge.trainer_files.diffusion_pipe import RELEASE, DiffusionPipeFile
from stepforge.trainer_files.documents.changes import ABSENT

_SWAP, _CAST, _COMFY_CAST = "blocks_to_swap", "transformer_dtype", "diffusion_model_dtype"
_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_TYPES |= dict.fromkeys(("float8", "float8_e4m3fn", "float8_e5m2"), "fp8")


EVAL_CURE = """Move a few images with their captions into a folder that the run does not train on. Copy the dataset's \
file, and name only that folder in the copy. Then add these lines at the very top of the config, with the copy's path:
eval_datasets = [{name = 'held-out', config = '/path/to/copy.toml'}]
eval_micro_batch_size_per_gpu = 1
eval_before_first_step = false
Where the config has one of these keys already, change it there."""
NO_EVAL = Problem("eval_datasets", "keep_best needs held-out images, and the config has no eval_datasets.", EVAL_CURE)


class _Model(NamedTuple):
    paths: str  # the keys that may name it, of which the first that is set wins
    blocks: str  # the lists of blocks, which are swapped, and whose linear layers are adapted
    kept: str = ""  # a regex for the layers that are never cast
    cast: str = _CAST
    also_adapted: str = ""


_BOTH, _FOLDER = "double_blocks single_blocks", "transformer_path diffusers_path"
_MODELS = {
    "sdxl": _Model("checkpoint_path", "", cast="", also_adapted="down_blocks mid_block up_blocks"),
    "flux": _Model(
        _FOLDER, "transformer_blocks single_transformer_blocks", "time_text_embed|_embedder|^proj_out|^norm_out"
    ),
    "chroma": _Model("transformer_path", _BOTH, "norm|img_in|txt_in|distilled_guidance_layer|final_layer"),
    "qwen_image": _Model(_FOLDER, "transformer_blocks", "time_text_embed|img_in|txt_in|norm_out|proj_out"),
    "wan": _Model("transformer_path ckpt_path", "blocks", "norm|_embedding|time_projection|head|modulation"),
    "hunyuan-video": _Model("transformer_path", _BOTH, "norm|(time|vector|guidance|txt|img)_in"),
    # For these it compares only the last part of a layer's name with its list of layers to keep.
    "flux2": _Model("diffusion_model", _BOTH, "(img|txt)_in$", _COMFY_CAST),
    "z_image": _Model("diffusion_model", "layers", "x_embedder$", _COMFY_CAST, "noise_refiner context_refiner"),
}
_OTHER = _Model("transformer_path diffusion_model diffusers_path", "", cast="", also_adapted=".*")


class DiffusionPipeJob(JobReader[DiffusionPipeFile]):
    def _keys(self, table: str = "") -> Tables:
        return one_table(table_at(self.file.data, table), f"{table}.{{}}") if table else one_table(self.file.data)

    @property
    def _type(self) -> str:
        return text(self._keys("model"), "type")

    @property
    def _model(self) -> _Model:
        return _MODELS.get(self._type, _OTHER)

    def set(self, key: str, value: Any) -> None:
        table, _, name = key.rpartition(".")
        apply_changes(self.file.data.setdefault(table, {}) if table else self.file.data, {name: value})

    def job(self) -> Job:
        top, keys, parts = self._keys(), self._keys("model"), self._parts()
        unknown = unsized(self._keys("adapter"), "init_from_existing" * (self._type in ("sdxl", "flux")))
        if self._model is _OTHER:
            unknown.append(f"stepforge does not know how diffusion-pipe loads a model of the type {self._type!r}.")
        if whole(top, "pipeline_stages", 1, least=1) > 1:
            unknown.append("stepforge cannot size a job that pipeline_stages splits over several cards.")
        if self._type == "wan" and keys.get("cache_text_embeddings") is False:
            unknown.append("stepforge cannot size a job with model.cache_text_embeddings off.")
        if parts[0].trains and any(cast.dtype == "fp8" for cast in parts[0].casts):
            unknown.append("stepforge cannot size a fine-tune of weights in float8.")
        return Job(
            self.file.title,
            parts,
            self.reading.config,
            lookup=self.lookup,
            accumulation=self.file.accumulation,
            steps=whole(top, "max_steps") or None,
            epochs=whole(top, "epochs") or None,
            warmup_steps=whole(top, "warmup_steps"),
            held_gradients=(lambda trained: max(each.nbytes for each in trained)) if self.file.releases else None,
            is_continued=bool(self._keys("adapter").get("init_from_existing") or top.get("resume_from_checkpoint")),
            unknown=unknown,
        )

    def _parts(self) -> list[Part]:
        """The text encoders and the VAE have left the card by the first step, but for SDXL's, which are trained."""
        keys, model, is_sdxl = self._keys("model"), self._model, self._type == "sdxl"
        name = text(keys, "dtype", "bfloat16", _TYPES)
        key = next((key for key in model.paths.split() if keys.get(key)), model.paths.split()[0])
        source = Source(f"model.{key}", text(keys, key), "unet" if is_sdxl else "transformer")
        dtype, blocks = _TYPES[name], f"{model.blocks} {model.also_adapted}".split()
        adapters = self._adapters(rf"^({'|'.join(blocks)})\.", name)
        part = Part("UNet" if is_sdxl else "transformer", source, dtype, converts=self._loaded, adapters=adapters)
        part = replace(part, trains=None if adapters else every_layer)
        if is_sdxl:
            parts = [part]
            for count, folder in enumerate(("text_encoder", "text_encoder_2"), 1):
                rate = keys.rate(f"text_encoder_{count}_lr") or self._keys("optimizer").rate("lr")
                encoder = replace(part, name=f"text encoder {count}", source=source._replace(part=folder))
                parts.append(replace(encoder, adapters=self._adapters("", name), rate=rate.value if rate else None))
            return parts
        narrow = _TYPES[text(keys, model.cast, name, _TYPES)]
        cast = Cast(
            narrow,
            lambda layer: len(layer.shape) > 1 and not re.search(model.kept, layer.name),
            lambda shape: math.prod(shape) * BITS[narrow] // 8,
        )
        count = whole(self._keys(), _SWAP)
        swapping = Swapping(f"{_SWAP}={count}", partial(self._swapped, count)) if count else None
        return [replace(part, dtype=None if self._type == "chroma" else dtype, casts=[cast], swapping=swapping)]

    def _loaded(self, header: Header) -> Header:
        if self._type in ("sdxl", "flux"):
            return in_diffusers(header)
        if any(name.endswith(("scale_weight", "weight_scale", "comfy_quant")) for name in header):
            raise ConfigError("The model is stored quantised, with scales. stepforge can size only its plain version.")
        if self._model.cast == _COMFY_CAST and any(".to_q." in name for name in header):
            raise ConfigError("stepforge can size this model only from a file that has ComfyUI's names for its layers.")
        return {name.removeprefix("model.model."): stored for name, stored in header.items()}

    def _adapters(self, pattern: str, dtype: str) -> list[Adapter]:
        if not table_at(self.file.data, "adapter"):
            return []
        keys, inside = self._keys("adapter"), matching(pattern, "linear")
        if not (rank := whole(keys, "rank", least=1)):
            raise ConfigError("adapter.rank is missing.")
        given = keys.get("exclude_modules") if self._type != "sdxl" else None
        try:
            left_out = (
                matching(rf"^(?:{given})$")
                if isinstance(given, str)
                else ending_in(texts(keys, "exclude_modules") or () if given else ())
            )
        except re.error as error:
            raise ConfigError(f"adapter.exclude_modules is not a valid regex: {error}.") from None

        def picks(layer: Layer) -> bool:
            return inside(layer) and not left_out(layer)

        dtype, targets = _TYPES[text(keys, "dtype", dtype, _TYPES)], "adapter.exclude_modules" * bool(given)
        if text(keys, "type", "lora", ("lora", "lokr")) == "lora":
            return [Adapter("LoRA", dtype, picks, partial(lora_shapes, rank=rank), rank, rank, targets_key=targets)]
        shapes = partial(kronecker_shapes, rank=rank, factor=whole(keys, "decompose_factor", -1, least=-1))
        return [Adapter("LoKr", dtype, picks, shapes, rank, rank, targets_key=targets)]

    def _lists(self, weights: Sequence[Weight]) -> list[list[int]]:
        moved = [each for each in weights if each.name.endswith(".weight")]
        return [blocks_of(moved, name) for name in self._model.blocks.split()]

    @staticmethod
    def _shares(count: int, lists: Sequence[Sequence[int]]) -> Sequence[int] | None:
        """How many blocks of each list are swapped, or None if that leaves fewer than two of one on the card."""
        shares = [count // 2, (count - count // 2) * 2 + 1] if lists[1:] else [count]
        return shares if all(share <= len(each) - 2 for share, each in zip(shares, lists, strict=True)) else None

    def _swapped(self, count: int, weights: Sequence[Weight]) -> int:
        lists = self._lists(weights)
        if (shares := self._shares(count, lists)) is None:
            most = max(self._counts(lists), default=0)
            said = f"diffusion-pipe will stop at {_SWAP}={count}. This model allows at most {most}."
            raise WillStopError(said, Edit({_SWAP: most}))
        return sum(sum(each[len(each) - share :]) for share, each in zip(shares, lists, strict=True))

    def _counts(self, lists: Sequence[Sequence[int]]) -> list[int]:
        return [count for count in range(1, sum(map(len, lists))) if self._shares(count, lists)]

    def hazards(self, job: Job) -> Iterator[Hazard]:
        top, keys, adapter, model = self._keys(), self._keys("model"), self._keys("adapter"), self._model
        is_sdxl, swaps, no_swap = self._type == "sdxl", whole(top, _SWAP) > 0, {_SWAP: 0}
        saves = any(top.holders(f"save_every_n_{unit}") for unit in ("epochs", "steps", "examples"))
        evals = top.get("eval_datasets") or []
        if not isinstance(evals, list):
            raise ConfigError(f"eval_datasets must be a list, not {evals!r}.")
        named = [{"name": f"eval{n}", "config": one} if isinstance(one, str) else one for n, one in enumerate(evals)]
        if job.optimizer.settings()["keep_best"] and not evals:
            yield Fatal(NO_EVAL)
        stops: list[Stop] = [
            (named != evals, "eval_datasets", "needs a name and a config for each", {"eval_datasets": named}),
            (adapter.holders("alpha"), "adapter.alpha", "always takes the rank for alpha", {"adapter.alpha": ABSENT}),
            (swaps and not job.parts[0].adapters, _SWAP, "swaps blocks only for an adapter", no_swap),
            (swaps and whole(top, "pipeline_stages") > 1, _SWAP, "swaps blocks only with one stage", no_swap),
            (swaps and is_sdxl, _SWAP, "cannot swap the blocks of SDXL", no_swap),
            (is_sdxl and adapter.get("type") == "lokr", "adapter.type", "has no LoKr for SDXL", {}),
            (
                self.file.releases and model is not _OTHER and not is_sdxl,
                f"optimizer.{RELEASE}",
                "looks for a rate in each parameter group, which this model does not give",
                {f"optimizer.{RELEASE}": False},
            ),
            (
                self.file.releases and job.optimizer.entry.takes_pairs,
                f"optimizer.{RELEASE}",
                f"would give each of a LoRA's matrices an optimizer, while {job.optimizer.optimizer} needs both",
                {f"optimizer.{RELEASE}": False},
            ),
            (not saves, "save_every_n_epochs", "needs this key, save_every_n_steps or save_every_n_examples", {}),
        ]
        yield from stopping(self.file.title, stops)
        for key in (_CAST, _COMFY_CAST):
            if model is not _OTHER and key != model.cast and keys.get(key) not in (None, keys.get("dtype")):
                moved = {f"model.{model.cast}": keys.get(key)} if model.cast and not keys.get(model.cast) else {}
                problem = Problem(f"model.{key}", f"diffusion-pipe ignores model.{key} for this model.")
                yield Hazard(problem, [Edit({f"model.{key}": ABSENT, **moved})])

    def widenings(self, job: Job) -> Sequence[Edit]:
        return [Edit({"adapter.dtype": "float32"})] * bool(job.parts[0].adapters)

    def savings(self, job: Job, contents: Sequence[Contents]) -> Sequence[Sequence[Edit]]:
        ways = [smaller_state(self.file)]
        if self._type == "sdxl":
            release = Edit({f"optimizer.{RELEASE}": True}, price="diffusion-pipe can then not clip gradients.")
            return [[release] * (job.accumulation == 1), *ways]
        if not job.parts[0].adapters:
            return ways
        narrow = Edit({f"model.{self._model.cast}": "float8"}, price="Frozen weights in float8 are less exact.")
        counts = self._counts(self._lists(contents[0].own))
        return [*ways, [narrow], [Edit({_SWAP: n}, price="Swapping blocks makes a step slower.") for n in counts]]
