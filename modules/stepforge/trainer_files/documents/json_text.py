"""JSON."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents.changes import ABSENT, Change, given_twice

_BETWEEN = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


def parse(text: str, repeats: list[str]) -> Any:
    def as_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if len(repeats) < 10 and key in mapping and mapping[key] != value:
                repeats.append(given_twice(key, mapping[key], value))
            mapping[key] = value
        return mapping

    try:
        return json.loads(text, object_pairs_hook=as_mapping)
    except json.JSONDecodeError as error:
        raise ConfigError(f"it is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except ValueError as error:  # an integer of thousands of digits
        raise ConfigError(f"it is not valid JSON: {error}") from None


def strict(value: Any) -> Any:
    """JSON has no infinity, so that becomes the text "inf"."""
    if isinstance(value, Mapping):
        return {key: strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [strict(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def to_json(data: Any, *, for_others: bool = False) -> str:
    """Other trainers read with the system's encoding, so they get ASCII."""
    return json.dumps(strict(data), indent=4 if for_others else 2, ensure_ascii=for_others) + "\n"


class _Member(NamedTuple):
    key: str | int
    start: int
    value_start: int
    end: int


def edit(text: str, changes: Sequence[Change]) -> str:
    indent = re.match(r"\s*\{\s*\n([ \t]+)", text)
    for change in changes:
        opening = text.index("{")
        for key in change.path[:-1]:
            opening = {member.key: member for member in _members(text, opening)}[key].value_start
        text = _edit_object(text, opening, change.path[-1], change.new, indent[1] if indent else None)
    return text


def _edit_object(text: str, opening: int, key: str | int, value: Any, indent: str | None) -> str:
    def rendered(value: Any, place: int, old: str = "") -> str:
        """A value keeps the letters, or the bytes of another encoding, that it had unescaped."""
        margin = re.findall(r"^[ \t]*", text[text.rfind("\n", 0, place) + 1 : place])[0]
        lines = json.dumps(value, indent=indent if isinstance(value, dict) else None, ensure_ascii=old.isascii())
        return lines.replace("\n", "\n" + margin)

    members = _members(text, opening)
    place = {member.key: place for place, member in enumerate(members)}.get(key)
    if place is not None and value is not ABSENT:
        member = members[place]
        new = rendered(value, member.start, text[member.value_start : member.end])
        return text[: member.value_start] + new + text[member.end :]
    if place is not None:
        if place:
            return text[: members[place - 1].end] + text[members[place].end :]
        return text[: members[0].start] + text[members[1].start if members[1:] else members[0].end :]
    if not members:
        return text[:opening] + rendered({key: value}, opening) + text[text.index("}", opening) + 1 :]
    last = members[-1]
    gap = text[len(text[: last.start].rstrip()) : last.start] or " "
    return f"{text[: last.end]},{gap}{json.dumps(key)}: {rendered(value, last.start)}{text[last.end :]}"


def _members(text: str, opening: int) -> list[_Member]:
    """Where the members of the object or array that opens here stand. The text is known to be valid."""

    def next_token(place: int) -> int:
        between = _BETWEEN.match(text, place)
        assert between
        return between.end()

    members: list[_Member] = []
    end = opening + 1
    while text[start := next_token(end)] not in "]}":
        key, after_key = _DECODER.raw_decode(text, start) if text[opening] == "{" else (len(members), start)
        value_start = next_token(after_key)
        end = _DECODER.raw_decode(text, value_start)[1]
        members.append(_Member(key, start, value_start, end))
    return members
