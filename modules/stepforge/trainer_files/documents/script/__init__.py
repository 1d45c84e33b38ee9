"""The training command in a shell, batch or PowerShell script. Its data is each flag's list of values."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents.changes import Change
from stepforge.trainer_files.documents.script import commands, editing
from stepforge.trainer_files.documents.script.words import Shell

SUFFIXES: dict[str, Shell] = {".sh": "sh", ".bash": "sh", ".bat": "cmd", ".cmd": "cmd", ".ps1": "powershell"}
_SIGNS: dict[str, Shell] = {
    r"\A#!.*pwsh": "powershell",
    r"\A#!": "sh",
    r"^@echo |^@?set \"?\w+=| \^[ \t\r]*$": "cmd",
    r" `[ \t\r]*$|^\$(env:)?\w+ *=": "powershell",
    r"\s\\\r?$": "sh",
    r"[\w:.%]\\\w|%\w+%": "cmd",
}


class Syntax(NamedTuple):
    shell: Shell

    def parse(self, text: str, _repeats: list[str]) -> dict[str, list[str]]:
        found = commands.read(text, self.shell).commands
        if not (found and (data := found[0].data or {name: [] for name in found[0].variables})):
            raise ConfigError("it is a script with no command of kohya's trainers, which stepforge does not read.")
        return data

    def edit(self, text: str, changes: Sequence[Change]) -> str:
        return editing.edit(text, changes, self.shell)


SYNTAXES: dict[str, Syntax] = {shell: Syntax(shell) for shell in SUFFIXES.values()}


def shell_of(text: str, path: Path) -> Shell:
    """The name decides which shell runs a file. A text that is only pasted into one has to show it."""
    shown = (shell for sign, shell in _SIGNS.items() if re.search(sign, text, re.MULTILINE | re.IGNORECASE))
    return SUFFIXES.get(path.suffix.casefold()) or next(shown, "sh")
