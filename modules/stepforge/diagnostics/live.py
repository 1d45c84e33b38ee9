"""Judges a run while it trains, and logs each finding when it first holds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepforge.diagnostics.history import History, Reader
from stepforge.diagnostics.report import Report, judged
from stepforge.errors import one_line
from stepforge.notices import note

# Each is called on the thread that steps, whenever a running run has been judged again.
listeners: list[Callable[[Report], None]] = []

_MOST_RECORDS, _NEWEST_KEPT = 10, 3
_LONGEST_WAIT = 250  # steps between judgements. A young run is judged at every record


class Watch:
    """Keeps a few records that span the run, so its time and memory do not grow. No failure here stops a run."""

    def __init__(self, file: Path) -> None:
        self._history = History([file])
        self._reader = Reader(self._history)
        self._entries: list[dict[str, Any]] = []
        self._judged_at = 0
        self._told: set[tuple[str, str]] = set()

    def add(self, entry: dict[str, Any]) -> None:
        """Take a line of the file."""
        self._entries.append(entry)

    def publish(self) -> None:
        self._guarded(self._judge)

    def _judge(self) -> None:
        entries, self._entries = self._entries, []
        for entry in entries:
            self._reader.take(entry)
        steps = self._history.steps
        while len(steps) > _MOST_RECORDS:  # the rest are spread evenly on a logarithmic scale
            self._reader.forget(min(range(1, len(steps) - _NEWEST_KEPT), key=lambda at: steps[at + 1] / steps[at - 1]))
        if not entries or 0 <= steps[-1] - self._judged_at < min((self._judged_at - steps[0]) / 8, _LONGEST_WAIT):
            return
        self._judged_at, report = steps[-1], judged(self._history, is_running=True)
        for finding in report.findings:
            cause = finding.cure if finding.kind == "still" else ""  # other cures hold numbers, which drift
            self._tell((finding.kind, cause), f"{finding.title}. {finding.evidence} {' '.join(finding.advice)}")
        for listener in tuple(listeners):
            self._guarded(listener, report)

    def _guarded(self, work: Callable[..., None], *arguments: Report) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._tell(("failure", ""), f"The findings could not be shown, and training goes on. {one_line(error)}")

    def _tell(self, key: tuple[str, str], message: str) -> None:
        """As a note, since a trainer may have made warnings into errors."""
        if key not in self._told:
            self._told.add(key)
            note(message)
