"""The two ways in which the library speaks to its user."""

import logging
import sys
import warnings

from stepforge.errors import StepforgeWarning

logger = logging.getLogger("stepforge")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def note(message: str) -> None:
    """Log a line, or print it to standard error in a program that has set up no logging."""
    if logger.hasHandlers():
        logger.info(message)
    elif logger.isEnabledFor(logging.INFO):
        print(f"stepforge: {message}", file=sys.stderr)


def warn(message: str, category: type[StepforgeWarning] = StepforgeWarning) -> None:
    warnings.warn(message, category, stacklevel=3)
