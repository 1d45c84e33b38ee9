"""Finding, reading and writing presets."""

import os
from collections.abc import Sequence
from pathlib import Path

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, nearest
from stepforge.files import write_text
from stepforge.notices import warn
from stepforge.presets.documents import read_document, to_json
from stepforge.presets.native import Preset, from_data, with_overrides

__all__ = ["Preset", "list_presets", "load_preset", "read_preset", "save_preset", "write_preset"]

Source = str | os.PathLike[str]


def load_preset(source: Source, overrides: Sequence[str] = ()) -> OptimizerConfig:
    """The optimizer config in a shipped preset or a file, after any `key=value` overrides."""
    config = read_preset(source, overrides).optimizer
    for sentence in config.advice():
        warn(sentence)
    return config


def save_preset(config: OptimizerConfig, path: Source, *, description: str = "") -> None:
    """Write the fields that are set, as JSON. An existing file is replaced whole or not at all."""
    write_preset(Preset(OptimizerConfig.from_dict(config.to_dict()), description=description), path)


def list_presets() -> dict[str, str]:
    """Each shipped preset's name, and when to choose it."""
    return {name: _read(path).description for name, path in _shipped().items()}


def read_preset(source: Source, overrides: Sequence[str] = ()) -> Preset:
    return with_overrides(_read(_locate(source)), overrides)


def write_preset(preset: Preset, path: Source) -> None:
    try:
        write_text(path, to_json(preset.to_data()))
    except OSError as error:
        raise ConfigError(f"{path}: it cannot be written: {error.strerror or error}.") from None


def _read(path: Path) -> Preset:
    try:
        return from_data(read_document(path).data)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _locate(source: Source) -> Path:
    path, shipped = Path(source).expanduser(), _shipped()
    name = os.fspath(source).casefold().removesuffix(".json")
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return path
    if name in shipped:
        return shipped[name]
    if os.path.exists(path):  # noqa: PTH110
        return path
    looks_like_path = path.suffix or len(path.parts) > 1
    raise ConfigError(
        f"There is no file {str(source)!r}."
        if looks_like_path
        else f"There is no preset or file {str(source)!r}. {nearest(name, shipped)}"
    )


def _shipped() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    in_checkout = package.parent.name == "modules" and (package.parents[1] / "optimizer_configs").is_dir()
    folder = package.parents[1] / "optimizer_configs" if in_checkout else package.parent / "stepforge_presets"
    return {path.stem.casefold(): path for path in sorted(folder.glob("*.json"))}
