"""The job of one of musubi-tuner's scripts (commit 30c658c). It always caches latents and text beforehand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from stepforge.jobs.contents import Contents
from stepforge.jobs.headers import stored
from stepforge.jobs.job import Job, Part, Source
from stepforge.jobs.layers import Header, Layer
from stepforge.jobs.layouts import as_diffusers
from stepforge.jobs.reader import Edit, Hazard
from stepforge.jobs.trainers.kohya import weights
from stepforge.jobs.trainers.kohya.arguments import CACHE_TEXT
from stepforge.jobs.trainers.kohya.networks import KOHYAS_LYCORIS, Network, Targets
from stepforge.jobs.trainers.kohya.reader import FP8_PRICE, SWAP, KohyaReader, stops
from stepforge.jobs.trainers.kohya.weights import Blocks, in_halves
from stepforge.trainer_files.kohya.names import FUSED


def _in_proportion(count: int, lengths: Sequence[int]) -> Sequence[int]:
    """FLUX.2 swaps the same share of both lists, and then trades one double block for two single ones."""
    doubles, singles = lengths
    double = round(count / (1 + singles / doubles / 2))
    single = round(double * singles / doubles)
    if 2 * doubles < singles:
        traded = -max(0, min(double, double - doubles + 2))
    else:
        traded = max(0, min(single // 2, (single - singles + 3) // 2))
    return (double + traded, single - 2 * traded) if double else (singles < doubles, singles >= doubles)


class _Model(NamedTuple):
    sign: str  # a regex that its header matches, and no later model's
    module: str
    lists: str  # of the blocks that are adapted and swapped
    spare: int
    unadapted: str
    unscaled: str = ""  # the layers of those blocks that fp8_scaled leaves. Empty if the model has no such mode
    further: str = ""  # other blocks that are adapted and scaled


_TWO, _PACKED = "double_blocks single_blocks", "transformer_blocks single_transformer_blocks"
# By the start of their scripts' names.
_MODELS = {
    "hv_1_5": _Model("^byt5_in", "lora_hv_1_5", "double_blocks", 3, "_in", "norm|_emb"),
    "hv": _Model("individual_token_refiner", "lora", _TWO, 1, "img_mod|txt_mod|modulation"),
    "flux_2": _Model("^double_stream_modulation", "lora_flux_2", _TWO, 2, "norm", "norm"),
    "flux_kontext": _Model("^single_blocks", "lora_flux", _TWO, 2, "norm", "norm|mod"),
    "fpack": _Model("^clean_x_embedder", "lora_framepack", _PACKED, 1, "norm", "norm"),
    "qwen_image": _Model(
        r"^transformer_blocks\.0\.img_mod", "lora_qwen_image", "transformer_blocks", 1, "_mod_", "norm"
    ),
    "zimage": _Model(
        "^noise_refiner", "lora_zimage", "layers", 2, "_modulation|_refiner", "_modulation", r"|\w+_refiner"
    ),
    "krea2": _Model("^txtfusion", "lora_krea2", "blocks", 2, r"\Z.", r"mod\.|norm"),
    "wan": _Model("^patch_embedding", "lora_wan", "blocks", 1, "norm", "norm|modulation"),
}


class MusubiReader(KohyaReader):
    @cached_property
    def family(self) -> str:
        """The model, as the script's name, the network or the header shows it. Empty if it is none of the table's."""
        if script := self.arguments.script:
            return next((name for name in _MODELS if script.startswith(f"{name}_train")), "")
        module = self.arguments.text("network_module").rpartition("networks.")[2]
        if module.startswith("lora"):
            return next((name for name, model in _MODELS.items() if model.module == module), "")
        return self.told_by_header(self._source("dit"), {name: model.sign for name, model in _MODELS.items()})

    @cached_property
    def _is_network(self) -> bool:
        script, get = self.arguments.script, self.arguments.get
        return "network" in script if script else bool(get("network_module") or get("network_dim"))

    @property
    def script(self) -> str:
        return f"{self.family}_train{'_network' * self._is_network}" * bool(self.family)

    @property
    def takes(self) -> list[str]:
        if self._is_network:
            return [SWAP, CACHE_TEXT, "fp8_base", *["fp8_scaled"] * (self.family != "hv")]
        return [SWAP, CACHE_TEXT, "full_bf16", "full_fp16" if self.family == "hv" else FUSED]

    @property
    def blocks(self) -> Blocks | None:
        if (model := _MODELS.get(self.family)) is None:
            return None
        blocks = Blocks(model.lists, model.spare, moves_norms=False)
        shares = _in_proportion if self.family == "flux_2" else partial(in_halves, more=1)
        return replace(blocks, shares=shares) if " " in model.lists else blocks

    def _source(self, key: str) -> Source:
        return Source(key, self.arguments.text(key), "transformer")

    def job(self) -> Job:
        arguments, part = self.arguments, Part("transformer", self._source("dit"))
        if not self.blocks:
            return self.job_of([part], [self.why_untold(part.source)])
        part = replace(part, converts=self._loaded, swapping=self.blocks.swapping(arguments.whole(SWAP)))
        unknown = ["stepforge cannot size block_swap_h2d_only."] * bool(
            part.swapping and arguments.is_on("block_swap_h2d_only")
        )
        if not self._is_network:
            return self.job_of([replace(part, dtype=self.trained_type, trains=self._is_trained)], unknown)
        model = _MODELS[self.family]
        inside = rf"^({model.lists.replace(' ', '|')}{model.further})\."
        # Flux's modulation is left out only until the user gives patterns of their own.
        is_usual = self.family == "flux_kontext" and "exclude_patterns" not in arguments.network
        targets = Targets(
            f"networks.{model.module}", "" if self.family == "krea2" else inside, model.unadapted + "|mod" * is_usual
        )
        network = Network(arguments, targets, self.family, "fp32")
        unknown += network.unknown(KOHYAS_LYCORIS * (self.family != "krea2"))
        if self.family == "zimage" and not (arguments.get("mixed_precision") or self.is_on("fp8_base")):
            unknown.append("Without mixed_precision, the model's type comes from accelerate's own settings.")
        part = replace(part, dtype=self._frozen_type, adapters=network.on_denoiser())
        if self.is_on("fp8_scaled"):
            part = replace(part, dtype=None, casts=[weights.scaled_fp8(f"{inside}(?!.*({model.unscaled}))")])
        if not (self.family == "wan" and arguments.get("dit_high_noise")):
            return self.job_of([part], unknown)
        stays = not (part.swapping or arguments.is_on("offload_inactive_dit"))
        other = replace(part, name="high-noise transformer", source=self._source("dit_high_noise"), is_on_card=stays)
        return self.job_of([part, replace(other, adapters=(), swapping=None)], unknown)

    @property
    def _frozen_type(self) -> str | None:
        if self.is_on("fp8_base"):
            return "fp8"
        if self.family.startswith("hv") and self.arguments.text("dit_dtype") in ("float32", "fp32", "float"):
            return "fp32"
        return {"zimage": self.mixed, "wan": None, "fpack": None, "flux_kontext": None}.get(self.family, "bf16")

    def _is_trained(self, layer: Layer) -> bool:
        wanted = self.family == "hv" and self.arguments.get("trainable_modules")
        return not wanted or any(
            str(each) in f"{layer.name}." for each in (wanted if isinstance(wanted, list) else [wanted])
        )

    def _loaded(self, header: Header) -> Header:
        if self.is_on("fp8_scaled"):
            weights.unquantised(header)
        elif self.family == "wan" and (first := header.get("blocks.0.cross_attn.k.weight")):
            dtype = "bf16" if first.dtype == "fp8" else first.dtype  # all of Wan takes the type of its blocks
            return {name: stored(each.shape, dtype.replace("fp", "f")) for name, each in header.items()}
        return as_diffusers(header) if self.family == "zimage" else header

    def scripts_hazards(self) -> Iterator[Hazard]:
        yield from super().scripts_hazards() if self.family else ()
        if self.family and self.is_on("fp8_scaled") and not self.is_on("fp8_base"):
            yield stops("fp8_scaled needs fp8_base", fp8_base=True)
        if self.family and not (self.arguments.get("optimizer_type") or self.file.takes_all):
            yield stops("musubi-tuner has no default for optimizer_type", optimizer_type="AdamW")
        if self.family == "krea2" and self.is_on("fp8_base") and not self.is_on("fp8_scaled"):
            yield stops("Krea 2 takes fp8_base only with fp8_scaled", fp8_scaled=True)

    def savings(self, job: Job, contents: Sequence[Contents]) -> Sequence[Sequence[Edit]]:
        """Scaled fp8 is the more exact, and the plain one takes a model that is in fp8 already."""
        modes = [{"fp8_base": True, "fp8_scaled": True}] * ("fp8_scaled" in self.takes) + [{"fp8_base": True}]
        fp8 = [Edit(keys, price=FP8_PRICE) for keys in modes if self._is_network]
        can_swap = not self.arguments.is_on("offload_inactive_dit")
        return [*self.optimizers_savings(job), fp8, self.swaps(contents) * can_swap]
