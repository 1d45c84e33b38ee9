"""Bounds that no real config comes near. They keep a wrong or hostile file from taking much time or memory."""

from typing import Any

from stepforge.errors import ConfigError

MAX_BYTES = 8 * 2**20
MAX_SLOW_TEXT = 2**20  # for the syntaxes whose parsers are written in Python
MAX_ARGUMENT_TEXT = 20_000  # a value that holds further keys or flags
MAX_DEPTH = 64
MAX_VALUES = 200_000
MAX_YAML_VALUES = 10_000
_MAX_INTEGER_BITS = 1024  # Python refuses to print much longer ones, and no float holds them


def check_data(data: Any) -> None:
    """Raises `RecursionError` for too deep a nesting, as the parsers do."""
    level, count = [data], 1
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                inner += [*value, *value.values()]
            elif isinstance(value, list):
                inner += value
            elif isinstance(value, int) and value.bit_length() >= _MAX_INTEGER_BITS:
                raise ConfigError("it holds a whole number of over 300 digits.")
        if not inner:
            return
        level, count = inner, count + len(inner)
        if count > MAX_VALUES:
            raise ConfigError(f"it holds over {MAX_VALUES} keys and values, which no config does.")
    raise RecursionError
