"""Command lines for messages. They name this Python, because a trainer's environment is seldom on the PATH."""

import shlex
import subprocess
import sys


def command_line(*words: object) -> str:
    """The words, quoted for this system's shell."""
    texts = list(map(str, words))
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def own_command(*words: object) -> str:
    """A command of stepforge's, such as `own_command("attach", "sd-scripts")`, that can be pasted anywhere."""
    return command_line(sys.executable, "-m", "stepforge", *words)


def pip_command(*requirements: str) -> str:
    """The command that installs these into this environment."""
    return command_line(sys.executable, "-m", "pip", "install", *requirements)
