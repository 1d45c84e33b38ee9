"""`Option`: a setting's type, range, label and help, and the check of a value against them."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, get_args, get_origin, get_type_hints

from stepforge.errors import ConfigError, Problem, nearest


class _Unset(str):
    """The type of `UNSET`, which is falsy and equals omegaconf's missing value, so structured configs accept it."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "UNSET"

    def __reduce__(self) -> str:
        return "UNSET"


UNSET: Any = _Unset("???")
AUTO = "auto"  # the third value of a switch that stepforge may set by itself

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def looks_off(text: str) -> bool:
    """Whether the text is a way of writing false, such as "off" or "0"."""
    return _TRUTH.get(text.strip().casefold()) is False


@dataclass(frozen=True)
class Range:
    """An interval of numbers. It contains infinity only if that end is closed."""

    low: float = -math.inf
    high: float = math.inf
    low_open: bool = False
    high_open: bool = True

    def __contains__(self, value: float) -> bool:
        above = value > self.low if self.low_open else value >= self.low
        return above and (value < self.high if self.high_open else value <= self.high)

    def __str__(self) -> str:
        return f"{'(' if self.low_open else '['}{self.low:g}, {self.high:g}{')' if self.high_open else ']'}"


FINITE = Range(low_open=True)
NON_NEGATIVE = Range(0)
POSITIVE = Range(0, low_open=True)
AT_LEAST_ONE = Range(1)
BELOW_ONE = Range(0, 1)
UP_TO_ONE = Range(0, 1, high_open=False)


@dataclass(frozen=True)
class Option:
    """One setting. `needs` names the switch without which it does nothing.

    "x or y" needs either on. "not x" needs x off, and "not x or y" needs both off.
    """

    label: str
    help: str
    range: Range = FINITE
    section: str = ""
    choices: tuple[str, ...] = ()
    needs: str | None = None
    length: int | None = None
    optional: bool = False  # None is a value in its own right
    aliases: Mapping[str, Any] = field(default_factory=dict)  # words, and the values that they stand for
    name: str = ""
    type: type = float
    shown_as: str = ""  # what messages call the option, if that is not its name

    def check(self, value: Any, given_as: str | None = None) -> Any:
        """Convert `value` to the option's type, or raise `ConfigError`.

        For a value that was given under another name than the option's, the error names `given_as`.
        """
        if value is None and self.optional:
            return None
        if self.aliases and str(value).strip().casefold() in self.aliases:
            return self.aliases[str(value).strip().casefold()]
        try:
            return self._convert(value)
        except (ValueError, TypeError, OverflowError):
            message = f"{given_as or self.shown_as or self.name} must be {self.expects}, not {value!r}."
            raise ConfigError(Problem(given_as or self.name, message, nearest(value, self.words))) from None

    @property
    def words(self) -> dict[str, Any]:
        """The words that a menu offers, with their values: the choices, or else the first alias of each value."""
        firsts = {value: word for word, value in reversed(list(self.aliases.items()))}
        named = {word: value for word, value in self.aliases.items() if firsts[value] == word}
        return {choice: choice for choice in self.choices} or named

    @property
    def words_by_value(self) -> dict[Any, str]:
        return {value: word for word, value in self.words.items()}

    @property
    def expects(self) -> str:
        """The valid values in words, such as "a number in [0, 1)"."""
        if self.words:
            return f"{'true, false or ' if self.type is bool else ''}one of {', '.join(self.words)}"
        if self.type in (int, float):
            noun = "a whole number" if self.type is int else "a number"
            return noun if self.range == FINITE else f"{noun} in {self.range}"
        if self.length:
            return f"a list of {self.length} numbers"
        return {bool: "true or false", str: "text", dict: "a mapping", list: "a list of texts"}[self.type]

    def is_active(self, settings: Mapping[str, Any]) -> bool:
        """Whether the switches in `settings` let the option act."""
        return self.idle_because(settings) is None

    @property
    def switches(self) -> list[str]:
        """The names of the settings in `needs`."""
        return self.needs.removeprefix("not ").split(" or ") if self.needs else []

    def idle_because(self, settings: Mapping[str, Any]) -> str | None:
        """Why the option does nothing with these settings, such as "x is off", or None if it acts."""
        offered = [switch for switch in self.switches if switch in settings]
        on = [switch for switch in offered if settings[switch]]
        if self.needs and self.needs.startswith("not "):
            return f"{on[0]} is on" if on else None
        return f"{offered[0]} is off" if offered and not on else None

    def _convert(self, value: Any) -> Any:
        if self.type is bool:
            return _truth(value)
        if self.type in (int, float):
            return self._number(value)
        if self.type is dict and isinstance(value, Mapping):
            return dict(value)
        if self.type is list and isinstance(value, list | tuple):
            if self.length == len(value):
                return [self._number(item) for item in value]
            if self.length is None and all(isinstance(item, str) for item in value):
                return list(value)
        if self.type is str and isinstance(value, str):
            if not self.choices:
                return value
            if value.strip().casefold() in self.choices:
                return value.strip().casefold()
        raise ValueError(value)

    def _number(self, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise TypeError(value)
        number = float(value)
        if number not in self.range or (self.type is int and not number.is_integer()):
            raise ValueError(value)
        if self.type is int:
            return value if isinstance(value, int) else int(number)
        return number


def _truth(value: Any) -> bool:
    meant = _TRUTH.get(str(value).strip().casefold())
    if meant is None:
        raise ValueError(value)
    return meant


def option(label: str, help: str, range: Range = FINITE, *, default: Any = UNSET, **details: Any) -> Any:
    """Declare a dataclass field as an option. Its name and type come from the field."""
    return field(default=default, metadata={"option": Option(label, help, range, **details)})


def declared(owner: type, section: str = "") -> dict[str, Option]:
    """The options among a dataclass's fields."""
    hints = get_type_hints(owner)
    found = {}
    for each in fields(owner):
        if "option" in each.metadata:
            hint = hints[each.name]
            hint = get_args(hint)[0] if type(None) in get_args(hint) else hint
            found[each.name] = replace(
                each.metadata["option"], name=each.name, type=get_origin(hint) or hint, section=section
            )
    return found
