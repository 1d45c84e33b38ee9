"""The copies of a trainer's config that a study runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.jobs.trainers import reader_for
from stepforge.lab.studies.launchers import LAUNCHERS
from stepforge.lab.studies.launchers.launcher import Launcher
from stepforge.presets.export import with_optimizer
from stepforge.presets.formats import trainer_file
from stepforge.trainer_files.common.trainer_file import TrainerFile
from stepforge.trainer_files.documents import Document


def file_of(document: Document) -> TrainerFile:
    if (file := trainer_file(document)) is None:
        raise ConfigError("it is no trainer's config.")
    return file


def with_settings(document: Document, settings: Mapping[str, Any], *, diagnostics_in: Path | None = None) -> Document:
    """As `stepforge export --into FILE key=value --keep-ratios` would leave it."""
    config = file_of(document).read().config
    moved = {"diagnostics_dir": str(diagnostics_in)} if diagnostics_in and config.settings().get("diagnostics") else {}
    values = {**config.named_settings(), **settings, **moved}
    config = OptimizerConfig.from_settings(config.optimizer, values)
    return with_optimizer(config, file_of(document), document.edited, keeps_ratios=True)[0]


def launcher_of(document: Document, root: Path, python: Path) -> Launcher:
    file = file_of(document)
    return LAUNCHERS[file.trainer_name](reader_for(file, file.read()), root, python)


@contextmanager
def inside(folder: str | Path) -> Iterator[None]:
    """Relative paths then mean what they mean to the trainer."""
    earlier = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(earlier)
