"""`stepforge onetrainer`."""

import argparse
from typing import Any

from stepforge.cli.attach import run_attach, run_detach, run_status
from stepforge.cli.convert import run_convert
from stepforge.errors import ConfigError
from stepforge.trainer_files.trainers import ONETRAINER
from stepforge.utils.files import user_path

_ACTIONS = "other names for `stepforge attach onetrainer`, `detach`, `status` and `convert`"
# Each argument's spelling on the command line, and the actions that take it.
_ARGUMENTS = {
    "backup": ("BACKUP", ("convert",)),
    "output": ("--output", ("convert",)),
    "all": ("--all", ("enable",)),
    "folder": ("--onetrainer", ("enable", "status")),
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
        dest="folder",
        type=user_path,
        metavar="FOLDER",
        help="for enable and status: OneTrainer's folder (default: the one around this environment or this directory)",
    )
    parser.add_argument(
        "--output", type=user_path, metavar="FOLDER", help="for convert: the copy (default: BACKUP-stock)"
    )
    parser.set_defaults(run=_onetrainer, trainer=ONETRAINER.name)


def _onetrainer(arguments: argparse.Namespace) -> int:
    for name, (typed, actions) in _ARGUMENTS.items():
        if getattr(arguments, name) and arguments.action not in actions:
            raise ConfigError(f"{typed} is for {' and '.join(actions)}, and not for {arguments.action}.")
    runs = {"enable": run_attach, "disable": run_detach, "status": run_status, "convert": _convert}
    return runs[arguments.action](arguments)


def _convert(arguments: argparse.Namespace) -> int:
    if arguments.backup is None:
        raise ConfigError("convert needs BACKUP, one of the folders in a workspace's backup folder.")
    return run_convert(arguments.backup, arguments.output)
