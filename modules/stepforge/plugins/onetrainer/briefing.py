"""What OneTrainer's main window says before, during and after a run, without widgets.

Only `_hear` runs on another thread. Slow work is done in the background, and `poll` picks up its results.
"""

import time
import webbrowser
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any, NamedTuple

from stepforge.diagnostics import live
from stepforge.diagnostics.report import Report, report_of, write_page
from stepforge.errors import ConfigError
from stepforge.plugins.attaching.checks import why_no_page
from stepforge.plugins.onetrainer import checking
from stepforge.plugins.onetrainer.attachment import Plugin
from stepforge.plugins.onetrainer.checking import cause_of, in_background
from stepforge.plugins.onetrainer.main_window import MainWindow
from stepforge.plugins.onetrainer.run import Run
from stepforge.trainer_files.onetrainer.reader import REMEMBERED

if TYPE_CHECKING:
    from stepforge.preflight import Verdict

_WHERE = 'in the optimizer\'s settings, behind the "\u2026" beside it on the training tab'


class Line(NamedTuple):
    text: str
    is_finding: bool = False


class Sheet(NamedTuple):
    """All that is shown at one time."""

    heading: str
    lines: list[Line]
    buttons: Mapping[str, Callable[[], None]]


class Briefing:
    """Follows one press of Start, from the check to the end of the run. `start` is what OneTrainer would have done."""

    def __init__(self, plugin: Plugin, window: MainWindow, start: Callable[[], object]) -> None:
        self._plugin, self._window = plugin, window
        self._start: Callable[[], object] | None = start  # until the user or the check has decided
        self._training: Thread | None = None
        self._report: Report | None = None
        self._last_report: Future[Report] | None = None
        self._page: Future[str] | None = None
        self._said: list[str] = []  # what came of the last click
        self._data: dict[str, Any]  # the settings that were checked, and later those of the run
        self._begin_check()
        self._deadline: float | None = time.monotonic() + checking.PATIENCE  # None once only a click starts the run

    def poll(self) -> Sheet:
        """Start the run if nothing speaks against it, notice its end, and return what is to be shown."""
        if self._deadline is not None:
            is_done = self._check.done()
            if is_done and (verdict := self._verdict) and verdict.findings:
                self._deadline = None
            elif is_done or time.monotonic() > self._deadline:
                self.start()
        if self._training is None:
            return self._before()
        if not self._training.is_alive() and self._hear in live.listeners:
            live.listeners.remove(self._hear)
            if report := self._report:  # a running run is judged on fewer records
                self._last_report = in_background(lambda: report_of(report.file))
        return self._during_or_after()

    def start(self) -> None:
        start, self._start, self._deadline = self._start, None, None
        if start is None or self._window.training is not None:  # then OneTrainer's Start would stop that run
            return
        live.listeners.append(self._hear)
        self._plugin.refusal, self._plugin.length, self._plugin.scores_file = "", None, None
        checked, self._data = self._data, self._window.data
        self._said = [] if checked == self._data else ["The settings were changed after the check."]
        start()
        self._training = self._window.training
        if self._training is None:  # OneTrainer found an invalid field, or the user cancelled its question
            live.listeners.remove(self._hear)

    def _begin_check(self) -> None:
        data = self._data = self._window.data
        self._check = in_background(lambda: checking.verdict_on(data))

    @property
    def _verdict(self) -> "Verdict | None":
        return self._check.result() if self._check.done() and not self._check.exception() else None

    def _hear(self, report: Report) -> None:
        self._report = report

    def _go_back(self) -> None:
        self._start = self._deadline = None

    def _apply_cures(self) -> None:
        if (verdict := self._verdict) is None:
            return
        try:
            if not self._window.take_typed_text() or self._window.data != self._data:
                raise ConfigError("The settings have changed since that check, so no cure was applied.")
            lines = [line for change in self._window.apply(verdict.cured.data) for line in change.lines()]
            self._said = [f"Changed {', '.join(lines)}."]
        except Exception as error:
            self._said = [cause_of(error)]
        self._begin_check()

    def _open_page(self) -> None:
        file = self._plugin.scores_file or (self._report and self._report.file)  # the record leads to the diagnostics
        if file and (self._page is None or self._page.done()):
            self._page = in_background(lambda: _show_page(file))

    def _before(self) -> Sheet:
        is_done, verdict = self._check.done(), self._verdict
        lines = [*map(Line, self._said), *self._check_lines(), *map(Line, why_no_report(self._plugin, self._data))]
        if self._start is None:
            return Sheet("The run was not started. Start Training checks the settings again.", lines, {})
        count = len(verdict.findings) if verdict else 0
        has_cures = verdict and len(verdict.uncured) < count
        buttons = {"Apply the cures": self._apply_cures} if has_cures else {}
        buttons |= {"Go back": self._go_back, "Start anyway" if count else "Start now": self.start}
        if not is_done:
            return Sheet("Checking the settings\u2026", lines, buttons)
        return Sheet(f"The run waits for you. {_counted(count) if verdict else ''}", lines, buttons)

    def _during_or_after(self) -> Sheet:
        is_running, report, last = self._hear in live.listeners, self._report, self._last_report
        lines = list(map(Line, self._said))
        if page := self._page:
            error = page.done() and page.exception()
            lines.append(Line(cause_of(error) if error else page.result() if page.done() else "Writing the page\u2026"))
        if last and last.done() and (error := last.exception()):
            lines.append(
                Line(f"These are the last findings during the run, as its file is unreadable. {cause_of(error)}")
            )
        elif last and last.done():
            report = last.result()
        if self._plugin.refusal:
            lines = [Line(self._plugin.refusal, True), Line(""), *self._check_lines()]
            return Sheet("The run was refused.", lines, {})
        heading = "Training." if is_running else "The run has ended."
        if length := self._plugin.length:
            heading, lines = f"{heading} {length.title}.", [*lines, Line(length.text), Line("")]
        lines += map(Line, best_left_behind(self._data))
        buttons = {"Open the report": self._open_page} if report or self._plugin.scores_file else {}
        if report is None:
            waiting = "The report begins with the first step." if is_running else "No step was recorded."
            lines += map(Line, why_no_report(self._plugin, self._data) or [waiting])
            return Sheet(heading, [*lines, Line(""), *self._check_lines()], buttons)
        for finding in report.findings:
            lines += [Line(finding.title, True), *map(Line, (finding.evidence, " ".join(finding.advice), ""))]
        lines += [*map(Line, (report.summary, *report.remarks, "", "Before the run:")), *self._check_lines()]
        count = "" if length and not report.findings else _counted(len(report.findings))
        verdict = "Reading all of its records\u2026" if last and not last.done() else count
        return Sheet(f"{heading} {verdict}", lines, buttons)

    def _check_lines(self) -> Iterator[Line]:
        if not self._check.done():
            yield Line("The check has not finished yet.")
        elif error := self._check.exception():
            yield Line(f"The settings could not be checked. {cause_of(error)}")
        else:
            verdict = self._check.result()
            for finding in verdict.findings:
                yield Line(finding.message, True)
                yield from [Line(finding.cure)] if finding.cure else ()
            yield from map(Line, (*[""] * bool(verdict.findings), *verdict.memory, *verdict.summary))


