"""Writes a config's optimizer into another trainer's file, new or existing."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, naming
from stepforge.notices import note, silenced, warn
from stepforge.options.best import BEST_DEFAULTS
from stepforge.presets.checking import check_edit, note_inherited, warnings_about
from stepforge.presets.formats import surroundings, trainer_file
from stepforge.presets.locating import AnyPath
from stepforge.presets.native import FORMAT_KEY, Preset, with_overrides
from stepforge.presets.request import request_for
from stepforge.presets.saving import Tell, document_at, replace_file
from stepforge.registry import Entry
from stepforge.trainer_files.common.class_file import ClassFile
from stepforge.trainer_files.common.trainer_file import RATE, Reading, Request, TrainerFile
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.script.editing import quoted
from stepforge.trainer_files.kohya.command import for_any_shell
from stepforge.trainer_files.kohya.gui import GuiFile
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile, keys_in
from stepforge.trainer_files.onetrainer.file import OneTrainerFile
from stepforge.trainer_files.recognition import WHAT_IS_READ
from stepforge.utils.files import editing, user_path

# The kind of a new file, by format and syntax.
_NEW: Mapping[str, Mapping[str, type[TrainerFile]]] = {
    "onetrainer": {"json": OneTrainerFile},
    "kohya": {"json": GuiFile, "toml": SdScriptsFile},
}


def export_onetrainer(config: OptimizerConfig, path: AnyPath, *, dry_run: bool = False) -> list[str]:
    """Write the config into a new or existing OneTrainer file. Returns the warnings that it gave."""
    return export(config, path, "onetrainer", dry_run=dry_run)


def export_kohya(config: OptimizerConfig, path: AnyPath, *, dry_run: bool = False) -> list[str]:
    """As `export_onetrainer`, for kohya's trainers. A new file is TOML for the scripts, or JSON for the GUI."""
    return export(config, path, "kohya", dry_run=dry_run)


def export(
    config: OptimizerConfig,
    path: AnyPath,
    format: str | None = None,
    *,
    keeps_ratios: bool = False,
    dry_run: bool = False,
    tell: Tell = note,
) -> list[str]:
    """Write the config into a trainer's file. Without a `format`, the file must exist, and may be any trainer's."""
    with naming(path, "written"), nullcontext() if dry_run else editing():
        document = document_at(user_path(path))
        file = trainer_file(document)
        if file is not None and format not in (None, file.format):
            raise ConfigError(f"it is a {file.form} for {file.title}, so it was left as it is.")
        is_new = file is None and "optimizer" not in document.data
        file = file or _open_as(document, format)
        return write_into(config, file, is_new=is_new, keeps_ratios=keeps_ratios, dry_run=dry_run, tell=tell)


def export_beside_unknown(overrides: Sequence[str], path: AnyPath, *, dry_run: bool = False, tell: Tell = note) -> bool:
    """Write settings of `keep_best` beside an optimizer that no entry stands for. Returns whether that is the case."""
    if not (overrides and all(each.partition("=")[0].strip() in BEST_DEFAULTS for each in overrides)):
        return False
    with naming(path, "written"), nullcontext() if dry_run else editing():
        if not isinstance(file := trainer_file(document_at(user_path(path))), ClassFile):
            return False
        with silenced(), suppress(ConfigError):
            file.entry()
            return False
        config = with_overrides(Preset(OptimizerConfig()), overrides).optimizer  # any entry has these settings
        named = config.named_settings()
        settings = {name: config.settings()[name] for name in named}
        wanted = _as_read(file) | settings
        file.edit(Request(config.entry, settings, named, named, is_switch=False, rescales=False))
        edited = file.document.edited(file.edited_data(), for_others=True)
        if _as_read(type(file)(edited, surroundings())) != wanted:
            raise ConfigError(f"{file.title} would not read the change as it is meant, so it was left as it is.")
        replace_file(file.document, edited, dry_run=dry_run, tell=tell)
    return True


