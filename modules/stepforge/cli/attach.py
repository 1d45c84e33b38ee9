"""`stepforge attach`, `detach` and `status`."""

import argparse
from pathlib import Path
from typing import Any

from stepforge.cli.doctor import show_check
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.plugins.attaching import checks
from stepforge.plugins.onetrainer.switch import AFTER_DISABLING
from stepforge.trainer_files import hook_file as hook_file
from stepforge.trainer_files.trainers import ONETRAINER, TRAINERS, Trainer, trainer_named
from stepforge.utils.files import user_path

_AFTER_DETACHING = """{title} is as it was from its next start. What was made meanwhile:
- Models and LoRAs are unaffected.
- A config that needs stepforge to be attached stops with an error or a warning. No other optimizer takes its place.
- The trainer's own optimizers cannot be relied on to read state that our core saved, as it does under --all."""


def add_commands(commands: Any) -> None:
    attach = commands.add_parser("attach", help="let a trainer in this Python environment run stepforge's optimizers")
    detach = commands.add_parser("detach", help="undo attach")
    status = commands.add_parser("status", help="list the attached trainers, or check one")
    for parser, run in ((attach, _attach), (detach, _detach), (status, _status)):
        parser.add_argument("host", nargs="?" if run is _status else None, metavar="HOST", help=", ".join(TRAINERS))
        parser.set_defaults(run=run)
    attach.add_argument("--all", action="store_true", help="also run the trainer's own optimizers on our core")
    for parser in (attach, status):
        parser.add_argument(
            "--folder", type=user_path, help="the trainer's (default: the one around this environment or directory)"
        )


def attach_to(trainer: Trainer, *, takes_all: bool) -> None:
    took_all = hook_file.attached().get(trainer.name)
    hook_file.attach(trainer, takes_all=takes_all)
    if took_all and not takes_all:
        note("This replaces the earlier --all. Add --all to keep that default.")


def show_checks(trainer: Trainer, root: Path | None) -> bool:
    """Whether any failed."""
    examined = list(checks.examine(trainer, root))
    for check in examined:
        show_check(check)
    return any(check.failed for check in examined)


def _attach(arguments: argparse.Namespace) -> int:
    trainer = trainer_named(arguments.host)
    root = trainer.find(arguments.folder)  # its error comes before anything is changed
    attach_to(trainer, takes_all=arguments.all)
    return _report(trainer, root)


def _detach(arguments: argparse.Namespace) -> None:
    trainer = trainer_named(arguments.host)
    after = AFTER_DISABLING if trainer is ONETRAINER else _AFTER_DETACHING.format(title=trainer.title)
    print(f"Detached. {after}" if hook_file.detach(trainer) else "It was not attached.")


def _status(arguments: argparse.Namespace) -> int:
    if arguments.host is None:
        if arguments.folder:
            raise ConfigError("--folder needs HOST, the trainer whose folder it is.")
        for trainer in TRAINERS.values():
            print(f"{trainer.name + ':':16} {hook_file.describe(trainer)}")
        return 0
    trainer = trainer_named(arguments.host)
    return _report(trainer, trainer.find(arguments.folder))


def _report(trainer: Trainer, root: Path | None) -> int:
    print(hook_file.describe(trainer), flush=True)
    return int(show_checks(trainer, root))
