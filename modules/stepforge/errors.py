"""The errors and warnings that stepforge raises."""

import difflib
from collections.abc import Iterable


class StepforgeError(Exception):
    """A fault whose message tells the user what to change. The CLI prints it with no traceback."""


class ConfigError(StepforgeError, ValueError):
    """A name, key, value or file that cannot be used."""


class UnknownArgumentError(ConfigError, TypeError):
    """A keyword that a constructor does not have."""


class MissingPackageError(StepforgeError, ImportError):
    """An optional package is needed. The message holds the command that installs it."""


class StateError(StepforgeError, ValueError):
    """Optimizer state that does not fit. Nothing was changed."""


class StepError(StepforgeError, RuntimeError):
    """A step was refused. Weights, state and gradients are as they were."""


class NonFiniteGradientError(StepError):
    """A gradient holds NaN or Inf, or is too large to square."""


class StepforgeWarning(UserWarning):
    """The base of stepforge's warnings."""


class CompileFallbackWarning(StepforgeWarning):
    """Compiling failed, so the step runs eagerly."""


class SkippedStepWarning(StepforgeWarning):
    """Some tensors skipped a step because of their gradients."""


def nearest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names closest to a mistyped one."""
    by_folded = {candidate.casefold(): candidate for candidate in valid}
    wanted = str(name).casefold()
    close = difflib.get_close_matches(wanted, by_folded, n=3, cutoff=0.6)
    close = close or difflib.get_close_matches(wanted, by_folded, n=1, cutoff=0)
    return f"Did you mean {' or '.join(repr(by_folded[match]) for match in close)}?" if close else ""
