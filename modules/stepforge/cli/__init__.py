"""The `stepforge` command. Results go to standard output; notes, warnings and errors to standard error."""

import argparse
import errno
import io
import logging
import os
import stat
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from stepforge.cli import (
    attach,
    bench,
    check,
    compare,
    convert,
    describe,
    doctor,
    export,
    gui,
    memory,
    onetrainer,
    report,
    run,
    train,
)
from stepforge.errors import StepforgeError, StepforgeWarning, nearest, one_line
from stepforge.notices import logger


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="stepforge", description="The optimizer layer for diffusion trainers.")
    installed = next((each.version for each in metadata.distributions(name="stepforge")), "(not installed)")
    parser.add_argument("--version", action="version", version=f"stepforge {installed}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (describe, export, check, train, report, compare, memory, bench, doctor, gui):
        module.add_commands(commands)
    for module in (attach, run, convert, onetrainer):
        module.add_commands(commands)
    if not argv or argv[0].startswith("-"):
        parser.parse_args(argv)
        parser.print_help()
        return 0
    if argv[0] not in commands.choices:
        parser.error(f"there is no command {argv[0]!r}. {nearest(argv[0], commands.choices)}")
    own_words, script_words = run.split(argv[1:]) if argv[0] == "run" else (argv[1:], [])
    arguments = commands.choices[argv[0]].parse_intermixed_args(own_words, argparse.Namespace(script=script_words))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows console may not have a preset's letters
    try:
        with _plain_warnings(), _notes_to_stderr():
            status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
    except (StepforgeError, OSError) as error:
        if _is_broken_pipe(error):  # as in `stepforge list | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        print(f"stepforge: error: {one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("stepforge: interrupted.", file=sys.stderr)
        return 130
    return status


def _is_broken_pipe(error: Exception) -> bool:
    """Whether the reader of our output has gone. Windows reports that as an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show each of our warnings once, without the line of source that raised it."""
    shown: set[str] = set()
    with warnings.catch_warnings():
        warnings.simplefilter("always", StepforgeWarning)
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **more: Any) -> None:
            if not issubclass(category, StepforgeWarning):
                show_others(message, category, *rest, **more)
            elif str(message) not in shown:
                shown.add(str(message))
                print(f"stepforge: warning: {message}", file=sys.stderr)

        warnings.showwarning = show
        yield


@contextmanager
def _notes_to_stderr() -> Iterator[None]:
    """Print notes to standard error, whatever logging an imported library sets up."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("stepforge: %(message)s"))
    propagates, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates
