"""What the panel shows and holds, with no widgets."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from stepforge import ConfigError, OptimizerConfig, registry
from stepforge.options import Option
from stepforge.options.auxiliary import flat_name
from stepforge.options.defaults import ABILITIES
from stepforge.registry.library_choice import outside_core


@dataclass(frozen=True)
class Field:
    """`shown` is a bool for a switch, and otherwise text."""

    key: str
    option: Option
    shown: str | bool
    default: str | bool
    changed: bool
    enabled: bool
    error: str = ""
    warning: str = ""


@dataclass(frozen=True)
class View:
    """`config` is None while there is an error. `remarks` are the errors and warnings that belong to no field.

    `builder` is the entry whose package is needed: `entry` itself, or its library's while `use_library` is on.
    """

    entry: registry.Entry
    builder: registry.Entry
    fields: dict[str, Field]
    config: OptimizerConfig | None
    remarks: list[str]

    @property
    def sections(self) -> dict[str, list[Field]]:
        sections: dict[str, list[Field]] = {}
        for field in self.fields.values():
            sections.setdefault(field.option.section, []).append(field)
        return sections

    @property
    def errors(self) -> list[str]:
        return [] if self.config else [field.error for field in self.fields.values() if field.error] or self.remarks


@dataclass(frozen=True)
class _Typed:
    """Text as the user left it, apart from the values that a config gave."""

    text: str


class PanelModel:
    def __init__(self, config: OptimizerConfig | None = None) -> None:
        self.load(config or OptimizerConfig())

    def load(self, config: OptimizerConfig) -> None:
        """Forget every edit, those of other optimizers too."""
        checked = OptimizerConfig.from_dict(config.to_dict())
        self.name = checked.optimizer
        self._drafts = {self.name: checked.named_settings()}
        self.mark_saved()

    def mark_saved(self) -> None:
        self._saved = copy.deepcopy((self.name, self._drafts))

    @property
    def is_dirty(self) -> bool:
        name, drafts = self._saved
        return name != self.name or any(
            _meant(each, self._drafts[each]) != _meant(each, drafts.get(each, {})) for each in self._drafts
        )

    def choose(self, name: str) -> None:
        self.name = registry.get(name).name
        self._drafts.setdefault(self.name, {})

    def edit(self, key: str, shown: str | bool) -> None:
        self._drafts[self.name][key] = _Typed(shown) if isinstance(shown, str) else shown

    def reset(self, key: str | None = None) -> None:
        """One field, or all of this optimizer's."""
        draft = self._drafts[self.name]
        self._drafts[self.name] = {each: value for each, value in draft.items() if key not in (None, each)}

    def config(self) -> OptimizerConfig:
        view = self.view()
        if view.config is None:
            raise ConfigError(" ".join(view.errors))
        return view.config

    def view(self) -> View:
        entry, draft = registry.get(self.name), self._drafts[self.name]
        values, errors = _parsed(entry, draft)
        config, messages = None, []
        try:
            config = OptimizerConfig.from_settings(entry.name, values)
            messages = config.advice()
        except ConfigError as error:
            messages = [str(error)]
        builder = _builder(entry, values)
        declared = {key: (option, default) for key, option, default in _declared(entry, builder)}
        effective = {key: _effective(entry, key, *declared[key], values) for key in declared}
        fields = {}
        for key, (option, default) in declared.items():
            typed = draft.get(key)
            shown = typed.text if isinstance(typed, _Typed) else _shown(option, effective[key])
            changed = key in errors or effective[key] != (list(default) if isinstance(default, tuple) else default)
            if builder is entry or key in (*builder.defaults, "use_library"):
                is_active = option.is_active(effective | {"use_library": builder is not entry})
            else:  # only our core has it, so a changed value is in the way
                is_active = changed
            # A field with an error stays open, or it could not be mended.
            enabled = is_active or key in errors
            fields[key] = Field(key, option, shown, _shown(option, default), changed, enabled, errors.get(key, ""))
        remarks = [message for message in messages if _subject(message, fields) is None]
        for message in messages:
            if (subject := _subject(message, fields)) and not (field := fields[subject]).error:
                fields[subject] = replace(field, warning=message) if config else replace(field, error=message)
        return View(entry, builder, fields, None if errors else config, remarks)


def _builder(entry: registry.Entry, values: dict[str, Any]) -> registry.Entry:
    """Known even while another field has an error."""
    asking = {name: values[name] for name in outside_core(entry) if name in values}
    return (
        asking
        and OptimizerConfig.from_settings(entry.name, asking).resolution().entry is entry.library
        and entry.library
    ) or entry


def _declared(entry: registry.Entry, builder: registry.Entry) -> Iterator[tuple[str, Option, Any]]:
    for name, option in entry.options.items():
        default = False if name in ABILITIES and name not in builder.defaults else entry.defaults[name]
        yield name, replace(option, section=option.section or "Other"), default


def _parsed(entry: registry.Entry, draft: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    values, errors = {}, {}
    for key, option, _ in _declared(entry, entry):
        if key in draft:
            try:
                values[key] = _value(option, draft[key].text) if isinstance(draft[key], _Typed) else draft[key]
            except ConfigError as error:
                errors[key] = str(error)
    return values, errors


def _meant(name: str, draft: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    entry = registry.get(name)
    values, errors = _parsed(entry, draft)
    declared = _declared(entry, _builder(entry, values))
    return {key: _effective(entry, key, option, default, values) for key, option, default in declared}, errors


def _value(option: Option, text: str) -> Any:
    if option.optional and text.strip().casefold() in ("", "null", "none"):
        return None
    if option.type is list:
        return option.check([item.strip() for item in text.split(",") if item.strip()], option.label)
    return option.check(text, option.label)


def _effective(entry: registry.Entry, key: str, option: Option, default: Any, values: dict[str, Any]) -> Any:
    value = values.get(key, default)
    if value is None and not option.optional:
        value = entry.null_means.get(key, default)
    return list(value) if isinstance(value, tuple) else value


def _shown(option: Option, value: Any) -> str | bool:
    if option.words:
        return option.words_by_value[value]
    if option.type is bool:
        return bool(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")


def _subject(message: str, fields: dict[str, Field]) -> str | None:
    """The first field that a sentence names."""
    words = re.findall(r"[\w.]*\w", message.replace("learning rate", "learning_rate"))
    keys = (flat_name(word) for word in words)
    return next((key for key in keys if key in fields), None)
