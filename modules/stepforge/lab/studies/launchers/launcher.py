"""What a sweep must know to run one trainer on a copy of a config."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stepforge.jobs.reader import Edit, JobReader
from stepforge.utils.files import atomic_writer


class Run(NamedTuple):
    """One run of a sweep. Its paths are absolute, and its folders exist."""

    folder: Path  # empty at the start. The record of keep_best must come to lie somewhere in it
    cache: Path  # the sweep's own, which all of its runs share
    seed: int


class Launcher(ABC):
    """Holds one copy of a config, which already has its optimizer, its rate and keep_best.

    `reader.file.document.path` is still the user's file, which must never be written. `root` is the trainer's folder.
    """

    own_optimizer: Edit | None = None  # undoes a takeover that attaching alone brings about

    def __init__(self, reader: JobReader[Any], root: Path, python: Path) -> None:
        self.reader, self.root, self.python = reader, root, python

    def check(self) -> list[str]:
        """Called before the first run. Raises `ConfigError` with the cure, or returns what the user should know."""
        return []

    @property
    def seed(self) -> int | None:
        """The config's own, if it fixes one."""
        return None

    @property
    def start_folder(self) -> Path:
        """Where the trainer is started, which is where the config's relative paths begin."""
        return self.root

    @abstractmethod
    def keys(self, run: Run) -> Mapping[str, Any]:
        """The keys for `JobReader.set` that keep a run to itself.

        They send every output and log to `run.folder`, and the cache to `run.cache`. They switch off samples, backups,
        saves on the way, uploads, trackers and resuming, and they set the seed.
        """

    def write(self, run: Run) -> Path:
        """Save the copy, and any file that it names, in the run's folder. Returns what `command` is given."""
        for key, value in self.keys(run).items():
            self.reader.set(key, value)
        file = self.reader.file
        path = run.folder / f"config.{file.document.syntax}"
        with atomic_writer(path) as stream:
            stream.write(file.document.edited(file.edited_data(), for_others=True).to_bytes())
        return path

    @abstractmethod
    def command(self, config: Path, run: Run) -> list[str]:
        """It begins with `python`. The sweep attaches stepforge in that process and in those that it starts."""

    def variables(self, run: Run) -> Mapping[str, str]:
        """Those to add to the environment. The folder of `python` is first on the PATH already."""
        return {}
