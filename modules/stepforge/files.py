"""Atomic file writing."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_writer(path: str | os.PathLike[str], *, mode_of: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if (model := mode_of or target).exists():
            shutil.copymode(model, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_writer(path) as stream:
        stream.write(text.encode("utf-8", "backslashreplace"))


def back_up(path: Path) -> Path:
    """Copy a file to NAME.bak, or NAME.2.bak and so on, so that no earlier backup is lost."""
    names = (path.with_name(f"{path.name}{f'.{number}' if number > 1 else ''}.bak") for number in count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    with atomic_writer(backup, mode_of=path) as stream:
        stream.write(path.read_bytes())
    return backup


def user_path(text: str | os.PathLike[str]) -> Path:
    """With ~ expanded. `Path.expanduser` raises on an unknown user's."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
