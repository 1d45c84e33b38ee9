"""Finds the file that a preset's name or path stands for."""

import os
from pathlib import Path

from stepforge.errors import ConfigError, nearest
from stepforge.utils.files import user_path

AnyPath = str | os.PathLike[str]


def locate(source: AnyPath) -> Path:
    """The path of a file or a shipped preset. A file wins over a preset of the same name."""
    path, shipped = user_path(source), shipped_presets()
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


def shipped_presets() -> dict[str, Path]:
    """The path of each shipped preset by its name, in a checkout or an installed package."""
    package = Path(__file__).resolve().parents[1]
    in_checkout = package.parent.name == "modules" and (package.parents[1] / "optimizer_configs").is_dir()
    folder = package.parents[1] / "optimizer_configs" if in_checkout else package.parent / "stepforge_presets"
    return {path.stem.casefold(): path for path in sorted(folder.glob("*.json"))}
