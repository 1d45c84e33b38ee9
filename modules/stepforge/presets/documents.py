"""Turns a user's JSON, YAML or TOML file into plain data. Nothing in it is evaluated or interpolated."""

import codecs
import json
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError
from stepforge.packages import require

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 64
_MAX_YAML_NODES = 10_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_TOML_LINE = re.compile(r"""\s*(\[\[?[\w."' -]+\]\]?\s*(#.*)?$|[\w."'-]+\s*=)""")


@dataclass(frozen=True)
class Document:
    data: dict[str, Any]
    syntax: str  # json, yaml or toml
    text: str


def read_document(path: Path) -> Document:
    """Errors do not name the file: the caller does, once."""
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"it cannot be read: {error.strerror or error}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"it is over {MAX_BYTES >> 20} MB, which no config is.")
    text = _decode(raw).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    syntax = _syntax_of(text)
    try:
        data = {"json": _parse_json, "yaml": parse_yaml, "toml": _parse_toml}[syntax](text)
        _check_depth(data, 1)
    except RecursionError:
        raise ConfigError(f"it is nested over {MAX_DEPTH} deep.") from None
    if not isinstance(data, dict) or not data:
        raise ConfigError("it holds no settings: a mapping of keys to values is needed.")
    return Document(data, syntax, text)


def to_json(data: Any, *, for_others: bool = False) -> str:
    """Strict JSON, in which infinity is the text "inf". Other trainers read with the system's encoding: ASCII."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [finite(each) for each in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=4 if for_others else 2, ensure_ascii=for_others) + "\n"


def to_text(data: Mapping[str, Any], suffix: str) -> str:
    if suffix.casefold() in (".yaml", ".yml"):
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        try:
            return OmegaConf.to_yaml(dict(data), resolve=False)
        except OmegaConfBaseException as error:
            raise ConfigError(f"YAML cannot hold this config: {str(error).splitlines()[0]}. Save it as JSON.") from None
    if suffix.casefold() == ".toml":
        require("Writing TOML", {"tomlkit": "tomlkit"})
        import tomlkit

        try:
            return tomlkit.dumps(data)
        except ValueError:
            raise ConfigError("TOML has no null, and this config holds one. Save it as JSON.") from None
    return to_json(data)


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    if encoding is None and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    for candidate in [encoding] if encoding else ["utf-8", "cp1252"]:  # the latter is Windows' "ANSI"
        try:
            text = raw.decode(candidate)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff")
    raise ConfigError("it is not a text file.")


def _syntax_of(text: str) -> str:
    first = next((line for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")), "")
    if _TOML_LINE.match(first):
        return "toml"
    return "json" if first.lstrip().startswith(("{", "[", "//", "/*")) else "yaml"


def _parse_json(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) is not value and mapping[key] != value:
                raise ConfigError(f"{key!r} is given twice, as {mapping[key]!r} and as {value!r}.")
        return mapping

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise ConfigError(f"it is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except ConfigError:
        raise
    except ValueError as error:  # an integer of thousands of digits
        raise ConfigError(f"it is not valid JSON: {error}") from None


def _parse_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise ConfigError(f"it is not valid TOML: {error}.") from None


def parse_yaml(text: str) -> Any:
    import yaml
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        if not _measure_yaml(text):
            return None
        return OmegaConf.to_container(OmegaConf.create(text), resolve=False)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"it is not valid YAML{line}: {error.problem}.") from None
    except ConfigError:
        raise
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise ConfigError(f"it is not valid YAML: {str(error).splitlines()[0]}.") from None


def _measure_yaml(text: str) -> bool:
    """Refuse a text that aliases would blow up, before it is expanded. Returns whether it is a mapping."""
    import yaml

    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    count, is_mapping = 0, False
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            is_mapping |= count == 0 and isinstance(event, yaml.MappingStartEvent)
            open_nodes.append((event.anchor, count))
            sizes[event.anchor] = _MAX_YAML_NODES  # until it ends, an alias to it is a loop
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.NodeEvent):
            count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_DEPTH:
            raise RecursionError
        if count > _MAX_YAML_NODES:
            line = event.start_mark.line + 1 if event.start_mark else "?"
            raise ConfigError(f"it expands to over {_MAX_YAML_NODES} values by line {line}, which no config does.")
    return is_mapping


def _check_depth(value: Any, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for each in value.values() if isinstance(value, dict) else value:
            _check_depth(each, depth + 1)
