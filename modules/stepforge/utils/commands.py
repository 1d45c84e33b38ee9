"""Command lines for messages. They name this Python, because a trainer's environment is seldom on the PATH."""

import re
import shlex
import shutil
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

# What cmd and PowerShell both pass on unquoted. PowerShell would split a word such as -a.b.
_PLAIN_ON_WINDOWS = re.compile(r"-[\w-]*|[\w./\\][\w.:/\\=+~-]*")
# PowerShell needs an & before a quoted program, and cmd refuses a line that starts with one. Both take this.
_CALL = "echo .;& "


def command_line(*words: object) -> str:
    """The words, quoted for sh, or on Windows for cmd and PowerShell alike.

    No spelling suits both of those for a word with a $ or a `, or with a variable's name between two %.
    """
    texts = list(map(str, words))
    if sys.platform != "win32":
        return shlex.join(texts)
    line = " ".join(map(_quoted_for_windows, texts))
    return _CALL * line.startswith('"') + line


def own_command(*words: object) -> str:
    """A command of stepforge's, such as `own_command("attach", "sd-scripts")`, that can be pasted anywhere.

    A word that is a `Path` is made absolute.
    """
    absolute = (word.absolute() if isinstance(word, Path) else word for word in words)
    return command_line(_console_python(), "-m", "stepforge", *absolute)


def pip_command(*requirements: str) -> str:
    """The command that installs these into this environment."""
    return command_line(*pip_words("install"), *requirements)


def pip_words(action: str) -> list[str]:
    """How to start `pip install` or `pip uninstall` for this environment. One that uv has made has no pip."""
    python = _console_python()
    # setuptools would take importlib.util's search for an import of pip, and then break torch.compile.
    if PathFinder.find_spec("pip") is None:
        if uv := shutil.which("uv"):
            return [uv, "pip", action, "--python", python]
        # The pip that comes with Python runs from its wheel. Debian keeps that in a folder of its own.
        folders = [
            Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled"),
            sysconfig.get_config_var("WHEEL_PKG_DIR"),
        ]
        if wheels := [wheel for folder in filter(None, folders) for wheel in Path(folder).glob("pip-*.whl")]:
            return [python, str(wheels[0] / "pip"), action]
    return [python, "-m", "pip", action]


def without_paths(text: str) -> str:
    """The text with its commands as the docs spell them, for a file that others will read."""
    return text.replace(own_command(), "stepforge").replace(pip_command(), "pip install")


def _console_python() -> str:
    """pythonw, on which ai-toolkit runs its jobs, would print nothing."""
    return re.sub(r"(?i)pythonw(?=\.exe$)", "python", sys.executable)


def _quoted_for_windows(word: str) -> str:
    """`subprocess.list2cmdline` would leave the & of a folder's name to the shell."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""') + '"'
