"""The on-disk cache of built kernels, which a user's processes share."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stepforge.utils.files import atomic_writer, user_path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    shared = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stepforge"
    return user_path(os.environ.get("STEPFORGE_CACHE_DIR") or shared) / "kernels"


def cached(recipe: str, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, from the cache if possible. `recipe` must hold everything that the result depends on.

    Each file begins with a digest of its name and content, so a damaged one is rebuilt. A cache that cannot be read or
    written only costs time.
    """
    path = folder() / hashlib.sha256(recipe.encode()).hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(path, built := stored[_DIGEST_BYTES:]):
            return built
    built = build()
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_writer(path) as stream:
            stream.write(_digest(path, built) + built)
    return built


def _digest(path: Path, built: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + built).digest()
