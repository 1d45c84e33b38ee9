"""The errors and warnings that stepforge raises, and `Problem`, which describes a fault as data."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with the user's settings, or that will not do what it seems to.

    `setting` is the setting to look at, such as "beta1" or "adam_beta1", or None if the problem has no single one.
    `message` says what is wrong. `cure` says what to do, unless the message already makes that plain.
    """

    setting: str | None
    message: str
    cure: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.cure}" if self.cure else self.message


class StepforgeError(Exception):
    """A fault whose message tells the user what to change. The CLI prints it with no traceback."""


class ConfigError(StepforgeError, ValueError):
    """A name, key, value or file that cannot be used.

    `problems` holds the causes as data. A plain text becomes a problem that names no setting.
    """

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(" ".join(map(str, problems)))
        self.problems = tuple(each if isinstance(each, Problem) else Problem(None, str(each)) for each in problems)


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
    """Cut the middle out of a long text, such as a message that quotes a user's value."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def one_line(error: Exception) -> str:
    """An error's text. For an `OSError` that is its file and cause, without Python's error number and quotes."""
    return f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else str(error)


@contextmanager
def naming(path: object, doing: str = "read") -> Iterator[None]:
    """Put `path` before the text of a `ConfigError` or `OSError` from the block. The error keeps its problems."""
    try:
        yield
    except ConfigError as error:
        named = ConfigError(f"{path}: {clipped(str(error), 800)}")
        named.problems = error.problems
        raise named from None
    except OSError as error:
        raise ConfigError(f"{path}: it cannot be {doing}: {error.strerror or error}.") from None
