"""A training run's folder."""

import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from stepforge.errors import ConfigError
from stepforge.files import user_path

_NUMBERED = re.compile(r"run-(\d+)")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"


def new_run(output_dir: str) -> RunFolder:
    """A folder that no earlier or simultaneous run has."""
    root = user_path(output_dir)
    try:
        root.mkdir(parents=True, exist_ok=True)
        numbers = count(max(_numbered(root), default=0) + 1)
        while True:
            path = root / f"run-{next(numbers):03d}"
            try:
                path.mkdir()
            except FileExistsError:
                continue
            return RunFolder(path)
    except OSError as error:
        raise ConfigError(f"output_dir: {output_dir!r} cannot be written to: {error.strerror}.") from None


def find_run(name: str, output_dir: str) -> RunFolder:
    """`name` is a run's folder, a file in it, or "latest"."""
    if name == "latest":
        runs = [RunFolder(path) for _, path in sorted(_numbered(user_path(output_dir)).items())]
        saved = [run for run in runs if run.checkpoint.is_file()]
        if not saved:
            raise ConfigError(f"resume: no run in {output_dir!r} has a checkpoint.")
        return saved[-1]
    path = user_path(name)
    run = RunFolder(path.parent if path.is_file() else path)
    if not (run.checkpoint.is_file() and run.config.is_file()):
        raise ConfigError(f"resume: {name!r} is not a run's folder with checkpoint.pt and config.json.")
    return run


def _numbered(root: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in root.glob("run-*") if (match := _NUMBERED.fullmatch(path.name))}
