"""`stepforge run`."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError
from stepforge.plugins.attaching.child import python_path
from stepforge.plugins.scripts.request import Request
from stepforge.trainer_files.trainers import TRAINERS
from stepforge.utils.commands import own_command

_OVERRIDE = re.compile(r"[A-Za-z_][\w.]*=")
_NOT_PYTHON = (".sh", ".bat", ".cmd", ".ps1", ".ipynb")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run an unedited training script on stepforge's optimizers",
        usage="%(prog)s [--preset NAME] [key=value ...] SCRIPT [ARGUMENTS]",
        description="SCRIPT is a Python file, -m MODULE, or a program of this environment such as accelerate or "
        "torchrun. All that follows it is its own. Example: stepforge run ema_decay=0.99 train.py --epochs 3",
        allow_abbrev=False,
    )
    parser.add_argument("--preset", metavar="NAME", help="a preset, file or entry in place of the script's optimizer")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings, such as ema_decay=0.99")
    parser.set_defaults(run=_run)


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our words, and those from SCRIPT on, which argparse must not see."""
    for index, word in enumerate(words):
        is_ours = word.startswith("-") or (_OVERRIDE.match(word) and not os.path.isfile(word))  # noqa: PTH113
        if word in ("-m", "--") or not (is_ours or (index and words[index - 1] == "--preset")):
            return list(words[:index]), list(words[index + (word == "--") :])
    return list(words), []


def _run(arguments: argparse.Namespace) -> int:
    request, command = Request.read(arguments.preset, arguments.overrides), _command(arguments.script)
    if sys.flags.isolated:
        raise ConfigError("This Python ignores PYTHONPATH, as portable ones do, so the script needs a venv's.")
    variables = {**os.environ, **request.as_environment(), "PYTHONPATH": python_path()}
    sys.stderr.flush()
    if sys.platform != "win32":  # the script becomes this process, so that a launcher's signals reach it
        os.execve(command[0], command, variables)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the script too, which may want to save first
    return subprocess.run(command, env=variables, check=False).returncode


def _command(words: Sequence[str]) -> list[str]:
    if not words or list(words) == ["-m"]:
        raise ConfigError("run needs SCRIPT, the training script, with its arguments after it.")
    script = Path(words[0])
    if script.suffix.casefold() in _NOT_PYTHON:
        raise ConfigError(f"{script} is no Python script. In it, start the script with `{own_command('run')}`.")
    for word in (word for word in words if word.endswith(".py") and os.path.isfile(word)):  # noqa: PTH113
        _refuse_trainer(Path(word))
    if words[0] == "-m" or script.is_file():
        return [sys.executable, *words]
    if words[0] in ("python", "python3", "py"):
        return [sys.executable, *words[1:]]
    if program := shutil.which(words[0], path=sysconfig.get_path("scripts")):
        return [program, *words[1:]]
    raise ConfigError(f"There is no script {words[0]}, and no program of that name in this Python environment.")


def _refuse_trainer(script: Path) -> None:
    """These trainers patch their optimizers and save in ways of their own, which only their plugins know."""
    for folder in script.resolve().parents[:2]:
        for trainer in (each for each in TRAINERS.values() if each.is_in(folder) or each.is_in(folder / "src")):
            attach = own_command("attach", trainer.name, "--all", "--folder", folder)
            raise ConfigError(f"{script} is {trainer.possessive}. Run `{attach}` once, and then start it as usual.")
