"""kohya's `optimizer_args`, read and edited as text. The scripts take each value for a Python literal."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options.best import split_best
from stepforge.options.option import looks_off
from stepforge.trainer_files.common.optimizer_class import LooksOff
from stepforge.trainer_files.documents.changes import ABSENT
from stepforge.trainer_files.documents.limits import MAX_ARGUMENT_TEXT

_KEY = re.compile(r"""(?:^|(?<=[\s,"']))([A-Za-z_]\w*)\s*=""")
_AROUND = " \t\r\n\"'"
_WRAPPING = f"{_AROUND},"
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_INVALID: Any = object()


def parse(arguments: Any, *, heeds_escapes: bool = True) -> dict[str, Any]:
    """Parse a text, a list of texts or a table. Values other than None stay text, for their options to convert."""
    return {key: _meaning(text, heeds_escapes) for key, text in _texts(arguments).items()}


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
    """The `key=value` items. An = inside a value is escaped, because the scripts split at every one."""
    return [f"{key}={escaped(text, '=')}" for key, text in texts.items()]


def literal(value: Any, *, brackets: bool = True) -> str:
    """The value as a Python literal without spaces."""
    if isinstance(value, list | tuple):
        items = ",".join(map(literal, value)) + "," * (len(value) == 1)
        return f"({items})" if brackets else items
    return "1e999" if value == float("inf") else repr(value)


def escaped(text: str, unsafe: str) -> str:
    """Replace the characters that match `unsafe` inside string literals with escapes, which the scripts decode."""

    def coded(found: re.Match[str]) -> str:
        string = _python_value(found[0])
        if string is _INVALID or not (found[0][0] == '"' or re.search(unsafe, found[0][1:-1])):
            return found[0]
        return "'" + re.sub(rf"""{unsafe}|['"\\=\0-\x1f]""", lambda letter: _code(letter[0]), string) + "'"

    return _STRING.sub(coded, text) if re.search(unsafe, text) else text


def faults(arguments: Any, *, capitalises: bool = False) -> Iterator[str]:
    """Why the scripts would refuse these arguments. `capitalises` is for a GUI that turns true into True."""
    for item in arguments if isinstance(arguments, list) else ():
        if str(item).count("=") != 1:
            yield f"each item of optimizer_args needs exactly one =, and not {item!r}"
    for key, text in split_best(_texts(arguments))[1].items():  # the plugin takes the others out, however spelled
        value = _python_value(text.capitalize() if capitalises and text in ("true", "false") else text)
        if value is _INVALID:
            yield f"{key}={text} is not written as Python writes a value"
        elif isinstance(value, tuple) and len(value) == 1 and not isinstance(value[0], bool | str):
            yield f"the comma after {key}={text.rstrip(',')} makes a list of it"


def _texts(arguments: Any) -> dict[str, str]:
    """Each argument's text. A comma that ends a list's item is kept, since the scripts get it too."""
    if isinstance(arguments, Mapping):
        return {str(key): str(value) for key, value in arguments.items() if value != ""}
    is_list = isinstance(arguments, list) and all(isinstance(item, str) for item in arguments)
    text = " ".join(arguments) if is_list else "" if arguments is None else arguments
    if not (isinstance(text, str) and len(text) < MAX_ARGUMENT_TEXT):
        raise ConfigError(f"optimizer_args must be a short text, a list of texts or a table, not {text!r}.")
    if (text := text.strip()).startswith("[") and text.endswith("]"):  # a list, pasted into the GUI's text box
        text, is_list = text[1:-1], False
    stray, *pieces = _KEY.split(text)
    if stray.strip(_WRAPPING):
        raise ConfigError(f"optimizer_args are written key=value, not {stray.strip(_WRAPPING)!r}.")
    texts: dict[str, str] = {}
    for key, raw in zip(pieces[::2], pieces[1::2], strict=True):
        quoted = _STRING.match(raw.lstrip()) or re.match(r"'[^']*'", raw.lstrip())  # its quotes make it a literal
        value = quoted[0] if quoted and not raw.lstrip()[quoted.end() :].strip(_WRAPPING) else raw.strip(_WRAPPING)
        value += "," * (is_list and raw.rstrip(_AROUND).endswith(","))
        if texts.get(key, value) != value:
            note(f"optimizer_args gives {key} twice. The later {value} wins over {texts[key]}.")
        texts[key] = value
    return texts


def _meaning(text: str, heeds_escapes: bool) -> Any:
    bare, as_python = text.rstrip(", "), _python_value(text)
    if isinstance(as_python, str | tuple) and as_python and looks_off(bare.strip(_AROUND)):
        return LooksOff(bare.strip(_AROUND), text)
    if heeds_escapes and isinstance(as_python, tuple | list) and {*map(type, as_python)} == {str}:
        return as_python[0] if _STRING.fullmatch(bare) else list(as_python)
    quoted = re.fullmatch(r"""(['"])(.*)\1""", bare)
    if not quoted or re.fullmatch(r"([\d\s.,()\[\]e+-]|none|null)*", quoted[2], re.IGNORECASE):
        return _value(bare.strip(_WRAPPING))  # numbers in quotes are not meant as text
    return as_python if heeds_escapes and isinstance(as_python, str) else quoted[2].replace("\\\\", "\\")


def _python_value(text: str) -> Any:
    """The value of a literal, or `_INVALID`. `literal_eval` runs no code."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a backslash that escapes nothing
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return _INVALID


def _code(letter: str) -> str:
    return f"\\x{ord(letter):02x}" if letter.isascii() else ascii(letter)[1:-1]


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
