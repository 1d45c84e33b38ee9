"""Which of a model's tensors a run trains, and what the run then keeps in memory."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from stepforge.errors import ConfigError, nearest
from stepforge.factory.memory import Footprint, footprint
from stepforge.presets import Preset
from stepforge.sizing.headers import WHOLE, Part
from stepforge.stages.slots import Shape

_DENOISERS = ("unet", "transformer", "prior", WHOLE)
_IN_BLOCK = re.compile(r"(^|\.)\d+(\.|$)")
_EMBEDDING = re.compile(r"embed|(^|[._])emb([._]|$)|relative_attention_bias")


@dataclass(frozen=True)
class Job:
    """`frozen_bits` is for the weights under a LoRA. None leaves them as they are in the file, or at `precision`."""

    tensors: Part
    preset: Preset
    frozen_bits: int | None = None

    @property
    def rank(self) -> int:
        return self.preset.train_settings.lora_rank

    @property
    def precision(self) -> str:
        """Unless it is given, a LoRA is in fp32, as trainers keep it, and a whole model is as its file has it."""
        is_wide = self.rank or 2 * _size(self.tensors, least_bits=32) > _size(self.tensors)
        return str(self.preset.training.get("precision", "fp32" if is_wide else "bf16"))

    @property
    def trained(self) -> dict[str, Shape]:
        if not self.rank:
            shapes = {name: each.shape for name, each in self.tensors.items() if each.is_real}
            outer = [name for name in shapes if len(shapes[name]) > 1 and not _IN_BLOCK.search(name)]
            # Muon leaves out a model's first and last layer, and a header is in alphabetical order.
            return {name: shapes[name] for name in (*outer[:1], *sorted(shapes.keys() - {*outer}), *outer[1:])}
        trained: dict[str, Shape] = {}
        for layer, (outputs, inputs, *kernel) in self._adapted().items():
            trained[f"{layer}.lora_A.weight"] = (self.rank, inputs, *kernel)
            trained[f"{layer}.lora_B.weight"] = (outputs, self.rank, *(1 for _ in kernel))
        return trained

    def footprint(self) -> Footprint:
        most = 16 if self.precision == "bf16" else 64
        frozen = sum(
            each.size * ((self.frozen_bits or min(each.bits, most)) if each.is_real else each.bits) // 8
            for each in self.tensors.values()
            if self.rank or not each.is_real
        )
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        accumulates = self.preset.train_settings.accumulation > 1
        return footprint(self.preset.optimizer, self.trained, dtype, frozen_bytes=frozen, accumulates=accumulates)

    def _adapted(self) -> dict[str, Shape]:
        layers = {
            name.removesuffix(".weight"): each.shape
            for name, each in self.tensors.items()
            if name.endswith(".weight") and len(each.shape) > 1 and not _EMBEDDING.search(name)
        }
        if "lora_targets" not in self.preset.training:
            found: dict[str, Shape] = {
                name: shape for name, shape in layers.items() if len(shape) == 2 and _IN_BLOCK.search(name)
            }
            if not found:
                raise ConfigError("The model has no linear layer in a numbered block. Name some with lora_targets=.")
            return found
        layers = {
            name.removesuffix(".weight"): each.shape for name, each in self.tensors.items() if len(each.shape) > 1
        }
        return {name: layers[name] for name in self.preset.train_settings.lora_layers(list(layers))}


def chosen_parts(parts: Mapping[str, Part], names: Sequence[str] = ()) -> list[str]:
    """Those that are named, or else the denoiser."""
    parts = {name: part for name, part in parts.items() if any(each.is_real and each.size for each in part.values())}
    if not parts:
        raise ConfigError("The model holds no weights that can be trained.")
    for name in names:
        if name not in parts:
            raise ConfigError(f"The model has no part {name!r}, only {', '.join(parts)}. {nearest(name, parts)}")
    denoiser = next((name for name in _DENOISERS if name in parts), None)
    if not names and denoiser is None and len(parts) > 1:
        raise ConfigError(f"The model has no unet or transformer. Choose among {', '.join(parts)} with --train.")
    return list(dict.fromkeys(names)) or [denoiser or next(iter(parts))]


def tensors_of(parts: Mapping[str, Part], names: Sequence[str]) -> Part:
    tensors = {f"{part}." * (len(names) > 1) + name: each for part in names for name, each in parts[part].items()}
    if 2 * sum(each.size for each in tensors.values() if not each.is_real) > _size(tensors):
        raise ConfigError("The model is quantised, which hides its shapes. Name its full version, with --frozen-bits.")
    return tensors


def _size(tensors: Part, least_bits: int = 0) -> int:
    return sum(each.size for each in tensors.values() if each.bits >= least_bits)
