"""Each trainer's reader of jobs."""

from typing import Any

from stepforge.jobs.reader import JobReader
from stepforge.trainer_files.common.trainer_file import Reading, TrainerFile

# By the name that `stepforge attach` takes.
_READERS: dict[str, type[JobReader[Any]]] = {}


def reader_for(file: TrainerFile, reading: Reading) -> JobReader[Any]:
    return _READERS[file.trainer_name](file, reading)
