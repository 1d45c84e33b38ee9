"""Atomic file writing, by one writer at a time."""

import glob
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

_STALE_AFTER, _LONGEST_EDIT = 3600, 120  # seconds
_LONGEST_HOLD = 5 if sys.platform == "win32" else 0  # likewise


@contextmanager
def editing() -> Iterator[None]:
    """Keeps this user's other writers out from reading a file to replacing it. One lock serves, as edits are short."""
    from filelock import FileLock

    user = hashlib.sha256(os.fsencode(user_path("~"))).hexdigest()[:16]
    with FileLock(Path(tempfile.gettempdir(), f"stepforge-{user}.lock"), timeout=_LONGEST_EDIT):
        yield


@contextmanager
def replacing(path: str | os.PathLike[str], *, mode_of: Path | None = None) -> Iterator[Path]:
    """A name to write to, whose file takes the place of `path` if nothing goes wrong. Errors name `path`."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        try:
            _clear_stale(target)
            yield partial
            # Under Wine a needless chmod keeps the file hidden, and Python skips a hidden .pth file.
            if (model := mode_of or target).exists() and model.stat().st_mode != partial.stat().st_mode:
                shutil.copymode(model, partial)
            move(partial, target)
        finally:
            with suppress(OSError):  # which would hide the cause
                partial.chmod(stat.S_IWUSR)  # Windows deletes no read-only file
                partial.unlink()
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def move(source: Path, target: Path) -> None:
    """Windows refuses while a file of either is open, as a virus scanner has each new one for a moment."""
    deadline = time.monotonic() + _LONGEST_HOLD
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.05)


def _clear_stale(target: Path) -> None:
    """What a killed writer left. A newer one may be another process's, which is still at work."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _STALE_AFTER:
                partial.unlink()


@contextmanager
def atomic_writer(path: str | os.PathLike[str], *, mode_of: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete and on disk."""
    with replacing(path, mode_of=mode_of) as partial, partial.open("x+b") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def flush_to_disk(folder: Path) -> None:
    """For files that another library has written, so that a power cut after their move leaves them whole."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as stream:
            os.fsync(stream.fileno())


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_writer(path) as stream:
        stream.write(text.encode("utf-8", "backslashreplace"))


def backup_name(path: Path) -> Path:
    """NAME.bak, or NAME.2.bak and so on, so that no earlier backup is lost."""
    names = (path.with_name(f"{path.name}{f'.{number}' if number > 1 else ''}.bak") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def back_up(path: Path) -> Path:
    backup = backup_name(path)
    with atomic_writer(backup, mode_of=path) as stream:
        stream.write(path.read_bytes())
    return backup


def user_path(text: str | os.PathLike[str]) -> Path:
    """With ~ expanded. `Path.expanduser` raises on an unknown user's."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
