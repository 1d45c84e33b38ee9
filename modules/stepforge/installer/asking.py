"""The installer's questions, and paths as people paste or drop them."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from stepforge.errors import ConfigError
from stepforge.utils.files import user_path


def ask(question: str) -> str:
    try:
        return input(f"\n{question} ").strip()
    except EOFError:
        raise ConfigError("Nobody answered. To run without questions, give the trainer's folder and --yes.") from None


def agrees(question: str, *, default: bool) -> bool:
    answers = {"": default, "y": True, "yes": True, "n": False, "no": False}
    while True:
        answer = ask(f"{question}\nType y or n, and press Enter (Enter alone is {'y' if default else 'n'}):")
        if answer.casefold() in answers:
            return answers[answer.casefold()]


def ask_path(question: str, offers: Sequence[Path]) -> Path:
    """One of `offers` by its number, or any other path."""
    numbered = {str(number): offer for number, offer in enumerate(offers, 1)}
    lines = [question, *(f"  {number}: {offer}" for number, offer in numbered.items())]
    how = "Type its number, or drag another" if offers else "Drag it"
    while not (answer := ask("\n".join([*lines, f"{how} into this window or paste its path, and press Enter:"]))):
        pass
    return numbered.get(answer) or pasted_path(answer)


def pasted_path(text: str) -> Path:
    """Terminals and file managers each wrap a path in their own way. The reading that exists counts."""
    readings = [text.strip().strip("\"'"), text]
    if sys.platform != "win32":
        readings.append(unquote(readings[0].removeprefix("file://")))
        with suppress(ValueError):
            readings.append(" ".join(shlex.split(text)))
    paths = [Path(os.path.abspath(user_path(reading))) for reading in readings]  # noqa: PTH100
    return next(filter(os.path.exists, paths), paths[0])


def dropped_path(started_as: str) -> Path | None:
    """What was dropped on a .bat file, from cmd's own command line.

    Explorer quotes a path only if it has a space, so cmd cuts any other at an &, a comma or a semicolon, and drops a ^.
    """
    found = re.search(r'(?i)/c ""[^"]+\\(?:un)?install\.bat" ([a-z]:\\[^" ]+)"\s*$', started_as)
    return Path(found[1]) if found else None
