"""The folder of a training run, a comparison or a sweep."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from stepforge.errors import ConfigError
from stepforge.utils.commands import own_command
from stepforge.utils.files import user_path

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

    @property
    def samples(self) -> Path:
        return self.path / "samples.png"

    @property
    def comparison(self) -> Path:
        return self.path / "compare.json"

    @property
    def plan(self) -> Path:
        """What a comparison or a sweep is to run."""
        return self.path / "plan.json"

    @property
    def results(self) -> list[Path]:
        """The files and folders in it that only a finished run writes."""
        return [path for path in (self.path / "model", self.path / "lora", self.samples) if path.exists()]


@contextmanager
def claimed(run: RunFolder) -> Iterator[None]:
    """Keeps other processes out of the folder. The system frees the lock however this one ends."""
    lock = FileLock(run.path / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ConfigError(f"{run.path} is in use by another process. Stop that one, or copy the folder.") from None
    try:
        for leftover in run.path.glob(".*.partial"):  # from a run that was killed while it wrote
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        yield
    finally:
        lock.release()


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
        return _latest(output_dir)
    path = user_path(name)
    run = RunFolder(path.parent if path.is_file() else path)
    if not (run.checkpoint.is_file() and run.config.is_file()):
        raise ConfigError(f"resume: {name!r} is not a run's folder with checkpoint.pt and config.json.")
    if path.is_file() and ".pt" in path.suffixes and not path.samefile(run.checkpoint):
        raise ConfigError(f"resume: a run continues from its checkpoint.pt. To use {name!r}, give it that name.")
    return run


def find_study(name: str, output_dir: str) -> RunFolder:
    """`name` is the folder of a comparison or a sweep, a file in it, or "latest"."""
    if name == "latest":
        studies = [run for run in _runs_in(output_dir) if run.comparison.exists()]
        if not studies:
            raise ConfigError(f"resume: {output_dir!r} holds no comparison or sweep.")
        name = str(studies[-1].path)
    path = user_path(name)
    run = RunFolder(path.parent if path.is_file() else path)
    if not run.plan.is_file():
        raise ConfigError(f"resume: {name!r} has no plan.json, so it is no comparison or sweep that can be continued.")
    return run


def _runs_in(output_dir: str) -> list[RunFolder]:
    return [RunFolder(path) for _, path in sorted(_numbered(user_path(output_dir)).items()) if path.is_dir()]


def _latest(output_dir: str) -> RunFolder:
    """The newest run, and never an older one in its place. A comparison is no run to continue."""
    folders = _runs_in(output_dir)
    runs = [run for run in folders if not run.comparison.exists()]
    if not runs:
        raise ConfigError(f"resume: no run in {output_dir!r} has a checkpoint.")
    run = runs[-1]
    if not run.checkpoint.is_file():
        again = f"Start it again with `{own_command('train', run.config)}`, or name" if run.config.is_file() else "Name"
        raise ConfigError(f"resume: the latest run, {run.path}, has no checkpoint. {again} another run's folder.")
    if run != folders[-1] and run.results:
        raise ConfigError(
            f"resume: {folders[-1].path} is a comparison or a sweep, which its own command resumes, and the run "
            f'before it has finished. To extend that one, give "resume={run.path}".'
        )
    return run


def _numbered(root: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in root.glob("run-*") if (match := _NUMBERED.fullmatch(path.name))}
