"""`FieldSpec`: how one field of a form reads and shows its content."""

from dataclasses import dataclass, replace
from typing import Any

from stepforge.options import UNSET, Option


@dataclass(frozen=True)
class Typed:
    """Text as the user left it in a field, which may not be a valid value."""

    text: str


@dataclass(frozen=True)
class FieldSpec:
    """The setting that a field edits.

    A field's content is `UNSET` for the default, a `Typed` text, or a checked value. A window that stores its values
    in another way overrides `read` and `show`.
    """

    setting: str
    option: Option
    default: Any
    null_means: Any = UNSET  # the value that None stands for, if that is not the default
    is_unused: bool = False  # the chosen build lacks the setting, so the field is enabled only to undo a change

    @property
    def is_switch(self) -> bool:
        """Whether the field is drawn as a switch, and not as a menu or a text box."""
        return self.option.type is bool and not self.option.words

    def read(self, content: Any) -> Any:
        """The value that acts while the field has this content. Raises `ConfigError` if the content is invalid."""
        if isinstance(content, Typed):
            return self._parse(content.text)
        value = self.null_means if content is None and not self.option.optional else content
        value = self.default if value is UNSET else value
        return list(value) if isinstance(value, tuple) else value

    def show(self, content: Any) -> str | bool:
        """What the field's widget displays: a switch's position, or text."""
        if isinstance(content, Typed):
            return content.text
        value = self.read(content)
        if self.is_switch:
            return bool(value)
        if self.option.words:
            return self.option.words_by_value[value]
        if isinstance(value, list):
            return ", ".join(map(str, value))
        return "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")

    def check_input(self, value: Any) -> Any:
        """Check a value that the user has entered. An error calls the setting by its label, as the window does."""
        return replace(self.option, name=self.setting, shown_as=self.option.label).check(value)

    def _parse(self, text: str) -> Any:
        if self.option.optional and text.strip().casefold() in ("", "null", "none"):
            return None
        if self.option.type is list:
            return self.check_input([item.strip() for item in text.split(",") if item.strip()])
        return self.check_input(text)
