"""YAML, in which 1e-4 is a number, as it is for omegaconf and ai-toolkit."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents.changes import ABSENT, Change, given_twice
from stepforge.trainer_files.documents.limits import MAX_BYTES, MAX_DEPTH, MAX_YAML_VALUES

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Refuses a text that aliases would blow up, before it is expanded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.repeats: list[str] = []
        self._depth, self._values, self._letters = 0, 0, 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def check_printable(self, data: str) -> None:
        """Bytes of another encoding are let through."""

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self._depth > MAX_DEPTH:
            raise RecursionError
        is_alias, values, letters = self.check_event(yaml.AliasEvent), self._values, self._letters
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        own = (1, len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        # A node that has no size yet is still open, so an alias to it is a loop.
        added = self._sizes.get(node, (MAX_YAML_VALUES, 0)) if is_alias else own
        self._values, self._letters = self._values + added[0], self._letters + added[1]
        if self._values > MAX_YAML_VALUES or self._letters > MAX_BYTES:
            size = f"{MAX_YAML_VALUES} values" if self._values > MAX_YAML_VALUES else f"{MAX_BYTES >> 20} MB"
            raise ConfigError(f"it expands to over {size} by line {self.line + 1}, which no config does.")
        self._sizes[node] = (self._values - values, self._letters - letters)
        if isinstance(node, yaml.MappingNode) and not is_alias:
            self._find_repeats(node)
        return node

    def _find_repeats(self, node: yaml.MappingNode) -> None:
        seen: dict[str, str] = {}
        for key, value in node.value:
            text = value.value if isinstance(value, yaml.ScalarNode) else f"line {value.start_mark.line + 1}'s"
            if isinstance(key, yaml.ScalarNode) and key.value != "<<" and seen.setdefault(key.value, text) != text:
                self.repeats.append(given_twice(key.value, seen[key.value], text))

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag in (_TAG + "int", _TAG + "float") and len(node.value) > 1000:  # 1:1:1... takes minutes
                raise ValueError
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):  # such as `!!bool x`
            problem = f"the value cannot be read as {node.tag.removeprefix(_TAG)}"
            raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark) from None


class _Dumper(yaml.SafeDumper):
    pass


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)


def parse(text: str, repeats: list[str]) -> Any:
    loader = _Loader(text)
    try:
        data = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"it is not valid YAML{line}: {error.problem}.") from None
    except ConfigError:
        raise
    except (ValueError, OverflowError) as error:  # an escape that is no character
        raise ConfigError(f"it is not valid YAML at line {loader.line + 1}: {error}.") from None
    repeats += loader.repeats[:10]
    return data


def to_yaml(data: Mapping[str, Any]) -> str:
    return _dump(dict(data), default_flow_style=False)


def edit(text: str, changes: Sequence[Change]) -> str:
    for change in changes:
        node: Any = _Loader(text).get_single_node()
        for key in change.path[:-1]:
            node = node.value[key] if isinstance(node, yaml.SequenceNode) else _pair(node, key)[1]
            if node is None:
                raise ConfigError(f"{key} comes from a merge.")
        text = _edit_mapping(text, node, change.path[-1], change.new)
    return text


def _edit_mapping(text: str, mapping: yaml.MappingNode, name: str, value: Any) -> str:
    key, old = _pair(mapping, name)
    if old is not None and value is not ABSENT:
        start, end = old.start_mark.index, _end(text, old)
        if start < key.end_mark.index:
            raise ConfigError(f"{name} is an alias.")
        is_block = isinstance(old, yaml.CollectionNode) and not old.flow_style
        start = text.index(":", key.end_mark.index) + 1 if is_block else start
        return text[:start] + " " * (text[start - 1] == ":") + _inline(value, getattr(old, "style", None)) + text[end:]
    if mapping.flow_style:
        start, end = mapping.start_mark.index, mapping.end_mark.index
        values = {**parse(text[start:end], []), name: value}
        return text[:start] + _inline({key: each for key, each in values.items() if each is not ABSENT}) + text[end:]
    if value is ABSENT:
        if old is None:
            raise ConfigError(f"{name} comes from a merge.")
        return text[: text.rfind("\n", 0, key.start_mark.index) + 1] + text[_line_end(text, key, old) + 1 :]
    margin = "\n" + " " * int(mapping.value[0][0].start_mark.column)
    lines = _lines(name, value)
    end = _line_end(text, *mapping.value[-1])
    return text[:end] + margin + margin.join(lines) + text[end:]


def _lines(name: str, value: Any) -> list[str]:
    if not isinstance(value, dict) or not value:
        return [f"{name}: {_inline(value)}"]
    return [f"{name}:", *(f"  {line}" for key, each in value.items() for line in _lines(key, each))]


def _pair(mapping: yaml.MappingNode, name: Any) -> tuple[Any, Any]:
    return next((pair for pair in reversed(mapping.value) if pair[0].value == name), (None, None))


def _end(text: str, node: yaml.Node) -> int:
    """A block's own end mark lies beyond the comments and blank lines that follow it."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return max(_end(text, each) for each in (last if isinstance(last, tuple) else [last]))
    return len(text[: node.end_mark.index].rstrip())


def _line_end(text: str, key: yaml.Node, value: yaml.Node) -> int:
    return (text + "\n").index("\n", max(_end(text, key), _end(text, value)))


def _inline(value: Any, quote: str | None = None) -> str:
    style = quote if isinstance(value, str) and quote in ("'", '"') else None
    return _dump([value], default_flow_style=True, default_style=style).strip()[1:-1]


def _dump(value: Any, **style: Any) -> str:
    text: str = yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf, **style)
    return text