def write_into(
    config: OptimizerConfig,
    file: TrainerFile,
    *,
    is_new: bool = False,
    edits: Collection[str] | None = None,
    keeps_ratios: bool = False,
    dry_run: bool = False,
    tell: Tell = note,
) -> list[str]:
    """Read a trainer's file, edit it to run the config, check the result, and write it. Returns the warnings.

    An `is_new` file names no optimizer yet. `edits` are the settings to write, if not those that the config names.
    With `keeps_ratios`, the other parts' rates change by the same factor as the main one.
    """
    edited, warnings = with_optimizer(
        config, file, file.document.edited, is_new=is_new, edits=edits, keeps_ratios=keeps_ratios
    )
    replace_file(file.document, edited, dry_run=dry_run, tell=tell)
    for sentence in warnings:
        warn(sentence)
    return warnings


def with_optimizer(
    config: OptimizerConfig,
    file: TrainerFile,
    holding: Callable[..., Document],
    *,
    is_new: bool = False,
    edits: Collection[str] | None = None,
    keeps_ratios: bool = False,
) -> tuple[Document, list[str]]:
    """The checked document that `write_into` saves, and its warnings. `holding` makes it from the edited data."""
    before = _read(file, config.entry, is_new=is_new)
    request = request_for(config, file, before, edits, is_new=is_new)
    if not request.changed:
        return file.document, []
    if keeps_ratios and not math.isclose(request.settings[RATE], file.rates().effective):
        request = replace(request, keeps_ratios=True)
    left_out = file.edit(request)
    edited = holding(file.edited_data(), for_others=True)
    after = check_edit(file, edited, request, before, left_out)
    named = config.named_settings()
    note_inherited(file, request, named, before, after)
    return edited, warnings_about(file, named, before, after, left_out)


def kohya_command_line(config: OptimizerConfig) -> str:
    """The flags that have kohya's scripts run the config. They mean the same to sh, cmd and PowerShell."""
    file = SdScriptsFile(Document({}, "toml", "", Path()), surroundings())
    write_into(config, file, is_new=True, dry_run=True, tell=lambda _: None)
    values, rate = file.data, config.settings()["learning_rate"]
    words = ["--optimizer_type", values["optimizer_type"], "--learning_rate", str(rate)]
    words += ["--fused_backward_pass"] * values.get("fused_backward_pass", False)
    words += ["--optimizer_args", *map(for_any_shell, values["optimizer_args"])] if "optimizer_args" in values else []
    return " ".join(map(quoted, words))


def _read(file: TrainerFile, entry: Entry, *, is_new: bool) -> Reading | None:
    """What the file runs before the edit, or None if it is new or its optimizer cannot be read.

    An unreadable optimizer can be replaced. It cannot be edited, since its other settings would be lost.
    """
    with silenced():
        file.rates()  # no edit can do without them, so their error comes first
        is_same_optimizer = False
        try:
            if not is_new:
                is_same_optimizer = file.entry() is entry
                return file.read()
        except ConfigError:
            if is_same_optimizer:
                raise
    return None


def _as_read(file: ClassFile) -> dict[str, object]:
    with silenced():
        return {"class": (file.name(), file.arguments()), **BEST_DEFAULTS, **file.best_settings()}


def _open_as(document: Document, format: str | None) -> TrainerFile:
    """Open a file that is empty, or that no trainer recognises, as a config of the given format."""
    if format is None:
        raise ConfigError(f"it is no trainer's config. {WHAT_IS_READ}" if document.data else "there is no such file.")
    kinds, named = _NEW[format], document.data.get("optimizer")
    if not document.data and document.path.suffix.casefold()[1:] not in kinds:
        raise ConfigError(f"a new {format} config's name must end in .{' or .'.join(kinds)}.")
    may_be_theirs = named is None or (format == "onetrainer" and isinstance(named, dict) and "extra" not in named)
    is_sectioned = any(isinstance(value, dict | list) for value in document.data.values())
    if (
        format == "kohya"
        and is_sectioned
        and keys_in(document).isdisjoint(("learning_rate", "output_dir", "output_name"))
    ):
        may_be_theirs = False  # such as a dataset's file
    if FORMAT_KEY in document.data or document.syntax not in kinds or not may_be_theirs:
        raise ConfigError(f"it is no {format} config, so it was left as it is.")
    return kinds[document.syntax](document, surroundings())
