"""`stepforge attach`, `detach` and `status`."""

import argparse
from pathlib import Path
from typing import Any

from stepforge.cli.doctor import show_check
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.plugins.attaching import checks
from stepforge.trainer_files import hook_file
from stepforge.trainer_files.trainers import ONETRAINER, TRAINERS, Trainer, trainer_named
from stepforge.utils.commands import own_command
from stepforge.utils.files import user_path

_AFTER_DETACHING = """Detached. {title} is as it was from its next start. What was made meanwhile:
- Models and LoRAs are unaffected.
{configs}
- Saved states and backups may hold stepforge's optimizer state, which the trainer cannot be relied on to read.
  To go on with such a run, put the state's path in place of PATH here, and resume from the copy that this writes:
  {command}"""
_CONFIGS = """\
- A config that needs stepforge to be attached stops with an error or a warning. No other optimizer takes its place."""
_ONETRAINER_CONFIGS = """\
- Configs open, without stepforge's extra settings. One that names an entry which stepforge added falls back to
  ADAMW with only a line in the console, so choose another optimizer in it."""


def add_commands(commands: Any) -> None:
    attach = commands.add_parser("attach", help="let a trainer in this Python environment run stepforge's optimizers")
    detach = commands.add_parser("detach", help="undo attach")
    status = commands.add_parser("status", help="list the attached trainers, or check one")
    for parser, run in ((attach, run_attach), (detach, run_detach), (status, run_status)):
        count = "?" if parser is status else None
        parser.add_argument("trainer", nargs=count, metavar="TRAINER", help=", ".join(TRAINERS))
        parser.set_defaults(run=run)
    attach.add_argument("--all", action="store_true", help="also run the trainer's own optimizers on our core")
    for parser in (attach, status):
        parser.add_argument(
            "--folder", type=user_path, help="the trainer's (default: the one around this environment or directory)"
        )


def run_attach(arguments: argparse.Namespace) -> int:
    trainer = trainer_named(arguments.trainer)
    root = trainer.find(arguments.folder)  # first, so that a wrong folder changes nothing
    took_all = hook_file.attached().get(trainer.name)
    hook_file.attach(trainer, takes_all=arguments.all)
    if took_all and not arguments.all:
        note("This replaces the earlier --all. Add --all to keep that default.")
    return _report(trainer, root)


def run_detach(arguments: argparse.Namespace) -> int:
    trainer = trainer_named(arguments.trainer)
    if hook_file.detach(trainer):
        configs = _ONETRAINER_CONFIGS if trainer is ONETRAINER else _CONFIGS
        print(_AFTER_DETACHING.format(title=trainer.title, configs=configs, command=own_command("convert", "PATH")))
    else:
        print("It was not attached.")
    return 0


def run_status(arguments: argparse.Namespace) -> int:
    if arguments.trainer is not None:
        trainer = trainer_named(arguments.trainer)
        return _report(trainer, trainer.find(arguments.folder))
    if arguments.folder:
        raise ConfigError("--folder needs TRAINER, the trainer whose folder it is.")
    for trainer in TRAINERS.values():
        print(f"{trainer.name + ':':16} {hook_file.describe(trainer)}")
    return 0


def _report(trainer: Trainer, root: Path | None) -> int:
    """Print the trainer's state and its checks. Returns the exit status, which is 1 if a check failed."""
    print(hook_file.describe(trainer), flush=True)
    results = list(checks.examine(trainer, root))
    for check in results:
        show_check(check)
    return int(any(check.failed for check in results))
