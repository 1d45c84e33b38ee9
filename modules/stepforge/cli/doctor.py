"""`stepforge doctor`."""

import argparse
from typing import Any


def add_commands(commands: Any) -> None:
    commands.add_parser("doctor", help="check devices, compilers and a compiled step").set_defaults(run=_doctor)


def _doctor(_: argparse.Namespace) -> int:
    from stepforge.doctor import examine

    failed = False
    for finding in examine():
        print(f"{'FAIL' if finding.failed else '':4} {finding.subject + ':':24} {finding.text}", flush=True)
        failed |= finding.failed
    return int(failed)