def why_no_report(plugin: Plugin, data: Mapping[str, Any]) -> list[str]:
    """A sentence that says what to switch on, unless this window will get the run's report."""
    run = Run(plugin, data)
    if plugin.entry(run.name) is None:
        return [f"There is no report of a run with {run.name}, which is not on stepforge's core. ADAMW is."]
    switches = ['"Diagnostics"'] * (not run.block.get("diagnostics"))
    with suppress(ConfigError):  # an invalid switch, which the check names
        switches = ['"Run on stepforge"'] * (not run.is_wanted) + switches
    if switches:
        return [f"For a report of your next run, turn on {' and then '.join(switches)} {_WHERE}."]
    return ["A cloud run's findings go to its log, and its diagnostics to its own workspace."] * checking.is_remote(
        data
    )


def best_left_behind(data: Mapping[str, Any]) -> list[str]:
    """The window keeps each optimizer's settings apart, so choosing another one switches keep_best off unseen."""
    own, remembered = data["optimizer"], data.get(REMEMBERED) or {}
    others = [name for name, block in remembered.items() if block.get("keep_best") and name != own["optimizer"]]
    if not others or own.get("keep_best"):
        return []
    return [f'"Keep the best weights" is on for {others[0]}, but not for this optimizer. Its switch is {_WHERE}.']


def _counted(findings: int) -> str:
    return {0: "No findings.", 1: "1 finding."}.get(findings, f"{findings} findings.")


def _show_page(file: Path) -> str:
    if lack := why_no_page():
        return lack
    page = write_page(file)
    return f"The report is in {page}." + " Open it in a browser." * (not webbrowser.open(page.as_uri()))
