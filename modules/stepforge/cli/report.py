"""`stepforge report`."""

import argparse
import textwrap
from typing import Any

from stepforge.diagnostics.history import read_history
from stepforge.diagnostics.journal import DEFAULT_FOLDER
from stepforge.diagnostics.report import judged, write_judged
from stepforge.notices import note
from stepforge.utils.files import user_path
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
    report = judged(history)
    print(printable(report.summary))
    for finding in report.findings:
        print(f"\n{finding.title}")
        for text in (finding.evidence, *finding.advice):
            print(
                textwrap.fill(printable(text), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
            )
    if not report.findings:
        print("\nNo findings. The steps show none of the faults that this report looks for.")
    for remark in report.remarks:
        note(remark)
    target = write_judged(run, history, report, user_path(arguments.out) if arguments.out else None)
    note(f"The plots are in {target}. Open it in a browser.")
