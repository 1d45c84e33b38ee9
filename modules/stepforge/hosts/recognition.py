"""Tells whose config a file is by its keys, and never by its name or version."""

from stepforge.documents import Document
from stepforge.hosts.ai_toolkit.file import AiToolkitFile
from stepforge.hosts.common.trainer_file import LoadPreset, TrainerFile
from stepforge.hosts.diffusion_pipe.file import DiffusionPipeFile
from stepforge.hosts.easy_training_scripts.file import EasyFile
from stepforge.hosts.kohya_command.file import CommandFile, MusubiCommandFile
from stepforge.hosts.kohya_gui.file import GuiFile
from stepforge.hosts.musubi_tuner.file import MusubiFile
from stepforge.hosts.onetrainer.file import OneTrainerFile
from stepforge.hosts.sd_scripts.file import SdScriptsFile
from stepforge.hosts.simpletuner.file import SimpleTunerFile

_SCRIPTS: tuple[type[TrainerFile], ...] = (MusubiCommandFile, CommandFile)
# Those whose keys are the most telling come first.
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


def recognise(document: Document, load_preset: LoadPreset) -> TrainerFile | None:
    kinds = _SCRIPTS if document.syntax == "script" else _CONFIGS
    return next((kind(document, load_preset) for kind in kinds if kind.recognises(document)), None)
