"""TOML."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents.changes import ABSENT, Change
from stepforge.trainer_files.documents.limits import MAX_DEPTH
from stepforge.utils.packages import require

# The parser's time and memory grow with the square of a dotted key's length.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


def parse(text: str, _repeats: list[str]) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    if _LONG_KEY.search(text):
        raise RecursionError
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ConfigError(f"it is not valid TOML: {error}.") from None


def to_toml(data: Mapping[str, Any]) -> str:
    if not any(isinstance(value, dict) for value in data.values()):  # a new kohya config needs no extra
        # JSON would escape a character above U+FFFF as two halves, which TOML refuses.
        return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in data.items())
    require("Writing TOML", {"tomlkit": "tomlkit"})
    import tomlkit

    return tomlkit.dumps(data)


def edit(text: str, changes: Sequence[Change]) -> str:
    require("Editing a TOML file", {"tomlkit": "tomlkit"})
    import tomlkit

    try:
        document = tomlkit.parse(text)
        for change in changes:
            table: Any = document
            for key in change.path[:-1]:
                table = table[key]
            _edit_table(table, change)
        return tomlkit.dumps(document)
    except (tomlkit.exceptions.TOMLKitError, ValueError) as error:
        raise ConfigError(str(error)) from None


def _edit_table(table: Any, change: Change) -> None:
    key = change.path[-1]
    if change.new is ABSENT:
        del table[key]
    elif isinstance(change.old, list) and isinstance(change.new, list):  # item by item, to keep lines and comments
        steps = SequenceMatcher(None, [*map(repr, change.old)], [*map(repr, change.new)]).get_opcodes()
        for kind, start, end, new_start, new_end in reversed(steps):
            items = change.new[new_start:new_end] if kind != "equal" else []
            for place in reversed(range(start + len(items), end) if kind != "equal" else ()):
                del table[key][place]
            for place, item in enumerate(items, start):
                if place < end:
                    table[key][place] = item
                else:
                    table[key].insert(place, item)
    else:
        table[key] = change.new


def refuse_null(value: Any) -> None:
    if value is None:
        raise ConfigError("TOML has no null, and this config holds one. Save it as JSON.")
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        refuse_null(each)
