"""Reads a file as a preset or as a trainer's config, which may in turn name a preset."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stepforge import registry
from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, naming, nearest
from stepforge.notices import note, silenced
from stepforge.options import OPTIONS
from stepforge.presets import native
from stepforge.presets.locating import locate, shipped_presets
from stepforge.presets.native import Preset
from stepforge.trainer_files import hook_file
from stepforge.trainer_files.common.trainer_file import Surroundings, TrainerFile
from stepforge.trainer_files.documents import Document, read_document
from stepforge.trainer_files.recognition import WHAT_IS_READ, recognise

# Keys that presets have, and that OneTrainer's configs also have beside their `optimizer` block.
_AMBIGUOUS = {"learning_rate", "compile", "clip_grad_norm", "ema_decay"}


def read_named(source: str, named_by: Sequence[Path] = ()) -> Preset:
    """Read a file, a shipped preset or an entry's defaults. `named_by` lists the files that led here."""
    presets = shipped_presets()
    if os.path.exists(source) or source.casefold() in presets or any(mark in source for mark in "./\\"):  # noqa: PTH110
        path = locate(source)
        if path.resolve() in map(Path.resolve, named_by):
            raise ConfigError(f"its preset, {source}, leads back to the same file.")
        return read(path, named_by)
    if not registry.has(source):
        raise ConfigError(
            f"There is no preset, file or optimizer {source!r}. {nearest(source, [*presets, *registry.names()])}"
        )
    return Preset(OptimizerConfig(source))


def read(path: Path, named_by: Sequence[Path] = ()) -> Preset:
    """Read a file, and remember what it held for a later `write_back`."""
    with naming(path):
        preset = preset_in(read_document(path), named_by)
    return replace(preset, as_read=(path.resolve(), preset))


def preset_in(document: Document, named_by: Sequence[Path] = ()) -> Preset:
    """The preset that a document holds, or the optimizer that it has its trainer run."""
    if file := trainer_file(document, named_by):
        for sentence in document.repeats:
            note(f"{sentence} The last one counts, as in {file.title}.")
        reading = file.read()
        return Preset(reading.config, origin=reading)
    if document.repeats:
        raise ConfigError(document.repeats[0])
    unknown = [key for key in document.data if key not in native.KEYS]
    if unknown and native.FORMAT_KEY not in document.data:
        if len(unknown) < len(document.data) and not document.script:
            fault = f"There is no setting {unknown[0]!r}. {nearest(unknown[0], native.KEYS)} If it is no preset, it"
        else:
            fault = "it"
        raise ConfigError(
            f"{fault} is a file that stepforge does not read. Nothing in it shows which trainer it is for. "
            + WHAT_IS_READ
        )
    return native.from_data(native.data_of(document))


def trainer_file(document: Document, named_by: Sequence[Path] = ()) -> TrainerFile | None:
    """The document as a trainer's file, or None if it is a preset or no trainer recognises it."""
    if native.FORMAT_KEY in document.data:
        return None
    file = recognise(document, surroundings([*named_by, document.path]))
    is_ours = {"onetrainer": _is_handwritten_preset, "simpletuner": _is_flat_preset}
    return None if file and file.format in is_ours and is_ours[file.format](document) else file


def surroundings(named_by: Sequence[Path] = ()) -> Surroundings:
    return Surroundings(lambda source: read_named(source, named_by).optimizer, hook_file.attached())


def _is_flat_preset(document: Document) -> bool:
    """Tell a flat preset from a SimpleTuner config, which has a lower-case name and none of our settings."""
    keys, name = document.data.keys(), str(document.data.get("optimizer"))
    has_ours = not name.islower() or bool(keys & OPTIONS.keys() - _AMBIGUOUS)
    return keys <= {*native.KEYS} and registry.has(name) and has_ours


def _is_handwritten_preset(document: Document) -> bool:
    """Tell a preset without a format key from a OneTrainer config, whose `optimizer` block looks the same."""
    keys, block = document.data.keys(), document.data.get("optimizer")
    if not keys <= {*native.KEYS} or not isinstance(block, dict):
        return False
    if "extra" in block or keys - {"optimizer", *_AMBIGUOUS, *native.ALSO_ONETRAINERS}:
        return True
    try:
        with silenced():
            native.from_data(document.data)
    except ConfigError:
        return False
    return keys.isdisjoint(_AMBIGUOUS)
