"""Finding, reading and writing presets."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, naming, nearest
from stepforge.notices import note, silenced, warn
from stepforge.options import OPTIONS
from stepforge.presets.export import export_kohya, export_onetrainer, write_into
from stepforge.presets.formats import preset_in, read, trainer_file
from stepforge.presets.locating import AnyPath, locate, shipped_presets
from stepforge.presets.native import (
    FORMAT_KEY,
    KEYS,
    Preset,
    data_of,
    edited_data,
    spelled_for,
    with_others_edits,
    with_overrides,
)
from stepforge.presets.saving import Tell, document_at, replace_file
from stepforge.trainer_files.common.trainer_file import FileFormat
from stepforge.trainer_files.documents import Document, new_document, read_document, to_text
from stepforge.utils.files import editing, user_path, write_text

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

_PROFILE = "profile-"
_ROUNDING = "stochastic_rounding"


def load_preset(source: AnyPath, overrides: Sequence[str] = ()) -> OptimizerConfig:
    """The optimizer in a shipped preset, a preset file or a trainer's config, after `key=value` overrides."""
    config = read_preset(source, overrides).optimizer
    for sentence in config.advice():
        warn(sentence)
    return config


def load_profile(name: str, shuffle: bool = False, no_schedule: bool = False) -> OptimizerConfig:
    """Load one of the six profiles. `shuffle` switches weight decay off, and a profile's own `no_schedule` wins."""
    profiles = {key.removeprefix(_PROFILE): path for key, path in shipped_presets().items() if key.startswith(_PROFILE)}
    if str(name).strip().casefold() not in profiles:
        raise ConfigError(f"There is no profile {name!r}. {nearest(name, profiles)}")
    values = {"no_schedule": no_schedule, **read(profiles[name.strip().casefold()]).optimizer.to_dict()}
    if OPTIONS["no_schedule"].check(shuffle, "shuffle"):
        values["weight_decay"] = 0.0
    return OptimizerConfig.from_dict(values)


def save_preset(config: OptimizerConfig, path: AnyPath, *, description: str = "") -> None:
    """Write the config's set fields atomically, as JSON unless the name ends in .yaml or .toml."""
    write_preset(Preset(OptimizerConfig.from_dict(config.to_dict()), description=description), path)


def list_presets() -> dict[str, str]:
    """Each shipped preset's name, and when to choose it."""
    return {name: read(path).description for name, path in shipped_presets().items()}


def read_preset(source: AnyPath, overrides: Sequence[str] = ()) -> Preset:
    """As `load_preset`, but returns the whole preset, with its training settings and origin."""
    return with_overrides(read(locate(source)), overrides)


def write_preset(preset: Preset, path: AnyPath) -> None:
    """Replace a preset's whole file. `write_back` edits one instead, and keeps a backup."""
    target = user_path(path)
    syntax = new_document(target).syntax
    with naming(path, "written"), editing():
        _require_replaceable(_document_to_save_over(target))
        write_text(target, to_text(spelled_for(syntax, preset.to_data()), syntax))


def write_back(
    preset: Preset,
    path: AnyPath,
    *,
    opened: OptimizerConfig | None = None,
    keeps_ratios: bool = False,
    dry_run: bool = False,
    tell: Tell = note,
) -> None:
    """Save into a preset's or a trainer's file, in its own format, changing only the keys that must change.

    Given the config that was `opened` from a trainer's file, only the settings edited since then are written. Changes
    that another program has saved in the file since it was read are kept.
    """
    target = user_path(path)
    with naming(path, "written"), nullcontext() if dry_run else editing():
        old = _document_to_save_over(target)
        file = trainer_file(old)
        if preset.as_read and preset.is_from(target) and old.data:
            with silenced():
                current = preset_in(old)
            if current != preset.as_read[1]:
                preset, opened = with_others_edits(preset, preset.as_read[1], current), opened and current.optimizer
        if file is None:
            _require_replaceable(old)
            with silenced():
                data = edited_data(data_of(old), preset) if old.data else preset.to_data()
            replace_file(old, old.edited(spelled_for(old.syntax, data)), dry_run=dry_run, tell=tell)
            return
        if (edits := _edited_settings(preset, opened, target)) == []:
            replace_file(old, old, dry_run=dry_run, tell=tell)
        else:
            write_into(preset.optimizer, file, edits=edits, keeps_ratios=keeps_ratios, dry_run=dry_run, tell=tell)
        if preset.training:
            warn(
                f"Only the optimizer is written for {file.title}, so these are left out: {', '.join(preset.training)}."
            )


def format_at(path: AnyPath) -> FileFormat | None:
    """The format of a config file, or None if it is unreadable. All trainers with kohya's keys give "kohya"."""
    try:
        file = trainer_file(read_document(user_path(path)))
    except ConfigError:
        return None
    return file.format if file else "stepforge"


def _edited_settings(preset: Preset, opened: OptimizerConfig | None, target: Path) -> list[str] | None:
    """The settings that `write_back` is to write into a trainer's file, or None for all that the config names."""
    config, origin = preset.optimizer, preset.origin
    if opened is not None and opened.entry is config.entry:
        was, now = opened.settings(), config.settings()
        return [name for name in was if was[name] != now[name]]
    if origin is None or origin.config.entry is not config.entry or not preset.is_from(target):
        return None
    # If the file's class rounds to nearest, the config says so too, although the user has not asked for that.
    is_inherited = origin.settings.get(_ROUNDING) is False and _ROUNDING not in preset.overridden
    named = config.named_settings()
    return [name for name in named if name != _ROUNDING] if is_inherited and named.get(_ROUNDING) is False else None


def _document_to_save_over(path: Path) -> Document:
    try:
        return document_at(path)
    except ConfigError as error:
        raise ConfigError(f"{error} It may be another trainer's config, so it was left as it is.") from None


def _require_replaceable(document: Document) -> None:
    """Refuse to overwrite a file that is not a preset."""
    if trainer_file(document) is not None:
        raise ConfigError("it is another trainer's config, and a preset would replace all of it. Export instead.")
    if FORMAT_KEY not in document.data and not document.data.keys() <= {*KEYS}:
        raise ConfigError("it holds something other than a preset, so it was left as it is.")
