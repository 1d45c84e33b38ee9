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
from stepforge.diagnostics.run import Run, is_built_in_run, read_run
from stepforge.errors import ConfigError
from stepforge.utils.files import write_text


@dataclass(frozen=True)
class Report:
    summary: str
    findings: Sequence[Finding]
    remarks: Sequence[str]  # about the files, and what they cannot show
    file: Path  # that it is made from


def report_of(source: Path) -> Report:
    """`source` is a diagnostics file, a folder of them, or a folder of `stepforge train`. Raises a ConfigError."""
    return judged(read_history(source))


def judged(history: History, *, is_running: bool = False) -> Report:
    paces = paces_of(history)
    findings = findings_of(history, paces, is_running=is_running)
    remarks = [*history.remarks, *caveats_of(history, paces, is_running=is_running)]
    return Report(_summary(history) + _change(history), findings, remarks, history.files[-1])


def write_page(source: Path, out: Path | None = None) -> Path:
    """Write the page of plots, by default beside the file that they come from."""
    run = read_run(source)
    return write_judged(source, run, report_on(run), out)


def report_on(run: Run) -> Report:
    if run.history.steps or not run.scores:
        return judged(run.history)
    scores = run.scores
    images = len(scores.scores[0].losses)
    summary = f"{len(scores.scores):,} held-out losses up to step {scores.steps:,}"
    summary += f", each on {images:,} images." if images > 1 else "."
    return Report(summary, [], run.history.remarks, run.file)


def write_judged(source: Path, run: Run, report: Report, out: Path | None) -> Path:
    """As `write_page`, for a run that has been read and judged."""
    is_own_run = source.is_dir() and is_built_in_run(source)
    target = out or (source / "report.html" if is_own_run else run.file.with_suffix(".html"))
    _require_replaceable(target)
    title = f"stepforge report: {source.resolve().name if is_own_run else run.file.stem.removesuffix('.scores')}"
    write_text(target, page.render(title, report.summary, run, report.findings, report.remarks))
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
