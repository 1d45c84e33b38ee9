"""Each trainer's reader of jobs."""

from typing import Any

from stepforge.jobs.reader import JobReader
from stepforge.jobs.trainers.ai_toolkit.reader import AiToolkitJob
from stepforge.jobs.trainers.diffusion_pipe import DiffusionPipeJob
from stepforge.jobs.trainers.kohya.musubi_tuner import MusubiReader
from stepforge.jobs.trainers.kohya.sd_scripts import SdScriptsReader
from stepforge.jobs.trainers.onetrainer.reader import OneTrainerJobReader
from stepforge.jobs.trainers.simpletuner.reader import SimpleTunerJob
from stepforge.trainer_files.common.trainer_file import Reading, TrainerFile

# By the name that `stepforge attach` takes.
_READERS: dict[str, type[JobReader[Any]]] = {
    "onetrainer": OneTrainerJobReader,
    "sd-scripts": SdScriptsReader,
    "musubi-tuner": MusubiReader,
    "ai-toolkit": AiToolkitJob,
    "simpletuner": SimpleTunerJob,
    "diffusion-pipe": DiffusionPipeJob,
}


def reader_for(file: TrainerFile, reading: Reading) -> JobReader[Any]:
    return _READERS[file.trainer_name](file, reading)
