"""The parts of a OneTrainer config's model, as a run holds and trains them."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from stepforge.errors import ConfigError
from stepforge.jobs.job import Adapter, Cast, Part, Source, Swapping
from stepforge.jobs.layers import BITS, Header, Layer, Stored, layers_of
from stepforge.jobs.layouts import as_diffusers, is_foreign
from stepforge.jobs.reader import WillStopError
from stepforge.jobs.trainers.onetrainer import formats, models
from stepforge.jobs.trainers.onetrainer.offloading import BLOCK, offloaded_bytes
from stepforge.jobs.trainers.onetrainer.settings import PLAIN, Settings
from stepforge.trainer_files.common.tables import one_table
from stepforge.trainer_files.onetrainer.parts import is_trained, offloaded_share, parts_of, rate_of, rates_in

FILTER, QUANTISED_FILTER = "layer_filter", "quantization.layer_filter"
_TITLES = {"unet": "UNet", "vae": "VAE", "effnet_encoder": "EfficientNet encoder"}
# The presets of UNets name a filter, and leave it to the window to fill that in.
_UNET_FILTERS = {"attn-mlp": "attentions", "attn-only": "attn"}
_FUSING_FORMATS = ("ORIGINAL_LORA", "COMFY_LORA", "KOHYA_LORA")


class Parts:
    """A part is named by its key in the file, such as text_encoder_2."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.settings = settings = Settings(data)
        self.type = settings.text("model_type", "STABLE_DIFFUSION_15")
        known = [model for start, model in models.MODELS.items() if self.type.startswith(start)]
        self.is_known, self.model = bool(known), known[0] if known else models.Model()
        self.main, *encoders = parts_of(data)
        self.role = "transformer" if self.model.offloads else self.main  # older files keep a transformer in `prior`
        methods = ["FINE_TUNE", "LORA", *["EMBEDDING"] * self.model.has_embeddings]
        methods += ["FINE_TUNE_VAE"] * self.type.startswith(("STABLE_DIFFUSION_1", "STABLE_DIFFUSION_2"))
        self.method = settings.word("training_method", "FINE_TUNE", methods)
        self.encoders = [
            key for key in encoders if not self.model.obeys_include or settings.is_on(f"{key}.include", True)
        ]
        self.keys = [self.main, *self.encoders, "effnet_encoder" if self.role == "prior" else "vae"]
        self.keys = ["vae"] if self.method == "FINE_TUNE_VAE" else self.keys
        preset = settings.text("layer_filter_preset") if self.main == "unet" and FILTER not in data else ""
        self.window_filter = _UNET_FILTERS.get(preset, "") if settings.key(FILTER) == FILTER else ""
        self.filters, self.quantised_filters = (
            settings.filters(FILTER, self.window_filter),
            settings.filters(QUANTISED_FILTER),
        )
        self.embeddings = self._embeddings() if self.model.has_embeddings else []

    def all(self) -> list[Part]:
        parts = [self._part(key) for key in self.keys]
        if self.type == "ANIMA":
            source = parts[1].source._replace(part="text_conditioner")
            parts.append(Part("text conditioner", source, "bf16", is_on_card=parts[1].is_on_card))
        return parts

    def dtype(self, key: str) -> str:
        return self.settings.word(f"{key}.weight_dtype", "FLOAT_32", formats.DTYPES)

    def trains(self, key: str) -> bool:
        """Whether the part's own weights, or a LoRA on them, are trained."""
        if self.method not in ("FINE_TUNE", "LORA"):
            return self.method == "FINE_TUNE_VAE"
        can_train = key == self.main or (key in self.encoders and self.model.trains_encoders)
        return can_train and is_trained(self.settings.data, key)

    def can_offload(self, key: str) -> bool:
        return self.model.offloads and key not in ("vae", *self.model.clips.split())

    def share(self, key: str) -> float:
        return offloaded_share(self.settings.data, key) if self.can_offload(key) else 0

    def _part(self, key: str) -> Part:
        settings, dtype, is_main = self.settings, self.dtype(key), key == self.main
        plain, casts = self._formats(key)
        adapters, trains, tokens = [], None, self._tokens(key)
        if self.trains(key) and self.method == "LORA":
            picks, targets = (self._is_target, settings.key(FILTER)) if is_main else (_is_adaptable, "")
            adapters.append(formats.adapter_of(settings, picks, targets))
        elif self.trains(key):
            trains = self._is_tuned if is_main else lambda layer: key != "vae" or layer.name.startswith("decoder.")
        rate = rate_of(settings.data, key) if self.trains(key) and key != "vae" else None
        if tokens and not self.trains(key):
            rate = one_table(settings.data).rate("embedding_learning_rate")
        words = f"{settings.key(f'{key}.offload_fraction')}={self.share(key):g}"
        saves = partial(offloaded_bytes, share=self.share(key))
        return Part(
            self.role if self.role == "transformer" and is_main else _TITLES.get(key, key.replace("_", " ")),
            self._source(key),
            plain,
            casts,
            partial(self._converted, key, is_gguf=dtype in formats.GGUF),
            trains,
            [*adapters, *tokens],
            None if rate is None else rate.value * rates_in(settings.data).scale,
            is_main or self.trains(key) or self._is_run_in_steps(key),
            Swapping(words, saves) if self.share(key) else None,
        )

    def _source(self, key: str) -> Source:
        role, own = self.role if key == self.main else key, f"{key}.model_name"
        if role == "effnet_encoder" or (role in self.model.overridden.split() and self.settings.text(own)):
            return Source(self.settings.key(own), self.settings.text(own), role if key == self.main else "")
        return Source("base_model_name", self.settings.text("base_model_name"), role)

    def _formats(self, key: str) -> tuple[str | None, list[Cast]]:
        """The type of the part's weights, and the layers that have another."""
        settings, dtype, is_main = self.settings, self.dtype(key), key == self.main
        if (self.role if is_main else key) in self.model.fallback.split():
            rest = settings.plain_dtype("fallback_train_dtype", "BFLOAT_16")
        else:
            rest = settings.plain_dtype("train_dtype", "FLOAT_16")
        casts = []
        if dtype in formats.QUANTISERS:
            picks = self._is_quantised if is_main else lambda layer: layer.kind == "linear" and not _is_kept(layer)
            casts.append(formats.quantiser(dtype, picks, settings if is_main else None))
        if key in self.encoders:
            casts.append(Cast(rest, _is_kept))
            if any(not each.is_on("is_output_embedding") for each in self.embeddings):
                casts.append(Cast(settings.plain_dtype("embedding_weight_dtype"), _is_token_table))
        return rest if dtype in formats.QUANTISERS else PLAIN.get(dtype), casts

    def _is_run_in_steps(self, key: str) -> bool:
        """Whether a part whose own weights are frozen is on the card all the same."""
        if key in self.encoders and self.method == "EMBEDDING":
            return self._gets_tokens(key)
        has_inputs = any(not each.is_on("is_output_embedding") for each in self.embeddings)
        is_sdxl_tuned = self.type.startswith("STABLE_DIFFUSION_XL") and self.method == "FINE_TUNE"
        needs_gradients = key in self.encoders and has_inputs and (self._gets_tokens(key) or is_sdxl_tuned)
        return needs_gradients or not self.settings.is_on("latent_caching", True)

    # Embeddings

    def _embeddings(self) -> list[Settings]:
        """Those that are trained."""
        added = self.settings.get("additional_embeddings", [])
        if not isinstance(added, list) or not all(isinstance(each, dict) for each in added):
            raise ConfigError(f"additional_embeddings must be a list of mappings, not {added!r}.")
        keys = ("token_count", "is_output_embedding", "model_name")
        own = {key: self.settings.get(f"embedding.{key}") for key in keys}
        return [
            each for each in map(Settings, added + [own] * (self.method == "EMBEDDING")) if each.is_on("train", True)
        ]

    def _gets_tokens(self, key: str) -> bool:
        return len(parts_of(self.settings.data)) == 2 or self.settings.is_on(f"{key}.train_embedding", True)

    def _tokens(self, key: str) -> list[Adapter]:
        if not (self.embeddings and key in self.encoders and self._gets_tokens(key)):
            return []
        counts, dtype = [each.count("token_count", 1) for each in self.embeddings], "embedding_weight_dtype"

        def shapes(layer: Layer) -> dict[str, tuple[int, int]]:
            return {f"embedding_{index}": (count, layer.shape[1]) for index, count in enumerate(counts)}

        return [Adapter("embedding", self.settings.plain_dtype(dtype), _is_token_table, shapes)]

    # The main part's layers

    def _converted(self, key: str, header: Header, *, is_gguf: bool) -> Header:
        header = models.with_untied_copies(as_diffusers(header), self.type in ("Z_IMAGE", "FLUX_2", "HI_DREAM_FULL"))
        if is_gguf and self._source(key).key != "base_model_name":
            header = {name: _in_bf16(each) if each.dtype in BITS else each for name, each in header.items()}
        if key != self.main:
            return header
        is_filtered = self.trains(key) and "" not in self.filters
        is_sieved = self.dtype(key) in formats.QUANTISERS and "" not in self.quantised_filters
        if (is_filtered or is_sieved) and is_foreign(header):
            raise ConfigError(
                "OneTrainer renames this file's layers as it loads them, so it is not known which of them the layer "
                "filters pick. Name the model's diffusers folder to have it sized."
            )
        if self.method != "LORA":
            return header
        if self.model.fuses_attention and self.settings.get("output_model_format") in _FUSING_FORMATS:
            header = models.with_fused_attention(header, self.type.startswith("PIXART"))
        self._check_targets([models.names_in(layer.name) for layer in layers_of(header) if _is_adaptable(layer)])
        return header

    def _check_targets(self, layers: Sequence[Sequence[str]]) -> None:
        """Raises for a filter with which OneTrainer stops. One that matches nothing at all is found later."""
        key, names = self.settings.key(FILTER), [name for layer in layers for name in layer]
        unused = [pattern for pattern, matches in self.filters.items() if not any(map(matches, names))]
        if 0 < len(unused) < len(self.filters):
            raise WillStopError(f"OneTrainer will stop, because {unused[0]!r} in {key} matches no layer. Remove it.")
        if mixed := [layer for layer in layers if len(set(map(self._matches, layer))) > 1]:
            raise WillStopError(
                f"OneTrainer will stop, because {key} picks only some of {', '.join(mixed[0])}, which this "
                "output_model_format stores as one. Pick them all, or set output_model_format=DIFFUSERS_LORA."
            )

    def _matches(self, name: str) -> bool:
        return any(matches(name) for matches in self.filters.values())

    def _is_target(self, layer: Layer) -> bool:
        return _is_adaptable(layer) and self._matches(models.names_in(layer.name)[0])

    def _is_tuned(self, layer: Layer) -> bool:
        """A fine-tune's filter sees the names of tensors, where `compile` puts a word after a block's number."""
        name = layer.name
        if self.settings.is_on("compile") and (block := BLOCK.search(name)):
            name = f"{name[: block.end()]}checkpoint.{name[block.end() :]}"
        if self._matches(f"{name}.bias") and not self._matches(f"{name}.weight"):
            raise ConfigError("The layer filter picks biases without their weights, which cannot be sized.")
        return layer.name != "pos_embed.pos_embed" and self._matches(f"{name}.weight")  # the first is a buffer

    def _is_quantised(self, layer: Layer) -> bool:
        """The filter does not see the number of a layer that is itself an item of a list."""
        name = re.sub(r"\.\d+$", "", models.names_in(layer.name)[0])
        return layer.kind == "linear" and any(matches(name) for matches in self.quantised_filters.values())


def _is_adaptable(layer: Layer) -> bool:
    return layer.kind in ("linear", "conv") and len(layer.shape) in (2, 4)


def _is_kept(layer: Layer) -> bool:
    """T5's last layer of each block is never quantised."""
    return layer.name.endswith("DenseReluDense.wo")


def _is_token_table(layer: Layer) -> bool:
    return models.is_token_table(layer.name)


def _in_bf16(stored: Stored) -> Stored:
    return stored._replace(dtype="bf16", nbytes=2 * stored.size)
