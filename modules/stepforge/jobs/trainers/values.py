"""Checked values from a config's tables. An invalid one is a `ConfigError` that names its key."""

from collections.abc import Collection
from typing import Any

from stepforge.errors import ConfigError
from stepforge.options.option import Option, Range
from stepforge.trainer_files.common.tables import Tables

_MOST = 10**15  # users ask LoKr for whole matrices with huge ranks. Far more would overflow
_AMOUNTS = Range(0, _MOST)


def as_whole(value: Any, key: str, least: int = 0) -> int:
    return int(Option("", "", Range(least, _MOST), type=int).check(value, key))


def as_number(value: Any, key: str, within: Range = _AMOUNTS) -> float:
    return float(Option("", "", within).check(value, key))


def as_text(value: Any, key: str, among: Collection[str] = ()) -> str:
    return str(Option("", "", type=str, choices=tuple(among)).check(value, key))


def _is_given(keys: Tables, key: str) -> bool:
    return keys.get(key) not in (None, "None")


def whole(keys: Tables, key: str, default: int = 0, least: int = 0) -> int:
    return as_whole(keys.get(key), keys.where(key), least) if _is_given(keys, key) else default


def number(keys: Tables, key: str, default: float) -> float:
    return as_number(keys.get(key), keys.where(key)) if _is_given(keys, key) else float(default)


def text(keys: Tables, key: str, default: str = "", among: Collection[str] = ()) -> str:
    return as_text(keys.get(key), keys.where(key), among) if _is_given(keys, key) else default


def texts(keys: Tables, key: str) -> list[str] | None:
    value = keys.get(key)
    if value is not None and not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        raise ConfigError(f"{keys.where(key)} must be a list of texts, not {value!r}.")
    return value


def unsized(keys: Tables, names: str) -> list[str]:
    """A sentence for `Job.unknown` about each of these keys that is set."""
    given = [key for key in names.split() if keys.get(key) and keys.get(key) not in ("None", "false", "False")]
    return [f"stepforge cannot size a job with {keys.where(key)}." for key in given]
