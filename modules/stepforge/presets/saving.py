"""The one way in which a user's file is changed: checked first, told key by key, and with a backup."""

import math
import os
import stat
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import note, silenced, warn
from stepforge.options.auxiliary import as_written
from stepforge.presets.formats import trainer_file
from stepforge.presets.request import request_for
from stepforge.trainer_files.common.libraries import path_of
from stepforge.trainer_files.common.trainer_file import FROM_PRESET, RATE, Reading, Request, TrainerFile, defaults_of
from stepforge.trainer_files.documents import Document, new_document, read_document
from stepforge.trainer_files.documents.changes import changes_between, shown
from stepforge.utils.files import atomic_writer, back_up

Tell = Callable[[str], object]


def document_at(path: Path) -> Document:
    """An empty one where there is no file yet."""
    if os.path.exists(path) and not (path.is_file() and path.stat().st_size == 0):  # noqa: PTH110
        return read_document(path)
    return new_document(path)


def write_into(
    config: OptimizerConfig,
    file: TrainerFile,
    *,
    is_new: bool = False,
    edits: Collection[str] | None = None,
    dry_run: bool = False,
    tell: Tell = note,
) -> list[str]:
    """Warns of what the file cannot carry, and returns those sentences.

    An `is_new` file names no optimizer yet. `edits` are the settings to write, if not those that the config names.
    """
    edited, sentences = rewritten(config, file, is_new=is_new, edits=edits)
    replace_file(file.document, edited, dry_run=dry_run, tell=tell)
    for sentence in sentences:
        warn(sentence)
    return sentences


def rewritten(
    config: OptimizerConfig, file: TrainerFile, *, is_new: bool, edits: Collection[str] | None = None
) -> tuple[Document, list[str]]:
    if edits is not None and not edits:
        return file.document, []
    with silenced():
        file.rates()  # without them nothing can be written, so that error is the one to show
        before = None if is_new else _reading_before(config, file)
    request = request_for(config, file, before, edits, is_new=is_new)
    if not request.changed:
        return file.document, []
    left_out = file.edit(request)
    edited = file.document.edited(file.edited_data(), for_others=True)
    reading = _checked(edited, file, request, {*left_out, *file.derived})
    if faults := [fault for fault in reading.faults if before is None or fault not in before.faults]:
        raise ConfigError(f"it was left as it is, because {file.title} would not run it after the change: {faults[0]}.")
    if request.keeps_small_updates and file.trains_16_bits and not reading.keeps_small_updates:
        raise ConfigError(f"it was left as it is, because {_about_lost_updates(file, request)}")
    after = reading.config.settings()
    was_fused = before is not None and before.config.settings().get("fused_back_pass")
    if was_fused and not after.get("fused_back_pass") and "fused_back_pass" not in config.to_dict():
        cause = f"{file.title} has no fused back pass for this optimizer"
        file.warnings.append(f"{cause}, so fused_back_pass is off and the run needs more memory.")
        left_out = [name for name in left_out if name != "fused_back_pass"]
    named, usual = config.named_settings(), defaults_of(request.entry)
    others = [
        f"{as_written(name)}={shown(after[name])}" for name in usual if name not in named and after[name] != usual[name]
    ]
    hides_some = before is not None and FROM_PRESET in before.sources.values()
    if others and (hides_some or (request.is_switch and (file.document.data or request.entry.library))):
        note(f"The config does not name these, so they are the file's or its trainer's: {', '.join(others)}.")
    sentences = (
        [f"{file.title} has no place for these, so they are left out: {', '.join(map(as_written, left_out))}."]
        if left_out
        else []
    )
    return edited, sentences + file.warnings


def replace_file(old: Document, new: Document, *, dry_run: bool, tell: Tell) -> None:
    path, changes = old.path, changes_between(old.data, new.data)
    if not changes:
        tell(f"{path} needs no change.")
        return
    lines = "".join(f"\n  {line}" for change in changes for line in change.lines())
    if old.data and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise ConfigError("it is read-only, so it was left as it is.")
    if dry_run:
        tell(f"Nothing was written. {path} would {'change' if old.data else 'be created'}:{lines}")
        return
    content = new.to_bytes()
    if document_at(path).text != old.text:
        raise ConfigError("another program has just saved it, so it was left as it is. Try again.")
    backup = back_up(path) if old.data else None
    with atomic_writer(path) as stream:
        stream.write(content)
    tell(f"Changed {path}, and kept the old file as {backup.name}:{lines}" if backup else f"Created {path}.")


def _about_lost_updates(file: TrainerFile, request: Request) -> str:
    name = request.entry.name
    cause = f"it trains 16-bit weights, and {name} in {file.title} would round their small updates away."
    if not request.entry.on_core:
        return f"{cause} Choose an optimizer on stepforge's core, such as ADAMW, or train fp32 weights."
    if request.wants_library:
        cure = "Leave use_library off"
    else:
        cure = "Set use_stepforge to on" if file.is_attached else f"Run {file.attach_command} first"
    return f"{cause} {cure}, or add stochastic_rounding=false to accept that."


def _reading_before(config: OptimizerConfig, file: TrainerFile) -> Reading | None:
    """What cannot be read may give way to another optimizer. An edit of the same one would lose its other settings."""
    is_edit = False
    try:
        is_edit = file.entry() is config.entry
        return file.read()
    except ConfigError:
        if is_edit:
            raise
        return None


def _checked(edited: Document, file: TrainerFile, request: Request, excused: set[str]) -> Reading:
    """Read the new text as any file is read, and refuse it unless the trainer would run what was asked for."""
    try:
        with silenced():
            again = trainer_file(edited)
            if again is None or again.format != file.format:
                raise ConfigError(f"nothing would show any more that it is for {file.title}.")
            after = again.read()
    except ConfigError as error:
        raise ConfigError(f"it was left as it is, because it could not be read after the change: {error}") from None
    entry, settings = after.config.entry, after.config.settings()
    if entry is not request.entry and path_of(entry) != path_of(request.entry):
        raise ConfigError(f"{file.title} would run {entry.name} and not {request.entry.name}, so it was left as it is.")
    excused = excused if RATE in after.sources else {*excused, RATE}  # it has no use for one
    wrong = [
        f"{as_written(name)}={shown(settings[name])} ({after.sources.get(name, 'its default')}) and not {shown(value)}"
        for name, value in request.settings.items()
        if name in request.required and name not in excused and not _is_close(settings[name], value)
    ]
    if wrong:
        raise ConfigError(f"{file.title} would run with {'; '.join(wrong)}, so it was left as it is.")
    return after


def _is_close(value: Any, wanted: Any) -> bool:
    """A rate that the trainer scales comes back with a rounding error."""
    if isinstance(value, float) and isinstance(wanted, float):
        return math.isclose(value, wanted, rel_tol=1e-9)
    return bool(value == wanted)
