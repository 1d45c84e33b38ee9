"""Reads and writes the `.pth` file that records which trainers are attached in this Python environment.

A launcher script would not be enough, because trainers spawn their multi-GPU ranks as new Python processes.
"""

import re
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from stepforge.errors import ConfigError
from stepforge.trainer_files.trainers import ONETRAINER, Trainer
from stepforge.utils.files import editing, write_text
from stepforge_hook import ALL

# Python runs this line at every start. The name sorts after the file that puts an editable install on the path.
_NAME = "zz_stepforge.pth"
_LINE = """import sys; exec("try: import stepforge_hook; stepforge_hook.attach('{}')\\nexcept ImportError: pass")\n"""
_EARLIER_NAME = "zz_stepforge_onetrainer.pth"
_ASSUMED = ContextVar[Mapping[str, bool] | None]("assumed", default=None)


def hook_file(trainer: Trainer | None = None) -> Path:
    """The path of the `.pth` file. For OneTrainer it is an earlier release's file, while that exists."""
    folder = Path(sysconfig.get_path("purelib"))
    is_earlier = trainer is ONETRAINER and (folder / _EARLIER_NAME).is_file()
    return folder / (_EARLIER_NAME if is_earlier else _NAME)


def attached() -> dict[str, bool]:
    """Each attached trainer's name, and whether its own optimizers are taken over."""
    if (assumed := _ASSUMED.get()) is not None:
        return dict(assumed)
    words = " ".join(re.findall(r"attach\('(.*?)'\)", _text(hook_file()))).split()
    found = {word.removesuffix(ALL): word.endswith(ALL) for word in words}
    if (earlier := hook_file(ONETRAINER)) != hook_file():
        found[ONETRAINER.name] = "takes_all" in _text(earlier)
    return found


@contextmanager
def assuming(trainers: Mapping[str, bool]) -> Iterator[None]:
    """Have `attached` give these inside the block, for configs that another environment will run."""
    token = _ASSUMED.set(trainers)
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def describe(trainer: Trainer) -> str:
    """A sentence or two on whether the trainer is attached, and which optimizers stepforge then runs."""
    takes_all = attached().get(trainer.name)
    if takes_all is None:
        return "Not attached."
    which = "every optimizer that our core has" if takes_all else f"{trainer.by_default}, and others on request"
    return f"Attached, through {hook_file(trainer)}. It runs {which}."


def attach(trainer: Trainer, *, takes_all: bool = False) -> None:
    """Add the trainer to the file. `takes_all` asks for a takeover of its own optimizers."""
    with editing():
        _store({**attached(), trainer.name: takes_all}, trainer)


def detach(trainer: Trainer) -> bool:
    """Remove the trainer from the file. Returns whether it was attached."""
    with editing():
        others = attached()
        was_attached = others.pop(trainer.name, None) is not None
        if was_attached or not others:  # a damaged file names no trainer
            _store(others, trainer)
    return was_attached


def _store(trainers: Mapping[str, bool], changed: Trainer) -> None:
    try:
        if trainers:
            write_text(hook_file(), _LINE.format(" ".join(name + ALL * is_all for name, is_all in trainers.items())))
        else:
            hook_file().unlink(missing_ok=True)
        hook_file().with_name(_EARLIER_NAME).unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"{hook_file()} cannot be written: {error.strerror}. Use {changed.possessive} own environment."
        ) from None


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
