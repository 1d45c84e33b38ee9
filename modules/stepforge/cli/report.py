"""`stepforge report`."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from stepforge.diagnostics import page
from stepforge.diagnostics.findings import caveats_of, findings_of
from stepforge.diagnostics.history import History, read_history
from stepforge.diagnostics.journal import DEFAULT_FOLDER
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.utils.files import user_path, write_text
from stepforge.utils.tables import printable


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show what the optimizer did in a run, and what went wrong",
        description="Prints the findings of a run that was trained with diagnostics=true, and writes a page of plots.",
    )
    parser.add_argument(
        "source",
        nargs="?",
        default=DEFAULT_FOLDER,
        metavar="RUN",
        help=f"a diagnostics file, their folder, or a folder of stepforge train (default: {DEFAULT_FOLDER})",
    )
    parser.add_argument("--out", metavar="FILE", help="where the page goes (default: beside the diagnostics)")
    parser.set_defaults(run=_report)


def _report(arguments: argparse.Namespace) -> None:
    run = user_path(arguments.source)
    history = read_history(run)
    is_own_run = run.is_dir() and (run / "config.json").is_file()
    default = run / "report.html" if is_own_run else history.files[-1].with_suffix(".html")
    target = user_path(arguments.out) if arguments.out else default
    findings, remarks, summary = findings_of(history), [*history.remarks, *caveats_of(history)], _summary(history)
    print(printable(summary))
    for finding in findings:
        print(f"\n{finding.title}")
        setting = [f"Setting: {' '.join(finding.overrides)}"] if finding.overrides else []
        for text in (finding.evidence, f"Cure: {finding.cure}", *setting):
            print(
                textwrap.fill(printable(text), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
            )
    if not findings:
        print("\nNo findings. The steps show none of the faults that this report looks for.")
    for remark in remarks:
        note(remark)
    _require_replaceable(target)
    title = run.resolve().name if is_own_run else history.files[-1].stem
    write_text(target, page.render(f"stepforge report: {title}", summary, history, findings, remarks))
    note(f"The plots are in {target}. Open it in a browser.")


def _summary(history: History) -> str:
    weights, steps = sum(layer.size for layer in history.layers), history.steps
    span = (
        f"{len(steps):,} records from step {steps[0]:,} to {steps[-1]:,}"
        if steps[1:]
        else f"one record, of step {steps[0]:,}"
    )
    return f"{history.algorithm} on {len(history.layers):,} layers with {weights:,} weights: {span}."


def _require_replaceable(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as stream:
            if page.MARK.encode() not in stream.read(1000):
                raise ConfigError(f"{path} is not a report, so it was left as it is. Name another file with --out.")
