"""The tensors of a safetensors file or a diffusers folder. No weight is read."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from stepforge.errors import ConfigError, naming
from stepforge.utils.packages import require

WHOLE = "model"  # the name of the only part, where a model has one

_SHARD = re.compile(r"-(\d+)-of-(\d+)")
# How single-file checkpoints begin the names of each part's tensors.
_PREFIXES = {
    "model.diffusion_model.": "unet",
    "first_stage_model.": "vae",
    "vae.": "vae",
    "cond_stage_model.": "text_encoder",
    "conditioner.embedders.0.": "text_encoder",
    "conditioner.embedders.1.": "text_encoder_2",
    "text_encoders.": "text_encoder",
    "model_ema.": "ema",
}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        return int(found[0]) if (found := re.search(r"\d+", self.dtype)) else 8

    @property
    def is_real(self) -> bool:
        return self.dtype.startswith(("F", "BF"))


Part = dict[str, Stored]


def read_model(path: Path) -> dict[str, Part]:
    """By the part's name, such as unet or text_encoder."""
    require("Reading a model", {"safetensors": "safetensors", "numpy": "numpy"})
    if path.is_file() and path.name.endswith(("model_index.json", "config.json", ".index.json")):
        path = path.parent
    if path.is_file():
        return _by_prefix(_read(_with_other_shards(path)))
    if not path.is_dir():
        raise ConfigError(f"There is no file or folder {str(path)!r}. A model on the Hub must be downloaded first.")
    # Beside its parts' folders, a pipeline often holds the same weights again as single files.
    folders = [each for each in sorted(path.iterdir()) if (each / "config.json").is_file() and _files_in(each)]
    if folders and (path / "model_index.json").is_file():
        return {folder.name: _read(_one_variant(folder)) for folder in folders}
    return _by_prefix(_read(_one_variant(path)))


def _files_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("*.safetensors") if not each.name.startswith("."))


def _one_variant(folder: Path) -> list[Path]:
    """diffusers keeps NAME.safetensors and NAME.fp16.safetensors side by side, and loads the first unless told."""
    files = _files_in(folder)
    if not files:
        raise ConfigError(f"{folder} holds no .safetensors file. Other formats have no header that can be read alone.")
    names = {_SHARD.sub("", each.stem): each for each in files}
    if len({name.partition(".")[0] for name in names}) > 1 or (
        len(names) > 1 and not (folder / "config.json").exists()
    ):
        raise ConfigError(f"{folder} holds several models, such as {files[0].name} and {files[-1].name}. Name one.")
    return _with_other_shards(names[min(names, key=len)])


def _with_other_shards(path: Path) -> list[Path]:
    if not (shard := _SHARD.search(path.name)):
        return [path]
    before, after = path.name[: shard.start(1)], path.name[shard.end(1) :]
    paths = []
    for number in range(1, int(shard[2]) + 1):
        paths.append(path.with_name(f"{before}{number:0{len(shard[1])}}{after}"))
        if not paths[-1].is_file():
            raise ConfigError(f"{paths[-1]} is missing, so the model is not whole.")
    return paths


def _read(paths: Iterable[Path]) -> Part:
    from safetensors import SafetensorError, safe_open

    tensors = {}
    for path in paths:
        with naming(path):
            try:
                with safe_open(path, "numpy") as file:  # for torch it would map the file as writable memory
                    for name in file.keys():  # noqa: SIM118
                        view = file.get_slice(name)
                        tensors[name] = Stored(tuple(view.get_shape()), view.get_dtype())
            except SafetensorError as error:
                raise ConfigError(f"it is cut off, damaged or not a safetensors file. {error}") from None
    return tensors


def _by_prefix(tensors: Part) -> dict[str, Part]:
    parts: dict[str, Part] = defaultdict(dict)
    for name, stored in tensors.items():
        prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), "")
        parts[_PREFIXES.get(prefix, WHOLE)][name.removeprefix(prefix)] = stored
    return dict(parts)
