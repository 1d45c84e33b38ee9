"""Tells whose config a file is by its keys, and never by its name or version."""

from stepforge.errors import ConfigError
from stepforge.trainer_files.ai_toolkit import AiToolkitFile
from stepforge.trainer_files.common.trainer_file import Surroundings, TrainerFile
from stepforge.trainer_files.diffusion_pipe import DiffusionPipeFile
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.kohya.command import CommandFile, MusubiCommandFile
from stepforge.trainer_files.kohya.easy_training_scripts import EasyFile
from stepforge.trainer_files.kohya.gui import GuiFile
from stepforge.trainer_files.kohya.musubi_tuner import MusubiFile
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile
from stepforge.trainer_files.onetrainer.file import OneTrainerFile
from stepforge.trainer_files.simpletuner.file import SimpleTunerFile

_SCRIPTS: tuple[type[TrainerFile], ...] = (MusubiCommandFile, CommandFile)
# Tried in order, so the trainers with the most distinctive keys come first.
_CONFIGS: tuple[type[TrainerFile], ...] = (
    AiToolkitFile,
    DiffusionPipeFile,
    EasyFile,
    SimpleTunerFile,
    GuiFile,
    MusubiFile,
    SdScriptsFile,
    OneTrainerFile,
)
WHAT_IS_READ = (
    f"stepforge reads its own presets, configs of {', '.join(kind.title for kind in reversed(_CONFIGS))}, "
    "and scripts that run kohya's trainers."
)


# Other files that people have beside their configs, by the keys that each has at its top.
_NOT_READ = {
    "nodes links": "a ComfyUI workflow",
    "cells nbformat": "a notebook",
    "compute_environment distributed_type": "a config of accelerate",
    "_class_name _diffusers_version": "a model's config",
}


def recognise(document: Document, surroundings: Surroundings) -> TrainerFile | None:
    """The document as the file of the first trainer that recognises it, or None."""
    if kind := _unread_kind(document):
        raise ConfigError(f"it is {kind}, which stepforge does not read. {WHAT_IS_READ}")
    kinds = _SCRIPTS if document.script else _CONFIGS
    return next((kind(document, surroundings) for kind in kinds if kind.recognises(document)), None)


def _unread_kind(document: Document) -> str | None:
    """What the file is, if it is known to be no config. A ComfyUI workflow's nodes can hold kohya's keys."""
    data = document.data
    nodes = data.get("prompt") if isinstance(data.get("prompt"), dict) else data
    if nodes and any(isinstance(node, dict) and node.keys() >= {"class_type", "inputs"} for node in nodes.values()):
        return _NOT_READ["nodes links"]
    return next((kind for keys, kind in _NOT_READ.items() if data.keys() >= {*keys.split()}), None)
