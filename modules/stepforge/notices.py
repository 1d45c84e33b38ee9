"""The two ways in which the library speaks to its user."""

import logging
import random
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from stepforge.errors import StepforgeWarning

logger = logging.getLogger("stepforge")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)

_SILENCED: ContextVar[list[str] | None] = ContextVar("silenced", default=None)
_BUILDING = ContextVar("building", default=False)
_prints_directly = False
_said: dict[Any, Any] = {}  # in this run. Python's warnings keep their record here too
_unstepped: Callable[[], object] = lambda: None  # noqa: E731  # the latest optimizer, until one has stepped


def print_directly() -> None:
    """Print notes and warnings to standard error, for a trainer that switches off logging or warnings."""
    global _prints_directly
    _prints_directly = True


def start_run() -> None:
    """Forget which messages have been shown, so that each appears once in the new run."""
    _said.clear()


@contextmanager
def building() -> Iterator[None]:
    """A new optimizer begins a new run, unless it joins others that are still waiting for their first step."""
    if _unstepped() is None and not _BUILDING.get():
        start_run()
    token = _BUILDING.set(True)
    try:
        yield
    finally:
        _BUILDING.reset(token)


def is_building() -> bool:
    """Whether stepforge itself is building an optimizer, which may be a library's."""
    return _BUILDING.get()


def await_first_step(optimizer: object | None) -> None:
    """Remember the newest optimizer until it takes its first step. Pass None once one has."""
    global _unstepped
    _unstepped = (lambda: None) if optimizer is None else weakref.ref(optimizer)


@contextmanager
def silenced() -> Iterator[list[str]]:
    """Suppress notes and warnings, for work that would repeat what the user is told elsewhere. Yields the warnings."""
    held: list[str] = []
    token = _SILENCED.set(held)
    try:
        yield held
    finally:
        _SILENCED.reset(token)


def note(message: str) -> None:
    """Log a line, or print it to standard error in a program that has set up no logging."""
    if _SILENCED.get() is not None:
        return
    if logger.hasHandlers() and not _prints_directly:
        state = random.getstate()  # rich's handler draws from the generator that trainers shuffle with
        logger.info(message)
        random.setstate(state)
    elif _prints_directly or logger.isEnabledFor(logging.INFO):
        print(f"stepforge: {message}", file=sys.stderr)


def note_once(message: str) -> None:
    """Give a note once in a run, however many optimizers the run has."""
    if _SILENCED.get() is None and message not in _said:
        _said[message] = True
        note(message)


def warn(message: str, category: type[StepforgeWarning] = StepforgeWarning) -> None:
    """Raise a Python warning once in a run, or print it after `print_directly`."""
    if (held := _SILENCED.get()) is not None:
        held.append(message)
    elif not _prints_directly:
        caller = sys._getframe(1).f_back or sys._getframe(1)
        module = caller.f_globals.get("__name__", "<unknown>")
        warnings.warn_explicit(message, category, caller.f_code.co_filename, caller.f_lineno, module, _said)
    elif message not in _said:
        _said[message] = True
        print(f"stepforge: warning: {message}", file=sys.stderr)
