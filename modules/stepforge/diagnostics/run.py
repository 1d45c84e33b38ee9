"""Finds what a run has recorded: its diagnostics, its held-out losses, or both."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stepforge.diagnostics.history import History, read_history
from stepforge.diagnostics.journal import IN_RUN
from stepforge.diagnostics.scores import BEST_IN_RUN, SUFFIX, Scores, scores_path
from stepforge.errors import ConfigError


class Run(NamedTuple):
    file: Path  # the one that was asked for, or found in the folder that was
    history: History  # without steps if the run has no diagnostics
    scores: Scores | None


def is_built_in_run(folder: Path) -> bool:
    has_records = (folder / IN_RUN).is_dir() or scores_path(folder / BEST_IN_RUN).is_file()
    return has_records and (folder / "config.json").is_file()


def read_run(source: Path) -> Run:
    """`source` is either kind of file, a best model, or a folder that holds one of those.

    Each file names the other. Both must agree, since a later run of the same name replaces the record.
    """
    remarks: list[str] = []
    if (record := _record_at(source, remarks)) is None:
        history, scores = _history_or_hint(source), None
        with suppress(ConfigError):
            scores = Scores.read(history.scores) if history.scores else None
        is_linked = scores and Path(scores.diagnostics).name == history.files[-1].name
        return Run(history.files[-1], history, scores if is_linked else None)
    scores, history = Scores.read(record), History()
    if scores.diagnostics:
        try:
            history = read_history(record.parent if is_built_in_run(record.parent) else Path(scores.diagnostics))
        except ConfigError:
            remarks.append(f"The run's diagnostics, {scores.diagnostics}, cannot be read, and are left out.")
    history.remarks += remarks
    return Run(record, history, scores)


def _history_or_hint(source: Path) -> History:
    try:
        return read_history(source)
    except ConfigError as error:
        folder = source if source.is_dir() else source.parent
        depths = ("", "*/", "*/*/", "*/*/*/") if source.is_dir() else ("",)
        if near := next((path for depth in depths for path in folder.glob(f"{depth}*{SUFFIX}")), None):
            raise ConfigError(f"{error} For the losses of keep_best, name a record such as {near}.") from None
        raise


def _record_at(source: Path, remarks: list[str]) -> Path | None:
    if source.name.endswith(SUFFIX):
        return source
    if source.name and scores_path(source).is_file():
        return scores_path(source)
    found = sorted(source.glob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime) if source.is_dir() else []
    if found[1:]:
        remarks.append(f"{source} holds the losses of {len(found)} runs. These are the newest. Name another's file.")
    return found[-1] if found else None
