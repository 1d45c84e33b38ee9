"""`stepforge onetrainer`."""

import argparse
from pathlib import Path
from typing import Any

from stepforge.cli.attach import attach_to, show_checks
from stepforge.errors import ConfigError
from stepforge.plugins.onetrainer import switch
from stepforge.trainer_files.trainers import ONETRAINER
from stepforge.utils.files import user_path

_ACTIONS = """enable loads the plugin whenever OneTrainer starts, and disable ends that. status checks the environment,
the hook and each seam. convert copies a backup, with optimizer state that OneTrainer continues without stepforge"""
# Each argument as it is typed, and the actions that take it.
_ARGUMENTS = {
    "backup": ("BACKUP", ("convert",)),
    "output": ("--output", ("convert",)),
    "all": ("--all", ("enable",)),
    "onetrainer": ("--onetrainer", ("enable", "status")),
}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("onetrainer", help="attach stepforge to the OneTrainer in this Python environment")
    parser.add_argument("action", choices=("enable", "disable", "status", "convert"), help=_ACTIONS)
    parser.add_argument(
        "backup", nargs="?", type=user_path, metavar="BACKUP", help="for convert: a folder in the workspace's backups"
    )
    parser.add_argument(
        "--all", action="store_true", help="for enable: run every optimizer that our core has on it, by default"
    )
    parser.add_argument(
        "--onetrainer",
        type=user_path,
        metavar="FOLDER",
        help="for enable and status: OneTrainer's folder (default: the one around this environment or this directory)",
    )
    parser.add_argument(
        "--output", type=user_path, metavar="FOLDER", help="for convert: the copy (default: BACKUP-stock)"
    )
    parser.set_defaults(run=_onetrainer)


def _onetrainer(arguments: argparse.Namespace) -> int | None:
    for name, (typed, actions) in _ARGUMENTS.items():
        if getattr(arguments, name) and arguments.action not in actions:
            raise ConfigError(f"{typed} is for {' and '.join(actions)}, and not for {arguments.action}.")
    return {"enable": _enable, "disable": _disable, "status": _status, "convert": _convert}[arguments.action](arguments)


def _enable(arguments: argparse.Namespace) -> int:
    root = ONETRAINER.find(arguments.onetrainer)  # its error comes before anything is changed
    attach_to(ONETRAINER, takes_all=arguments.all)
    return _report(root)


def _disable(arguments: argparse.Namespace) -> None:
    print(f"Disabled. {switch.AFTER_DISABLING}" if switch.disable() else "It was not enabled.")


def _status(arguments: argparse.Namespace) -> int:
    return _report(ONETRAINER.find(arguments.onetrainer))


def _report(root: Path | None) -> int:
    print(switch.describe(), flush=True)
    return int(show_checks(ONETRAINER, root))


def _convert(arguments: argparse.Namespace) -> None:
    from stepforge.plugins.onetrainer.convert import convert

    if arguments.backup is None:
        raise ConfigError("convert needs BACKUP, one of the folders in a workspace's backup folder.")
    copy, lost = convert(arguments.backup, arguments.output)
    print(f"Wrote {copy}. The original is unchanged.")
    print("\n- ".join(["Not carried over:", *lost]) if lost else "All of the optimizer's state is carried over.")
