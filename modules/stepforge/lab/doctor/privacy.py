"""Takes the home folder and the user's name out of text that is to be shared."""

import getpass
import os
import re
from contextlib import suppress

from stepforge.utils.commands import without_paths

_SLASHES = r"[\\/]+"  # a compiler may turn them round, and a repr doubles them
# Also finds Windows' short names, and the Windows home as WSL sees it.
_ANY_HOME = rf"(?:\b[a-z]:)?{_SLASHES}(?:home|users){_SLASHES}[^\\/\s'\"]+(?:(?: [^\\/\s'\":]+){{1,3}}(?=[\\/]))?"


def anonymous(text: str) -> str:
    text = without_paths(text)
    home = [part for part in re.split(_SLASHES, os.path.expanduser("~")) if part]  # noqa: PTH111
    if home:
        own = _SLASHES.join(map(re.escape, home))
        text = re.sub(rf"(?:\b(?=[a-z]:)|{_SLASHES}){own}(?![^\W_])", "~", text, flags=re.IGNORECASE)
    text = re.sub(_ANY_HOME, "~", text, flags=re.IGNORECASE)
    with suppress(OSError, KeyError, ImportError):  # a container's user may have no name
        # An underscore does not hide it, as in /tmp/torchinductor_NAME.
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text, flags=re.IGNORECASE)
    return text
