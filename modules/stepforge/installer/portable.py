"""A portable Python on Windows runs no startup hook, unless the `._pth` file beside it says `import site`."""

import sys
from pathlib import Path

from stepforge.utils.files import replacing

_LINES = b"\r\n# stepforge added the next line, and its uninstaller removes it.\r\nimport site\r\n"


def files_that_skip_hooks() -> list[Path]:
    return _files() if sys.flags.no_site else []


def allow_hooks() -> None:
    for path in files_that_skip_hooks():
        _write(path, path.read_bytes() + _LINES)


def restore() -> None:
    for path in _files():
        if _LINES in (content := path.read_bytes()):
            before, _, after = content.partition(_LINES)
            _write(path, b"\r\n".join(filter(None, [before, after])))


def _files() -> list[Path]:
    return sorted(Path(sys.executable).parent.glob("*._pth"))


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
