"""The names, shapes and types of the tensors in a model's file. No weight is read."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from stepforge.errors import ConfigError, naming
from stepforge.jobs.layers import BITS, Header, Stored
from stepforge.utils.packages import require

WHOLE = "model"  # the name of the only part, where a file does not tell parts apart
SUFFIXES = (".safetensors", ".sft", ".gguf", ".bin", ".pth", ".pt", ".ckpt")  # in the order that loaders prefer
_PICKLED = SUFFIXES[3:]

# How single-file checkpoints begin the names of each part's tensors.
_PREFIXES = {
    "model.diffusion_model.": "unet",
    "first_stage_model.": "vae",
    "vae.": "vae",
    "cond_stage_model.": "text_encoder",
    "conditioner.embedders.0.": "text_encoder",
    "conditioner.embedders.1.": "text_encoder_2",
    "model_ema.": "ema",
}
_NAMED_ENCODER = re.compile(r"text_encoders\.[^.]+\.")
_REAL = re.compile(r"(b?)(?:f|float)(\d+)", re.IGNORECASE)


def stored(shape: Sequence[int], dtype: str) -> Stored:
    """A tensor whose type is named as safetensors or torch does."""
    bits = int(found[0]) if (found := re.search(r"\d+", dtype)) else 8
    real = _REAL.match(dtype)
    name = ("bf16" if real[1] else f"fp{bits}") if real else dtype.lower()
    return Stored(tuple(shape), name, math.prod(shape) * bits // 8, is_weight=name in BITS)


def read_file(path: Path) -> Header:
    with naming(path):
        status = path.stat()
        return _read(path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=64)  # the search for a cure sizes a job many times
def _read(path: Path, *version: int) -> Header:
    suffix = path.suffix.casefold()
    return _gguf(path) if suffix == ".gguf" else _pickled(path) if suffix in _PICKLED else _safetensors(path)


def _safetensors(path: Path) -> Header:
    require("Reading a model", {"safetensors": "safetensors", "numpy": "numpy"})
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:  # for torch it would map the file as writable memory
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: stored(view.get_shape(), view.get_dtype()) for name, view in views.items()}
    except SafetensorError as error:
        raise ConfigError(f"it is cut off, damaged or not a safetensors file. {error}") from None


def _gguf(path: Path) -> Header:
    require("Reading a GGUF file", {"gguf": "gguf"})
    from gguf import GGUFReader

    try:
        tensors = GGUFReader(path).tensors
    except (ValueError, LookupError, OverflowError):
        raise ConfigError("it is cut off, damaged or not a GGUF file.") from None
    return {
        each.name: stored(each.shape.tolist()[::-1], each.tensor_type.name)._replace(
            nbytes=int(each.n_bytes), is_weight=not re.fullmatch(r"I\d+", each.tensor_type.name)
        )
        for each in tensors
    }


def _pickled(path: Path) -> Header:
    import torch

    try:
        loaded = torch.load(path, map_location="meta", weights_only=True, mmap=True)
        tensors = {str(name): each for name, each in loaded.get("state_dict", loaded).items() if torch.is_tensor(each)}
    except Exception:  # unpickling a damaged file can raise anything
        raise ConfigError(
            "it is damaged, in torch's oldest format, or holds code, which is not run here. Use a safetensors file."
        ) from None
    return {name: stored(each.shape, str(each.dtype).removeprefix("torch.")) for name, each in tensors.items()}


def parts_in(header: Header) -> dict[str, Header]:
    """The parts of a single file by their names in a pipeline, with the prefix taken off each tensor's name."""
    named = {found[0] for name in header if (found := _NAMED_ENCODER.match(name))}
    in_order = sorted(named, key=lambda prefix: ("clip_l" not in prefix, "clip_g" not in prefix, prefix))
    numbered = {prefix: f"text_encoder_{number}".removesuffix("_1") for number, prefix in enumerate(in_order, 1)}
    prefixes = _PREFIXES | numbered
    parts: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in header.items():
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        parts[prefixes.get(prefix, WHOLE)][name.removeprefix(prefix)] = tensor
    return dict(parts)
