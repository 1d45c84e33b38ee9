"""Settles which trainer and which Python are meant, and then starts itself again in that Python."""

import argparse
import io
import os
import subprocess
import sys
from pathlib import Path

from stepforge.errors import ConfigError, StepforgeError, one_line
from stepforge.installer import finding, project, steps
from stepforge.installer.asking import ask_path, dropped_path, pasted_path
from stepforge.installer.finding import Checkout, Python
from stepforge.trainer_files.trainers import TRAINERS


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    dropped = dropped_path(os.environ.pop("STEPFORGE_STARTED_AS", ""))
    typed = os.environ.pop("STEPFORGE_TYPED", "")  # the answer to the script's own question, if it found no Python
    parser = _parser()
    arguments, rest = parser.parse_known_args()
    if rest and not dropped:
        parser.error(f"it takes one folder, in quotes if its path has a space. This is left over: {' '.join(rest)}")
    try:
        if arguments.inside is None:
            folder = dropped or arguments.folder or (pasted_path(typed) if typed else None)
            return _hand_over(_checkout(folder, asks=not arguments.yes), arguments)
        if arguments.undo:
            return steps.undo(TRAINERS[arguments.inside], asks=not arguments.yes)
        return steps.install(
            TRAINERS[arguments.inside], arguments.folder, takes_all=arguments.all, asks=not arguments.yes
        )
    except (StepforgeError, OSError) as error:
        print(f"\n{one_line(error)}")
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="install", description="Installs, updates or repairs stepforge in a trainer.", allow_abbrev=False
    )
    parser.add_argument("folder", nargs="?", type=pasted_path, metavar="FOLDER", help="the trainer's")
    parser.add_argument("--python", type=pasted_path, help="the trainer's Python, or its environment's folder")
    parser.add_argument("--yes", action="store_true", help="ask nothing, and do not wait at the end")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--all",
        action=argparse.BooleanOptionalAction,
        help="run the trainer's own optimizers on stepforge too (default: as before, and at first yes)",
    )
    choice.add_argument("--undo", action="store_true", help="detach and uninstall stepforge")
    parser.add_argument("--inside", choices=TRAINERS, help=argparse.SUPPRESS)
    return parser


def _checkout(folder: Path | None, *, asks: bool) -> Checkout:
    if folder is None and not asks:
        raise ConfigError("--yes needs the trainer's folder.")
    folder = folder or ask_path("Which folder is your trainer's?", finding.likely_folders())
    while len(found := finding.checkouts_at(folder) if folder.exists() else []) != 1:
        if found:
            fault = f"{folder} holds several trainers: {', '.join(str(each.root) for each in found)}."
        elif folder.exists():
            fault = f"{folder} holds none of {', '.join(each.title for each in TRAINERS.values())}."
        else:
            fault = f"There is no folder {folder}."
        if not asks:
            raise ConfigError(fault)
        folder = ask_path(f"{fault}\nWhich folder is your trainer's?", [each.root for each in found])
    return found[0]


def _pythons(checkout: Checkout, given: Path | None, *, asks: bool) -> list[Python]:
    trainer = checkout.trainer
    if given:
        return [finding.python_at(given, trainer)]
    if own := finding.own_pythons(checkout):
        return own
    # Another program's environment may have the same packages, so the user picks.
    others = [python.path for python in finding.other_pythons(trainer)]
    fault = (
        f"{checkout.top} has no Python environment with {trainer.possessive} packages. If the trainer does not start "
        "yet, finish its own setup first."
    )
    if not asks:
        offers = "".join(f"\nThis one has them: {path}" for path in others)
        raise ConfigError(f"{fault} Otherwise name its Python, with --python.{offers}")
    while True:
        path = ask_path(f"{fault}\nWhich Python or environment runs it?", others)
        try:
            return [finding.python_at(path, trainer)]
        except ConfigError as error:
            fault = str(error)


def _hand_over(checkout: Checkout, arguments: argparse.Namespace) -> int:
    trainer, oldest, status = checkout.trainer, project.oldest_python(), 0
    flags = ["--yes"] * arguments.yes + ["--undo"] * arguments.undo
    flags += {None: [], True: ["--all"], False: ["--no-all"]}[arguments.all]
    for python in _pythons(checkout, arguments.python, asks=not arguments.yes):
        print(f"\nTrainer: {trainer.title}, in {checkout.root}\nPython:  {python.path}")
        if python.version < oldest:
            has, needs = (".".join(map(str, each)) for each in (python.version, oldest))
            print(
                f"\nThis is Python {has}, and stepforge needs {needs} or newer. Set the trainer up again with a newer "
                "Python, and start the installer again."
            )
            status = 1
            continue
        start = [python.path, Path(__file__).with_name("start.py"), checkout.root, "--inside", trainer.name, *flags]
        status = subprocess.run(list(map(str, start)), check=False).returncode or status
    return status
