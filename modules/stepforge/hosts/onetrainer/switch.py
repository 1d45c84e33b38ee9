"""Switches the plugin on and off for a Python environment, with one `.pth` file.

A launcher would not do: OneTrainer spawns its multi-GPU ranks, and they would train without the plugin.
"""

import sysconfig
from pathlib import Path

from stepforge.errors import ConfigError
from stepforge.utils.files import write_text

# Python runs this line at every start. The name sorts after the file that puts an editable install on the path.
_NAME = "zz_stepforge_onetrainer.pth"
_LINE = """import sys; exec("try: import stepforge_onetrainer_hook{}\\nexcept ImportError: pass")\n"""
_TAKES_ALL = "; stepforge_onetrainer_hook.finder.takes_all = True"


def hook_file() -> Path:
    return Path(sysconfig.get_path("purelib")) / _NAME


def is_enabled() -> bool:
    return hook_file().is_file()


def takes_all() -> bool:
    return is_enabled() and _TAKES_ALL in hook_file().read_text(encoding="utf-8", errors="replace")


def describe() -> str:
    if not is_enabled():
        return "Disabled."
    which = "every optimizer that our core has" if takes_all() else "the *_ADV optimizers, and others on request"
    return f"Enabled, through {hook_file()}. It runs {which}."


def enable(*, takes_all: bool = False) -> Path:
    try:
        write_text(hook_file(), _LINE.format(_TAKES_ALL * takes_all))
    except OSError as error:
        raise ConfigError(
            f"{hook_file()} cannot be written: {error.strerror}. Use OneTrainer's own environment."
        ) from None
    return hook_file()


def disable() -> bool:
    """Whether it was enabled."""
    was_enabled = is_enabled()
    hook_file().unlink(missing_ok=True)
    return was_enabled
