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


@contextmanager
def silenced() -> Iterator[None]:
    """For work that repeats what the user has been told, or will be."""
    token = _SILENCED.set(True)
    try:
        yield
    finally:
        _SILENCED.reset(token)


def note(message: str) -> None:
    """Log a line, or print it to standard error in a program that has set up no logging."""
    if _SILENCED.get():
        return
    if logger.hasHandlers():
        logger.info(message)
    elif logger.isEnabledFor(logging.INFO):
        print(f"stepforge: {message}", file=sys.stderr)


def warn(message: str, category: type[StepforgeWarning] = StepforgeWarning) -> None:
    if not _SILENCED.get():
        warnings.warn(message, category, stacklevel=3)
