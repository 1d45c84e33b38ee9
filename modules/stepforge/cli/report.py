"""`stepforge report`."""

import argparse
import math
import textwrap
from typing import Any

from stepforge.diagnostics.journal import DEFAULT_FOLDER
from stepforge.diagnostics.length import NOT_QUALITY, judge_length
from stepforge.diagnostics.report import report_on, write_judged
from stepforge.diagnostics.run import read_run
from stepforge.diagnostics.scores import Scores
from stepforge.notices import note
from stepforge.utils.files import user_path
from stepforge.utils.tables import printable, table

_MOST_ROWS = 12


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show what the optimizer did in a run, and what went wrong",
        description="Prints the findings of a run that was trained with diagnostics=true, and the losses of one with "
        "keep_best=true, and writes a page of plots.",
    )
    parser.add_argument(
        "source",
        nargs="?",
        default=DEFAULT_FOLDER,
        metavar="RUN",
        help=f"a diagnostics file, a best model, or a folder that holds either (default: {DEFAULT_FOLDER})",
    )
    parser.add_argument("--out", metavar="FILE", help="where the page goes (default: beside what it is made from)")
    parser.set_defaults(run=_report)


def _report(arguments: argparse.Namespace) -> None:
    source = user_path(arguments.source)
    run = read_run(source)
    report = report_on(run)
    print(printable(report.summary))
    if run.scores:
        _print_losses(run.scores)
    for finding in report.findings:
        _print_section(finding.title, finding.evidence, *finding.advice)
    if run.history.steps and not report.findings:
        print("\nNo findings. The steps show none of the faults that this report looks for.")
    for remark in report.remarks:
        note(remark)
    target = write_judged(source, run, report, user_path(arguments.out) if arguments.out else None)
    note(f"The plots are in {target}. Open it in a browser.")


def _print_losses(record: Scores) -> None:
    stride = math.ceil(len(record.scores) / _MOST_ROWS)
    kept = [each for each in (record.best, record.last) if each]
    shown = {(each.step, each.losses): each for each in (*record.scores[::stride], record.scores[-1], *kept)}.values()
    rows = [
        {
            "step": f"{score.step:,}",
            "weights": "last" if score == record.last else "average" if score.is_average else "plain",
            "held-out loss": f"{score.loss:#.4g}" if math.isfinite(score.loss) else "not a number",
            "saved": "best" if record.best and score.losses == record.best.losses else None,
        }
        for score in sorted(shown, key=lambda score: (score.step, score == record.last))
    ]
    print(f"\n{table(rows)}")
    length = judge_length(record)
    _print_section(length.title, length.text, NOT_QUALITY)


def _print_section(title: str, *texts: str) -> None:
    print(f"\n{title}")
    for text in texts:
        print(textwrap.fill(printable(text), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))
