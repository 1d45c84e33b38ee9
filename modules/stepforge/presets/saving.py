"""Replaces a user's file: atomically, with a backup, and with a list of the keys that changed."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents import Document, new_document, read_document
from stepforge.trainer_files.documents.changes import changes_between
from stepforge.utils.files import atomic_writer, back_up

Tell = Callable[[str], object]


def document_at(path: Path) -> Document:
    """The document at a path, or an empty one if the file is missing or empty."""
    if os.path.exists(path) and not (path.is_file() and path.stat().st_size == 0):  # noqa: PTH110
        return read_document(path)
    return new_document(path)


def replace_file(old: Document, new: Document, *, dry_run: bool, tell: Tell) -> None:
    """Save `new` over `old`, unless the file is read-only or another program has changed it meanwhile."""
    path, changes = old.path, changes_between(old.data, new.data)
    if not changes:
        tell(f"{path} needs no change.")
        return
    lines = "".join(f"\n  {line}" for change in changes for line in change.lines())
    if old.data and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise ConfigError("it is read-only, so it was left as it is.")
    if dry_run:
        tell(f"Nothing was written. {path} would {'change' if old.data else 'be created'}:{lines}")
        return
    content = new.to_bytes()
    if document_at(path).text != old.text:
        raise ConfigError("another program has just saved it, so it was left as it is. Try again.")
    backup = back_up(path) if old.data else None
    with atomic_writer(path) as stream:
        stream.write(content)
    tell(f"Changed {path}, and kept the old file as {backup.name}:{lines}" if backup else f"Created {path}.")
