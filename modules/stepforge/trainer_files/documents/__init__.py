"""A user's JSON, YAML, TOML or script as plain data, and edits to it that leave the rest of its text alone.

Nothing in a file is evaluated or interpolated. Errors do not name the file: the caller does, once.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents import json_text, script, toml_text, yaml_text
from stepforge.trainer_files.documents.changes import Change, changes_between
from stepforge.trainer_files.documents.limits import MAX_BYTES, MAX_DEPTH, MAX_SLOW_TEXT, check_data
from stepforge.trainer_files.documents.script import commands
from stepforge.trainer_files.documents.script.commands import Script
from stepforge.trainer_files.documents.script.words import Shell

_SYNTAXES: dict[str, Any] = {"json": json_text, "yaml": yaml_text, "toml": toml_text, **script.SYNTAXES}
_TOML_LINE = re.compile(r"""\[\[?[\w."' -]+\]\]?\s*(#.*)?$|(?:[\w.-]|"[^"]*"|'[^']*')+\s*=""")
_YAML_LINE = re.compile(r"""---|["']?[\w.-]+["']?\s*:(\s|$)""")


@dataclass(frozen=True)
class Document:
    """`text` has "\\n" in place of `newline`. `repeats` are sentences about keys that it gives twice."""

    data: dict[str, Any]
    syntax: str
    text: str
    path: Path
    repeats: Sequence[str] = ()
    encoding: str = "utf-8"
    newline: str = "\n"
    ending: str = ""  # DOS's end-of-file mark

    @property
    def script(self) -> Script | None:
        """Its commands, if it is one."""
        syntax = _SYNTAXES[self.syntax]
        return commands.read(self.text, syntax.shell) if isinstance(syntax, script.Syntax) else None

    def to_bytes(self) -> bytes:
        try:
            return (self.text.replace("\n", self.newline) + self.ending).encode(self.encoding, "surrogateescape")
        except UnicodeEncodeError as error:
            raise ConfigError(
                f"{self.encoding} cannot hold {error.object[error.start]!r}, so nothing was written."
            ) from None

    def edited(self, data: Mapping[str, Any], *, for_others: bool = False) -> "Document":
        """The document that holds `data`, with only the text of the changed keys rewritten."""
        changes = changes_between(self.data, data)
        if not changes:
            return self
        if not self.data:
            # Half of a surrogate pair is no letter, but its escape is valid in a quoted text.
            text = to_text(data, self.syntax, for_others=for_others).encode(errors="backslashreplace").decode()
            return replace(self, text=text, data=_parse(text, self.syntax, []))
        if self.syntax == "toml":
            toml_text.refuse_null(data)
        if self.syntax == "json":
            changes = [replace(change, new=json_text.strict(change.new)) for change in changes]
        with suppress(ConfigError):  # the edit broke the syntax
            text = _SYNTAXES[self.syntax].edit(self.text, changes)
            parsed = _parse(text, self.syntax, [])
            if not changes_between(json_text.strict(parsed), json_text.strict(data)):
                return replace(self, text=text, data=parsed)
        raise ConfigError(_cannot_edit(changes))


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"it cannot be read: {error.strerror or error}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"it is over {MAX_BYTES >> 20} MB, which no config is.")
    encoding = json.detect_encoding(raw)
    try:
        whole = raw.decode(encoding, "surrogateescape")
    except UnicodeDecodeError:
        raise ConfigError("it is not a text file.") from None
    if "\0" in whole:
        raise ConfigError("it is not a text file.")
    # Mixed line endings stay in the text, where every parser takes them.
    endings = set(re.findall(r"\r\n|\r|\n", whole))
    newline = endings.pop() if len(endings) == 1 else "\n"
    body = whole.rstrip("\x1a")
    text, repeats = body.replace(newline, "\n"), list[str]()
    syntax = _syntax_of(text, path)
    return Document(_parse(text, syntax, repeats), syntax, text, path, repeats, encoding, newline, whole[len(body) :])


def new_document(path: Path) -> Document:
    """An empty one, in the syntax that the name asks for."""
    return Document(
        {}, {".yaml": "yaml", ".yml": "yaml", ".toml": "toml"}.get(path.suffix.casefold(), "json"), "", path
    )


def to_text(data: Mapping[str, Any], syntax: str, *, for_others: bool = False) -> str:
    if syntax == "json":
        return json_text.to_json(data, for_others=for_others)
    if syntax == "yaml":
        return yaml_text.to_yaml(data)
    toml_text.refuse_null(data)
    return toml_text.to_toml(data)


def _parse(text: str, syntax: str, repeats: list[str]) -> dict[str, Any]:
    if syntax != "json" and len(text) > MAX_SLOW_TEXT:
        raise ConfigError(f"it is over {MAX_SLOW_TEXT >> 20} MB, which no config is unless it is JSON.")
    try:
        data = _SYNTAXES[syntax].parse(text, repeats)
        check_data(data)
    except RecursionError:
        raise ConfigError(f"it is nested over {MAX_DEPTH} deep.") from None
    if not isinstance(data, dict) or not data:
        raise ConfigError("it holds no settings: a mapping of keys to values, or a training command, is needed.")
    return data


def _syntax_of(text: str, path: Path) -> str:
    lines = (line.strip() for line in text[:MAX_SLOW_TEXT].split("\n"))
    first = next((line for line in lines if line and not line.startswith("#")), "")
    if first.startswith(("{", "//", "/*")) and not text.startswith("#!/"):
        return "json"
    if len(text) > MAX_SLOW_TEXT:
        return "json" if first.startswith("[") else "yaml"
    if first and _is_valid(text, "toml"):  # a script may start with NAME=value, but does not go on so
        return "toml"
    shell = script.shell_of(text, path)
    if text.startswith("#!/") or first.casefold().startswith(("@echo", "$")):
        return shell
    if _YAML_LINE.match(first):
        return "yaml"
    if path.suffix.casefold() in script.SUFFIXES or (re.search(r"\.py\b|--\w", text) and _has_command(text, shell)):
        return shell
    if _TOML_LINE.match(first):
        return "toml"
    if first.startswith("["):
        return "json"
    if first and not _is_valid(text, "yaml") and path.suffix.casefold() not in (".yaml", ".yml"):
        raise ConfigError("it is a file that stepforge does not read: not JSON, YAML, TOML or a training command.")
    return "yaml"


def _has_command(text: str, shell: Shell) -> bool:
    with suppress(RecursionError):
        return bool(commands.read(text, shell).commands)
    return False


def _is_valid(text: str, syntax: str) -> bool:
    try:
        _parse(text, syntax, [])
    except ConfigError:
        return False
    return True


def _cannot_edit(changes: Sequence[Change]) -> str:
    keys = ", ".join(change.key for change in changes)
    return f"its layout does not let {keys} be changed without changing something else, so it was left as it is."
