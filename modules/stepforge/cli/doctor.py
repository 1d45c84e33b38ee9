"""`stepforge doctor`."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepforge.errors import ConfigError, naming
from stepforge.notices import note
from stepforge.trainer_files.documents.json_text import to_json
from stepforge.utils.check import Check
from stepforge.utils.files import user_path, write_text
from stepforge.utils.tables import table

if TYPE_CHECKING:
    from stepforge.lab.doctor.report import Report

_DEFAULT_REPORT = "stepforge-report.json"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check devices, compilers and a compiled step")
    parser.add_argument(
        "--report",
        nargs="?",
        const=_DEFAULT_REPORT,
        type=user_path,
        metavar="FILE",
        help="also check compiled steps against eager and race torch's fused AdamW, and write it all to a file that "
        f"can be shared (default: {_DEFAULT_REPORT})",
    )
    parser.add_argument("--device", help="for --report: cpu, cuda, cuda:1 and so on (default: a GPU if there is one)")
    parser.add_argument("--overwrite", action="store_true", help="let --report replace an existing file")
    parser.set_defaults(run=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    if arguments.report:
        _check_destination(arguments.report, overwrite=arguments.overwrite)
    elif arguments.device or arguments.overwrite:
        raise ConfigError("--device and --overwrite need --report.")

    from stepforge.lab.doctor.checks import examine
    from stepforge.lab.doctor.report import Report
    from stepforge.utils.devices import choose_device

    device = choose_device(arguments.device) if arguments.device else None
    examined = []
    for check in examine():
        show_check(check)
        examined.append(check)
    failed = any(check.failed for check in examined)
    if arguments.report:
        report = Report(device or choose_device("auto"), examined)
        report.measure()
        _show(report)
        _check_destination(arguments.report, overwrite=arguments.overwrite)  # a minute has passed
        with naming(arguments.report, "written"):
            write_text(arguments.report, to_json(report.shareable()))
        note(f"Wrote {arguments.report}")
        failed |= report.failed
    return int(failed)


def show_check(check: Check) -> None:
    print(f"{'FAIL' if check.failed else '':4} {check.subject + ':':24} {check.text}", flush=True)


def _check_destination(path: Path, *, overwrite: bool) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"{path} cannot be written: it must be a file in a folder that exists.")
    if os.path.lexists(path) and not overwrite:
        raise ConfigError(f"{path} exists. Name another file, or add --overwrite.")


def _show(report: "Report") -> None:
    from stepforge.lab.bench.report import target_rows

    agreements = [
        {
            "case": each.case,
            "back end": each.backend,
            "gap to eager": f"{each.gap:.2g}",
            "at most": f"{each.at_most:g}",
            "verdict": "passed" if each.passed else "FAIL",
        }
        for each in report.agreements
    ]
    for rows in filter(None, (agreements, target_rows(report.race))):
        print(f"\n{table(rows)}", flush=True)
    if report.error:
        print(f"\nFAIL The measurements stopped early. {report.error}", flush=True)
