"""Writes a config's optimizer into another trainer's file, new or existing."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, naming
from stepforge.notices import note, warn
from stepforge.presets.formats import surroundings, trainer_file
from stepforge.presets.locating import AnyPath
from stepforge.presets.native import FORMAT_KEY
from stepforge.presets.saving import Tell, document_at, rewritten, write_into
from stepforge.trainer_files.common.trainer_file import TrainerFile
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.script.editing import quoted
from stepforge.trainer_files.kohya.command import for_any_shell
from stepforge.trainer_files.kohya.gui import GuiFile
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile, keys_in
from stepforge.trainer_files.onetrainer.file import OneTrainerFile
from stepforge.trainer_files.recognition import WHAT_IS_READ
from stepforge.utils.files import editing, user_path

# What a new file becomes, by its syntax.
_NEW: Mapping[str, Mapping[str, type[TrainerFile]]] = {
    "onetrainer": {"json": OneTrainerFile},
    "kohya": {"json": GuiFile, "toml": SdScriptsFile},
}


def export_onetrainer(config: OptimizerConfig, path: AnyPath, *, dry_run: bool = False) -> list[str]:
    """Warns of what the file cannot carry, and returns those sentences."""
    return export(config, path, "onetrainer", dry_run=dry_run)


def export_kohya(
    config: OptimizerConfig, path: AnyPath, *, edits_only: bool = False, dry_run: bool = False
) -> list[str]:
    """As `export_onetrainer`. A new file is TOML for the scripts, or JSON for the GUI.

    A file always keeps its class where that can run the config, so `edits_only` makes no difference.
    """
    return export(config, path, "kohya", dry_run=dry_run)


def export(
    config: OptimizerConfig, path: AnyPath, format: str | None = None, *, dry_run: bool = False, tell: Tell = note
) -> list[str]:
    """Without a `format`, into an existing config of any trainer."""
    with naming(path, "written"), nullcontext() if dry_run else editing():
        document = document_at(user_path(path))
        file = trainer_file(document)
        if file is not None and format not in (None, file.format):
            raise ConfigError(f"it is a {file.form} for {file.title}, so it was left as it is.")
        is_new = file is None and "optimizer" not in document.data
        return write_into(config, file or _unclaimed(document, format), is_new=is_new, dry_run=dry_run, tell=tell)


def kohya_command_line(config: OptimizerConfig) -> str:
    """The flags that have kohya's scripts run the config. They mean the same to sh, cmd and PowerShell."""
    document, sentences = rewritten(
        config, SdScriptsFile(Document({}, "toml", "", Path()), surroundings()), is_new=True
    )
    for sentence in sentences:
        warn(sentence)
    values, rate = document.data, config.settings()["learning_rate"]
    words = ["--optimizer_type", values["optimizer_type"], "--learning_rate", str(rate)]
    words += ["--fused_backward_pass"] * values.get("fused_backward_pass", False)
    words += ["--optimizer_args", *map(for_any_shell, values["optimizer_args"])] if "optimizer_args" in values else []
    return " ".join(map(quoted, words))


def _unclaimed(document: Document, format: str | None) -> TrainerFile:
    """A trainer's file may hold nothing yet that shows whose it is."""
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
