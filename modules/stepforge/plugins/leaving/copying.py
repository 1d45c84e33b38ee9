"""Writes the converted copy of a saved state. The copy appears whole or not at all, and the original is only read."""

import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stepforge.core.checkpoint.files import load_checkpoint, save_checkpoint
from stepforge.errors import StateError
from stepforge.plugins.leaving.finding import is_our_state, optimizer_states
from stepforge.plugins.leaving.places import SavedState
from stepforge.utils.files import move, write_text
from stepforge.utils.packages import is_installed


def write_copy(saved: SavedState, output: Path, convert: Callable[[dict[str, Any]], None]) -> None:
    """`convert` changes one of our state dicts in place."""
    saved.check_output(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=output.parent) as scratch:
        copy = Path(scratch, "copy")
        try:
            with torch.serialization.safe_globals(_mere_data()):
                held = {each: _converted(each, copy / each.relative_to(saved.root), convert) for each in saved.files}
            if not any(held.values()):  # one alone may have none, as a stage of a pipeline that trains nothing
                raise StateError(f"{saved.files[0]} holds no optimizer's state.")
            if not (done := [each for each in held if any(held[each])]):
                raise StateError(f"{saved.root} was not saved by stepforge's core, so it needs no converting.")
            if saved.root.is_dir():
                _copy_the_rest(saved, copy, {*done, *saved.left_out})
        except OSError as error:
            if error.errno and str(error.filename or scratch).startswith(scratch):  # a name that the user never gave
                raise OSError(error.errno, error.strerror, str(output)) from None
            raise
        move(copy, output)


def _mere_data() -> list[Any]:
    """Classes that scripts save beside their optimizer, and whose loading runs nothing: arguments, paths and arrays."""
    classes: list[Any] = [Namespace, type(Path())]
    if is_installed("numpy"):
        import numpy

        array = numpy.zeros(1)
        kinds = {type(numpy.dtype(code)) for code in "?bBhHiIlLqQefd"}  # not objects
        classes += [numpy.ndarray, numpy.dtype, array.__reduce__()[0], array[0].__reduce__()[0], *kinds]
    return classes


def _converted(source: Path, target: Path, convert: Callable[[dict[str, Any]], None]) -> list[bool]:
    """Write the file's converted form, if it holds state of ours. Returns whether each optimizer in it was ours."""
    content = load_checkpoint(source)
    states = list(optimizer_states(content))
    were_ours = list(map(is_our_state, states))
    for state in filter(is_our_state, states):
        try:
            convert(state)
        except StateError as error:
            raise StateError(f"{source}: {error}") from None
    if any(were_ours):
        target.parent.mkdir(parents=True, exist_ok=True)
        save_checkpoint(content, target)
    return were_ours


def _copy_the_rest(saved: SavedState, copy: Path, skipped: set[Path]) -> None:
    def ignore(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name) in skipped]

    for name, text in saved.added.items():
        write_text(copy / name, text)
    try:
        shutil.copytree(saved.root, copy, ignore=ignore, dirs_exist_ok=True)
    except shutil.Error as error:  # it lists each file that failed
        source, _, cause = error.args[0][0]
        raise OSError(f"{source} could not be copied: {cause.partition(': ')[0]}") from None
