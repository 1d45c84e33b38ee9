"""Checks an edited trainer's file before it is saved, so that a bug in an editor cannot damage a config."""

import math
from collections.abc import Collection
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note, silenced
from stepforge.options.auxiliary import as_written
from stepforge.presets.formats import trainer_file
from stepforge.trainer_files.common.libraries import path_of
from stepforge.trainer_files.common.trainer_file import RATE, Reading, Request, TrainerFile, defaults_of
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.changes import shown

_FUSED = "fused_back_pass"


def check_edit(
    file: TrainerFile, edited: Document, request: Request, before: Reading | None, left_out: Collection[str]
) -> Reading:
    """Read the edited text, and raise `ConfigError` unless the trainer would run it as requested."""
    after = _read_again(file, edited)
    entry = after.config.entry
    if entry is not request.entry and path_of(entry) != path_of(request.entry):
        raise ConfigError(f"{file.title} would run {entry.name} and not {request.entry.name}, so it was left as it is.")
    if wrong := _wrong_settings(after, request, excused={*left_out, *file.derived}):
        raise ConfigError(f"{file.title} would run with {'; '.join(wrong)}, so it was left as it is.")
    if faults := [fault for fault in after.faults if before is None or fault not in before.faults]:
        raise ConfigError(f"it was left as it is, because {file.title} would not run it after the change: {faults[0]}.")
    if request.keeps_small_updates and file.trains_16_bits and not after.keeps_small_updates:
        raise ConfigError(f"it was left as it is, because {_about_lost_updates(file, request)}")
    return after


def note_inherited(
    file: TrainerFile, request: Request, named: Collection[str], before: Reading | None, after: Reading
) -> None:
    """List the settings that differ from the entry's defaults although the config has not `named` them."""
    inherited = [
        f"{as_written(name)}={shown(after.settings[name])}"
        for name, default in defaults_of(request.entry).items()
        if name not in named and after.settings[name] != default
    ]
    had_preset = before is not None and before.uses_preset
    if inherited and (had_preset or (request.is_switch and (file.document.data or request.entry.library))):
        note(f"The config does not name these, so they are the file's or its trainer's: {', '.join(inherited)}.")


def warnings_about(
    file: TrainerFile, named: Collection[str], before: Reading | None, after: Reading, left_out: Collection[str]
) -> list[str]:
    """A sentence for each thing that the edit left out, or changed without being asked."""
    warnings = list(file.warnings)
    if before is not None and before.settings.get(_FUSED) and not after.settings.get(_FUSED) and _FUSED not in named:
        cause = f"{file.title} has no fused back pass for this optimizer"
        warnings.append(f"{cause}, so {_FUSED} is off and the run needs more memory.")
        left_out = [name for name in left_out if name != _FUSED]
    if left_out:
        listed = ", ".join(map(as_written, left_out))
        warnings.insert(0, f"{file.title} has no place for these, so they are left out: {listed}.")
    return warnings


def _read_again(file: TrainerFile, edited: Document) -> Reading:
    try:
        with silenced():
            again = trainer_file(edited)
            if again is None or again.format != file.format:
                raise ConfigError(f"nothing would show any more that it is for {file.title}.")
            return again.read()
    except ConfigError as error:
        raise ConfigError(f"it was left as it is, because it could not be read after the change: {error}") from None


def _wrong_settings(after: Reading, request: Request, excused: set[str]) -> list[str]:
    settings = after.settings
    excused = excused if RATE in after.sources else {*excused, RATE}  # the optimizer uses no rate
    return [
        f"{as_written(name)}={shown(settings[name])} ({after.sources.get(name, 'its default')}) and not {shown(value)}"
        for name, value in request.settings.items()
        if name in request.required and name not in excused and not _is_close(settings[name], value)
    ]


def _is_close(value: Any, wanted: Any) -> bool:
    """Floats get a tolerance, because a rate that the trainer scales comes back with a rounding error."""
    if isinstance(value, float) and isinstance(wanted, float):
        return math.isclose(value, wanted, rel_tol=1e-9)
    return bool(value == wanted)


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
