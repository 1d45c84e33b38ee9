"""Checked values from a config's tables. An invalid one is a `ConfigError` that names its key."""

from collections.abc import Collection
from typing import Any

from stepforge.errors import ConfigError
from stepforge.options.option import NON_NEGATIVE, Option, Range
from stepforge.trainer_files.common.tables import Tables


def _checked(keys: Tables, key: str, default: Any, **kind: Any) -> Any:
    value = keys.get(key)
    return default if value in (None, "None") else Option("", "", **kind).check(value, keys.where(key))


def whole(keys: Tables, key: str, default: int = 0, least: int = 0) -> int:
    return int(_checked(keys, key, default, type=int, range=Range(least)))


def number(keys: Tables, key: str, default: float) -> float:
    return float(_checked(keys, key, default, range=NON_NEGATIVE))


def text(keys: Tables, key: str, default: str = "", among: Collection[str] = ()) -> str:
    return str(_checked(keys, key, default, type=str, choices=tuple(among)))


def texts(keys: Tables, key: str) -> list[str] | None:
    value = keys.get(key)
    if value is not None and not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        raise ConfigError(f"{keys.where(key)} must be a list of texts, not {value!r}.")
    return value


def unsized(keys: Tables, names: str) -> list[str]:
    """A sentence for `Job.unknown` about each of these keys that is set."""
    given = [key for key in names.split() if keys.get(key) and keys.get(key) not in ("None", "false", "False")]
    return [f"stepforge cannot size a job with {keys.where(key)}." for key in given]
