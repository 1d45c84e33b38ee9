"""The two ways in which the library speaks to its user."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stepforge.errors import StepforgeWarning

logger = logging.getLogger("stepforge")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)

_SILENCED = ContextVar("silenced", default=False)
_COLLECTED = ContextVar[list[str] | None]("collected", default=None)
_printed_warnings: set[str] | None = None  # once everything is printed directly


def print_directly() -> None:
    """For a trainer that switches off logging or warnings in all of its process."""
    global _printed_warnings
    _printed_warnings = set()


@contextmanager
def silenced() -> Iterator[None]:
    """For work that repeats what the user has been told, or will be."""
    token = _SILENCED.set(True)
    try:
        yield
    finally:
        _SILENCED.reset(token)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """They go into the list, and are not shown."""
    token = _COLLECTED.set(collected := list[str]())
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def note(message: str) -> None:
    """Log a line, or print it to standard error in a program that has set up no logging."""
    if _SILENCED.get():
        return
    if logger.hasHandlers() and _printed_warnings is None:
        logger.info(message)
    elif _printed_warnings is not None or logger.isEnabledFor(logging.INFO):
        print(f"stepforge: {message}", file=sys.stderr)


def warn(message: str, category: type[StepforgeWarning] = StepforgeWarning) -> None:
    if _SILENCED.get():
        return
    if (collected := _COLLECTED.get()) is not None:
        collected.append(message)
    elif _printed_warnings is None:
        warnings.warn(message, category, stacklevel=3)
    elif message not in _printed_warnings:
        _printed_warnings.add(message)
        print(f"stepforge: warning: {message}", file=sys.stderr)
