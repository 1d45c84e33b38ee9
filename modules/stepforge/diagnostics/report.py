"""A run's report, as words and as a page."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stepforge.diagnostics import page
from stepforge.diagnostics.change import percent
from stepforge.diagnostics.finding import Finding
from stepforge.diagnostics.findings import caveats_of, findings_of
from stepforge.diagnostics.history import History, read_history
from stepforge.diagnostics.pace import paces_of
from stepforge.diagnostics.rates import HEALTHY
from stepforge.errors import ConfigError
from stepforge.utils.files import write_text


@dataclass(frozen=True)
class Report:
    summary: str
    findings: Sequence[Finding]
    remarks: Sequence[str]  # about the files, and what they cannot show
    file: Path  # the diagnostics


def report_of(run: Path) -> Report:
    """`run` is a diagnostics file, a folder of them, or a folder of `stepforge train`. Raises a ConfigError."""
    return judged(read_history(run))


def judged(history: History, *, is_running: bool = False) -> Report:
    paces = paces_of(history)
    findings = findings_of(history, paces, is_running=is_running)
    remarks = [*history.remarks, *caveats_of(history, paces, is_running=is_running)]
    return Report(_summary(history) + _change(history), findings, remarks, history.files[-1])


def write_page(run: Path, out: Path | None = None) -> Path:
    """Write the page of plots, by default beside the diagnostics."""
    history = read_history(run)
    return write_judged(run, history, judged(history), out)


def write_judged(run: Path, history: History, report: Report, out: Path | None) -> Path:
    """As `write_page`, for a run that has been read and judged."""
    is_own_run = run.is_dir() and (run / "config.json").is_file()
    target = out or (run / "report.html" if is_own_run else report.file.with_suffix(".html"))
    _require_replaceable(target)
    title = f"stepforge report: {run.resolve().name if is_own_run else report.file.stem}"
    write_text(target, page.render(title, report.summary, history, report.findings, report.remarks))
    return target


def _summary(history: History) -> str:
    weights, steps = sum(layer.size for layer in history.layers), history.steps
    span = (
        f"{len(steps) + history.forgotten:,} records from step {steps[0]:,} to {steps[-1]:,}"
        if steps[1:]
        else f"one record, of step {steps[0]:,}"
    )
    return f"{history.algorithm} on {len(history.layers):,} layers with {weights:,} weights: {span}."


def _change(history: History) -> str:
    last = history.steps[-1]
    moving = [layer for layer in history.layers if layer.is_adapter and layer.has_had_slope and layer.is_matrix]
    if not (changes := [layer.change[last] for layer in moving if last in layer.change]):
        return ""
    which = "median adapter" if len(changes) == len(moving) else "median of the adapters that were measured"
    return f" The {which} changes its layer's weights by {percent(statistics.median(changes))}, and {HEALTHY}."


def _require_replaceable(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as stream:
            if page.MARK.encode() not in stream.read(1000):
                raise ConfigError(f"{path} is not a report, so it was left as it is. Name another file with --out.")
