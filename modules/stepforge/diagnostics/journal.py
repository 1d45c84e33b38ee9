"""Writes a run's diagnostics, as a line of JSON for each record. A kill can cut off only the last line."""

import json
import time
import weakref
from collections.abc import Callable, Sequence
from itertools import count, product
from pathlib import Path
from typing import Any, Protocol

from stepforge.diagnostics.scores import Scores
from stepforge.errors import one_line
from stepforge.notices import logger, note
from stepforge.utils.commands import own_command
from stepforge.utils.files import user_path

FORMAT_KEY, FORMAT_VERSION = "stepforge_diagnostics", 2
DEFAULT_FOLDER, IN_RUN = "stepforge-diagnostics", "diagnostics"  # the second is in a folder of `stepforge train`
SUFFIX, RANK_MARK = ".jsonl", "-rank"
SCORES_KEY = "scores"

_scored: tuple[Path, Callable[[], Scores | None]] = (Path(), lambda: None)


def link_to(record: Path, scores: Scores) -> None:
    """Have the diagnostics of the run that now starts and its record of keep_best name each other, for the report."""
    global _scored
    _scored = record, weakref.ref(scores)


class Follower(Protocol):
    """Gets each line that has been written, and is told when a step's lines are complete."""

    def add(self, entry: dict[str, Any]) -> None: ...

    def publish(self) -> None: ...


class Journal:
    """The file is a new one, and is open only while a line is added. A failure to write never stops the run."""

    def __init__(self, folder: str | None, rank: int, followers: Sequence[Callable[[Path], Follower]]) -> None:
        self._folder, self._rank = user_path(folder or DEFAULT_FOLDER).absolute(), rank
        self._path: Path | None = None
        self._follower_types, self._followers = followers, list[Follower]()
        self._unwritten: list[dict[str, Any]] = [{FORMAT_KEY: FORMAT_VERSION}]  # later lines need these
        self._scores = None if rank else _scored[1]()
        if self._scores:
            self._unwritten.append({SCORES_KEY: str(_scored[0])})
        self._has_failed = False

    def describe(self, layers: dict[str, Any]) -> None:
        """Name the layers of a part's later records."""
        self._unwritten.append(layers)

    def record(self, record: dict[str, Any]) -> None:
        entries = [*self._unwritten, record]
        lines = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in entries)
        try:
            if self._path is None:
                self._path = self._new_file()
                if self._scores:
                    self._scores.diagnostics = str(self._path)
                self._followers = [make(self._path) for make in self._follower_types]
                note(f"Diagnostics go to {self._path}. To see them: {own_command('report', self._folder)}")
            with self._path.open("a", encoding="utf-8") as stream:
                stream.write("\n" * self._has_failed + lines)  # half a line may have been written
        except (OSError, ValueError) as error:
            if not self._has_failed:  # logged, as a trainer may have made warnings into errors
                logger.warning(f"Diagnostics cannot be written, and training goes on. {one_line(error)}")
            self._has_failed = True
            return
        self._unwritten, self._has_failed = [], False
        for follower, entry in product(self._followers, entries):
            follower.add(entry)

    def end_step(self) -> None:
        """Every part has been recorded."""
        for follower in self._followers:
            follower.publish()

    def _new_file(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        started, rank = time.strftime("%Y%m%d-%H%M%S", time.gmtime()), f"{RANK_MARK}{self._rank}" * bool(self._rank)
        for number in count():
            path = self._folder / f"{started}{f'_{number:03}' * bool(number)}{rank}{SUFFIX}"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
        return path
