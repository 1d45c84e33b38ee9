"""kohya's `optimizer_args`, read and edited as text. Nothing is evaluated."""

import re
from collections.abc import Mapping
from typing import Any

from stepforge.documents.changes import ABSENT
from stepforge.documents.limits import MAX_ARGUMENT_TEXT
from stepforge.errors import ConfigError
from stepforge.notices import note

_KEY = re.compile(r"""(?:^|(?<=[\s,"']))([A-Za-z_]\w*)\s*=""")
_WRAPPING = " \t\r\n,\"'"


def parse(arguments: Any) -> dict[str, Any]:
    """From a text, a list of texts or a table. Each value stays text, for its option to convert, or is None."""
    return {key: _quoted_text(text) or _value(text.strip(_WRAPPING)) for key, text in _texts(arguments).items()}


def edited(arguments: Any, changes: Mapping[str, Any], *, brackets: bool = True) -> dict[str, str]:
    """Each argument's text after the changes. One whose value stays keeps its spelling."""
    texts = _texts(arguments)
    for key, value in changes.items():
        if value is ABSENT:
            texts.pop(key, None)
        elif key not in texts or not _says(texts[key], value):
            texts[key] = literal(value, brackets=brackets)
    return texts


def tokens(texts: Mapping[str, str]) -> list[str]:
    return [f"{key}={text}" for key, text in texts.items()]


def literal(value: Any, *, brackets: bool = True) -> str:
    """Without spaces, and as Python reads it."""
    if isinstance(value, list | tuple):
        items = ",".join(map(literal, value)) + "," * (len(value) == 1)
        return f"({items})" if brackets else items
    return "1e999" if value == float("inf") else repr(value)


def _texts(arguments: Any) -> dict[str, str]:
    if isinstance(arguments, Mapping):
        return {str(key): str(value) for key, value in arguments.items() if value != ""}
    if isinstance(arguments, list) and all(isinstance(item, str) for item in arguments):
        arguments = " ".join(arguments)
    if arguments is not None and not (isinstance(arguments, str) and len(arguments) < MAX_ARGUMENT_TEXT):
        raise ConfigError(f"optimizer_args must be a short text, a list of texts or a table, not {arguments!r}.")
    text = (arguments or "").strip()
    if text.startswith("[") and text.endswith("]"):  # a list, pasted into the GUI's text box
        text = text[1:-1]
    stray, *pieces = _KEY.split(text)
    if stray.strip(_WRAPPING):
        raise ConfigError(f"optimizer_args are written key=value, not {stray.strip(_WRAPPING)!r}.")
    texts: dict[str, str] = {}
    for key, raw in zip(pieces[::2], pieces[1::2], strict=True):
        quoted = re.match(r"""\s*('[^']*'|"[^"]*")""", raw)  # a text keeps the quotes that make it a literal
        value = quoted[1] if quoted and not raw[quoted.end() :].strip(_WRAPPING) else raw.strip(_WRAPPING)
        if texts.get(key, value) != value:
            note(f"optimizer_args gives {key} twice. The later {value} wins over {texts[key]}.")
        texts[key] = value
    return texts


def _quoted_text(text: str) -> str | None:
    """Numbers in quotes are not meant as text. Python reads two backslashes as one."""
    quoted = re.fullmatch(r"""(['"])(.*)\1""", text)
    is_text = quoted and not re.fullmatch(r"([\d\s.,()\[\]e+-]|none|null)*", quoted[2], re.IGNORECASE)
    return quoted[2].replace("\\\\", "\\") if quoted and is_text else None


def _value(text: str) -> Any:
    if text.casefold() in ("none", "null"):
        return None
    if infinity := re.fullmatch(r"""float\(\s*['"]?(inf\w*)['"]?\s*\)""", text):
        return infinity[1]
    if text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1]
    elif "," not in text:
        return text
    items = (item.strip(_WRAPPING) for item in text.split(",") if item.strip())
    return [None if item == "None" else item for item in items]


def _says(text: str, value: Any) -> bool:
    try:
        said = _value(text)
        return bool([*map(float, said)] == value if isinstance(said, list) else float(said) == value)
    except (TypeError, ValueError):
        return False
