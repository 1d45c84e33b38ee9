"""The downloaded folder, and what its pyproject.toml demands. Python 3.10 has no reader for TOML."""

import re
from pathlib import Path

FOLDER = Path(__file__).absolute().parents[3]


def build_tool() -> str:
    return _declared(r'requires = \["(.+)"\]')


def oldest_python() -> tuple[int, ...]:
    return release(_declared(r'requires-python = ">=(.+)"'))


def oldest_torch() -> tuple[int, ...]:
    return release(_declared(r'"torch>=(.+)"'))


def release(version: str) -> tuple[int, ...]:
    """(2, 8) for "2.8.0+cu128"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _declared(pattern: str) -> str:
    found: list[str] = re.findall(pattern, (FOLDER / "pyproject.toml").read_text(encoding="utf-8"))
    return found[0]
