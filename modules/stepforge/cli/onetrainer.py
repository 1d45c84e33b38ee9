"""`stepforge onetrainer`."""

import argparse
from pathlib import Path
from typing import Any

from stepforge.cli.doctor import show_finding
from stepforge.errors import ConfigError
from stepforge.hosts.onetrainer import switch
from stepforge.notices import note
from stepforge.utils.files import user_path

_AFTER_DISABLING = """OneTrainer is as it was from its next start. What was made meanwhile:
- Models and LoRAs are unaffected.
- Configs open, without stepforge's extra settings. One that names an entry which stepforge added falls back to
  ADAMW with only a line in the console, so choose another optimizer in it.
- Backups hold stepforge's optimizer state, which OneTrainer cannot be relied on to read. Run
  `stepforge onetrainer convert BACKUP` for a copy that it continues."""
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


def _onetrainer(arguments: argparse.Namespace) -> None:
    for name, (typed, actions) in _ARGUMENTS.items():
        if getattr(arguments, name) and arguments.action not in actions:
            raise ConfigError(f"{typed} is for {' and '.join(actions)}, and not for {arguments.action}.")
    {"enable": _enable, "disable": _disable, "status": _status, "convert": _convert}[arguments.action](arguments)


def _enable(arguments: argparse.Namespace) -> None:
    from stepforge.hosts.onetrainer.checks import find_onetrainer

    root = find_onetrainer(arguments.onetrainer)  # its error comes before anything is changed
    took_all = switch.takes_all()
    switch.enable(takes_all=arguments.all)
    if took_all and not arguments.all:
        note("This replaces the earlier `enable --all`. Add --all to keep that default.")
    _report(root)


def _disable(arguments: argparse.Namespace) -> None:
    print(f"Disabled. {_AFTER_DISABLING}" if switch.disable() else "It was not enabled.")


def _status(arguments: argparse.Namespace) -> None:
    from stepforge.hosts.onetrainer.checks import find_onetrainer

    _report(find_onetrainer(arguments.onetrainer))


def _report(root: Path | None) -> None:
    from stepforge.hosts.onetrainer.checks import examine

    print(switch.describe(), flush=True)
    for finding in examine(root):
        show_finding(finding)


def _convert(arguments: argparse.Namespace) -> None:
    from stepforge.hosts.onetrainer.convert import convert

    if arguments.backup is None:
        raise ConfigError("convert needs BACKUP, one of the folders in a workspace's backup folder.")
    copy, lost = convert(arguments.backup, arguments.output)
    print(f"Wrote {copy}. The original is unchanged.")
    print("\n- ".join(["Not carried over:", *lost]) if lost else "All of the optimizer's state is carried over.")
