"""The differences between two versions of a file's data, key by key."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stepforge.errors import clipped

ABSENT: Any = object()


@dataclass(frozen=True)
class Change:
    """`old` is `ABSENT` for a key that is added, and `new` for one that is removed."""

    path: tuple[Any, ...]
    old: Any
    new: Any

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))

    def lines(self) -> Iterator[str]:
        """A table that is added or removed has a line for each of its keys."""
        if ABSENT in (self.old, self.new) and isinstance(table := self.new if self.old is ABSENT else self.old, dict):
            for key, value in table.items():
                pair = (ABSENT, value) if self.old is ABSENT else (value, ABSENT)
                yield from Change((*self.path, key), *pair).lines()
        else:
            yield f"{self.key}: {shown(self.old)} -> {shown(self.new)}"


def shown(value: Any) -> str:
    if value is ABSENT:
        return "(not set)"
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True).replace("Infinity", "inf")
    return clipped(text).encode(errors="backslashreplace").decode()  # another encoding's bytes cannot be printed


def changes_between(old: Any, new: Any, path: tuple[Any, ...] = ()) -> list[Change]:
    if isinstance(old, Mapping) and isinstance(new, Mapping) and (new or not path):  # YAML has no empty block
        pairs = [(key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in {**new, **old}]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and dict in map(type, old):
        pairs = [(place, *pair) for place, pair in enumerate(zip(old, new, strict=True))]
    else:
        # True equals 1, and NaN does not equal itself.
        is_same = (old == new and isinstance(old, bool) == isinstance(new, bool)) or repr(old) == repr(new)
        return [] if is_same else [Change(path, old, new)]
    return [change for key, before, after in pairs for change in changes_between(before, after, (*path, key))]


def copied(data: Any) -> Any:
    """Unlike `copy.deepcopy`, this separates what YAML's aliases share."""
    if isinstance(data, dict):
        return {key: copied(value) for key, value in data.items()}
    return [copied(value) for value in data] if isinstance(data, list) else data


def given_twice(key: Any, first: Any, second: Any) -> str:
    return f"{key!r} is given twice, as {shown(first)} and as {shown(second)}."
