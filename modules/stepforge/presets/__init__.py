"""Finding, reading and writing presets."""

import os
from collections.abc import Sequence
from pathlib import Path

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, nearest
from stepforge.files import user_path, write_text
from stepforge.notices import warn
from stepforge.options import OPTIONS
from stepforge.presets import kohya, onetrainer
from stepforge.presets.documents import read_document, to_text
from stepforge.presets.export import export_kohya, export_onetrainer
from stepforge.presets.formats import Format, format_of
from stepforge.presets.native import FORMAT_KEY, KEYS, Preset, from_data, with_overrides

__all__ = [
    "Preset",
    "export_kohya",
    "export_onetrainer",
    "format_at",
    "list_presets",
    "load_preset",
    "load_profile",
    "read_preset",
    "save_preset",
    "write_back",
    "write_preset",
]

Source = str | os.PathLike[str]
_PROFILE = "profile-"


def load_preset(source: Source, overrides: Sequence[str] = ()) -> OptimizerConfig:
    """The optimizer in a shipped preset, or in our own, OneTrainer's or kohya's file, after `key=value` overrides."""
    config = read_preset(source, overrides).optimizer
    for sentence in config.advice():
        warn(sentence)
    return config


def load_profile(name: str, shuffle: bool = False, no_schedule: bool = False) -> OptimizerConfig:
    """One of six fixed configs. `shuffle` switches weight decay off. A profile's own `no_schedule` wins."""
    profiles = {key.removeprefix(_PROFILE): path for key, path in _shipped().items() if key.startswith(_PROFILE)}
    if str(name).strip().casefold() not in profiles:
        raise ConfigError(f"There is no profile {name!r}. {nearest(name, profiles)}")
    values = {"no_schedule": no_schedule, **_read(profiles[name.strip().casefold()]).optimizer.to_dict()}
    if OPTIONS["no_schedule"].check(shuffle, "shuffle"):
        values["weight_decay"] = 0.0
    return OptimizerConfig.from_dict(values)


def save_preset(config: OptimizerConfig, path: Source, *, description: str = "") -> None:
    """Write the fields that are set, as JSON unless the name ends in .yaml or .toml. It is all or nothing."""
    write_preset(Preset(OptimizerConfig.from_dict(config.to_dict()), description=description), path)


def list_presets() -> dict[str, str]:
    """Each shipped preset's name, and when to choose it."""
    return {name: _read(path).description for name, path in _shipped().items()}


def read_preset(source: Source, overrides: Sequence[str] = ()) -> Preset:
    return with_overrides(_read(_locate(source)), overrides)


def write_preset(preset: Preset, path: Source) -> None:
    target = user_path(path)
    try:
        _require_replaceable(target)
        write_text(target, to_text(preset.to_data(), target.suffix))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except OSError as error:
        raise ConfigError(f"{path}: it cannot be written: {error.strerror or error}.") from None


def write_back(preset: Preset, path: Source) -> None:
    """Save in the format that the file already has."""
    found = format_at(path)
    if found == "kohya":
        export_kohya(preset.optimizer, path, edits_only=True)
    elif found == "onetrainer":
        export_onetrainer(preset.optimizer, path)
    else:
        write_preset(preset, path)


def format_at(path: Source) -> Format | None:
    """None where there is no readable config."""
    try:
        return format_of(read_document(user_path(path)))
    except ConfigError:
        return None


def _require_replaceable(path: Path) -> None:
    """A preset replaces all of a file, so it may take the place of nothing but another."""
    if not (path.is_file() and path.stat().st_size):
        return
    try:
        document = read_document(path)
    except ConfigError as error:
        raise ConfigError(f"{error} It may be another trainer's config, so it was left as it is.") from None
    if format_of(document) != "stepforge":
        raise ConfigError("it is another trainer's config, and a preset would replace all of it. Export instead.")
    if FORMAT_KEY not in document.data and not document.data.keys() <= {*KEYS}:
        raise ConfigError("it holds something other than a preset, so it was left as it is.")


def _read(path: Path) -> Preset:
    try:
        document = read_document(path)
        found = format_of(document)
        if found == "stepforge":
            return from_data(document.data)
        return Preset((kohya if found == "kohya" else onetrainer).read(document.data))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _locate(source: Source) -> Path:
    path, shipped = user_path(source), _shipped()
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
