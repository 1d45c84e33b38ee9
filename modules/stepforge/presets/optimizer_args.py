"""kohya's `optimizer_args`, read as text. Nothing is evaluated."""

import re
from typing import Any

from stepforge.errors import ConfigError

_KEY = re.compile(r"""(?:^|(?<=[\s,"']))([A-Za-z_]\w*)\s*=""")
_WRAPPING = " \t\r\n,\"'"


def parse(arguments: Any) -> dict[str, Any]:
    """From a text or a list of texts. A value is None, a text, or a list of texts, for its option to convert."""
    if isinstance(arguments, list) and all(isinstance(item, str) for item in arguments):
        arguments = " ".join(arguments)
    if arguments is not None and not isinstance(arguments, str):
        raise ConfigError(f"optimizer_args must be a text or a list of texts, not {arguments!r}.")
    text = (arguments or "").strip()
    if text.startswith("[") and text.endswith("]"):  # a list, pasted into the GUI's text box
        text = text[1:-1]
    stray, *pieces = _KEY.split(text)
    if stray.strip(_WRAPPING):
        raise ConfigError(f"optimizer_args are written key=value, not {stray.strip(_WRAPPING)!r}.")
    parsed: dict[str, Any] = {}
    for key, raw in zip(pieces[::2], pieces[1::2], strict=True):
        value = _value(raw.strip(_WRAPPING))
        if parsed.setdefault(key, value) != value:
            raise ConfigError(f"optimizer_args gives {key} twice, as {parsed[key]!r} and as {value!r}.")
    return parsed


def _value(text: str) -> Any:
    if text.casefold() in ("none", "null"):
        return None
    if infinity := re.fullmatch(r"""float\(\s*['"]?(inf\w*)['"]?\s*\)""", text):
        return infinity[1]
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1]
    elif "," not in text:
        return text
    return [item.strip(_WRAPPING) for item in text.split(",") if item.strip()]


def render(arguments: dict[str, Any]) -> list[str]:
    """Tokens without spaces, which kohya reads as Python literals."""

    def literal(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"({','.join(map(literal, value))})"
        return "1e999" if value == float("inf") else repr(value)

    return [f"{key}={literal(value)}" for key, value in arguments.items()]
