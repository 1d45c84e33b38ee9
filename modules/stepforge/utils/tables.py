"""Rows as a Markdown table."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# An underscore inside a word, a backslash before a letter and a sign between spaces are plain to Markdown.
_MARKUP = re.compile(r"[|`*~$\[\]]|&(?=#?\w+;)|\\(?![^\W_])|(?<![^\W_])_|_(?![^\W_])|^[#>]|^[-+](?= )")


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Columns that are empty throughout are left out."""
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]
    cells = [[*map(as_text, columns)], *([as_text(cell(row[name])) for name in columns] for row in rows)]
    widths = [max(len(line[place]) for line in cells) for place in range(len(columns))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def as_text(text: str) -> str:
    """So that Markdown shows it as it is, on one line."""
    return re.sub(r"<(?=\S)", "&lt;", _MARKUP.sub(r"\\\g<0>", printable(text)))


def printable(text: str) -> str:
    """A name must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def amount(size: float) -> str:
    """Bytes in the units that cards are sold in."""
    return f"{size / 2**30:.2f} GB" if size >= 2**30 else f"{size / 2**20:.2f} MB"


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "" if value is None else str(value)
