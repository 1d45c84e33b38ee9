"""The values of a OneTrainer config, by today's keys, checked and with OneTrainer's defaults."""

import re
from collections.abc import Callable, Collection
from typing import Any

from stepforge.errors import ConfigError, Problem, nearest
from stepforge.jobs.trainers.values import as_number, as_text, as_whole
from stepforge.options.option import FINITE, Range
from stepforge.trainer_files.onetrainer.parts import dtype_in, key_in, place_of

PLAIN = {"FLOAT_32": "fp32", "TFLOAT_32": "fp32", "BFLOAT_16": "bf16", "FLOAT_16": "fp16"}
Matches = Callable[[str], object]


class Settings:
    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data

    def key(self, key: str) -> str:
        return key_in(self.data, key)

    def get(self, key: str, default: Any = None) -> Any:
        table, name = place_of(self.data, key)
        return default if table.get(name) is None else table.get(name)

    def is_on(self, key: str, default: bool = False) -> bool:
        table, name = place_of(self.data, key)
        return table.is_on(name) if name in table.home else default

    def text(self, key: str, default: str = "") -> str:
        return as_text(self.get(key, default), self.key(key))

    def number(self, key: str, default: float, within: Range = FINITE) -> float:
        return as_number(self.get(key, default), self.key(key), within)

    def count(self, key: str, default: int, least: int = 1) -> int:
        return as_whole(self.get(key, default), self.key(key), least)

    def word(self, key: str, default: str, words: Collection[str]) -> str:
        """OneTrainer would put its default in place of any other spelling."""
        value = (self.dtype(key) if key.endswith("weight_dtype") else self.get(key)) or default
        if not isinstance(value, str) or value not in words:
            message = f"{self.key(key)} must be one of {', '.join(words)}, not {value!r}."
            raise ConfigError(Problem(self.key(key), message, nearest(value, words)))
        return value

    def dtype(self, key: str) -> Any:
        return dtype_in(self.data, key)

    def plain_dtype(self, key: str, default: str = "FLOAT_32") -> str:
        return PLAIN[self.word(key, default, PLAIN)]

    def filters(self, key: str, default: str = "") -> dict[str, Matches]:
        """Each pattern of a layer filter with its test. An empty pattern matches every name."""
        patterns = [pattern.strip() for pattern in self.text(key, default).split(",")]
        is_regex = self.is_on(f"{key}_regex")
        try:
            return {each: re.compile(each if is_regex else re.escape(each)).search for each in patterns}
        except re.error as error:
            raise ConfigError(f"{self.key(key)} has {error.pattern!r}, which is no regex: {error}.") from None
