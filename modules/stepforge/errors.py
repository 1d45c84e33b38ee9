"""The errors and warnings that stepforge raises."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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


class DivergedError(StepforgeError, RuntimeError):
    """The built-in trainer's loss, weights or optimizer state blew up."""


class StepforgeWarning(UserWarning):
    """The base of stepforge's warnings."""


class CompileFallbackWarning(StepforgeWarning):
    """Compiling failed, so the step runs eagerly."""


class SkippedStepWarning(StepforgeWarning):
    """Some tensors skipped a step because of their gradients."""


def nearest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names closest to a mistyped one."""
    by_folded = {candidate.casefold(): candidate for candidate in valid}
    wanted = str(name)[:100].casefold()
    close = difflib.get_close_matches(wanted, by_folded, n=3, cutoff=0.6)
    close = close or difflib.get_close_matches(wanted, by_folded, n=1, cutoff=0)
    return f"Did you mean {' or '.join(repr(by_folded[match]) for match in close)}?" if close else ""


def clipped(text: str, most: int = 300) -> str:
    """For messages that quote a user's value, which may be of any length."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def one_line(error: Exception) -> str:
    """An `OSError` as its file and cause, without Python's number and quotes."""
    return f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else str(error)


@contextmanager
def naming(path: object, doing: str = "read") -> Iterator[None]:
    """Have the errors inside start with the file that they are about."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{path}: {clipped(str(error), 800)}") from None
    except OSError as error:
        raise ConfigError(f"{path}: it cannot be {doing}: {error.strerror or error}.") from None
