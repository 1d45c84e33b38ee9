"""`Form`: the state of each field in a window, with each problem placed at the field of its setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepforge.errors import ConfigError, Problem
from stepforge.forms.spec import FieldSpec
from stepforge.options import UNSET, Option


@dataclass(frozen=True)
class Field:
    """One field as it now stands. `shown` and `default` are a switch's position, or text."""

    key: str
    setting: str
    option: Option
    shown: str | bool
    default: str | bool
    changed: bool
    enabled: bool
    problem: Problem | None
    has_error: bool  # whether `problem` is an error, and not a warning

    @property
    def error(self) -> str:
        return str(self.problem) if self.has_error else ""

    @property
    def warning(self) -> str:
        return str(self.problem) if self.problem and not self.has_error else ""


@dataclass(frozen=True)
class Form:
    """The fields by their keys, and the `problems` that were found in the settings as a whole.

    The problems are errors if `is_refused`, and otherwise warnings.
    """

    fields: dict[str, Field]
    problems: tuple[Problem, ...]
    is_refused: bool

    @property
    def sections(self) -> dict[str, list[Field]]:
        """The fields under each heading."""
        sections: dict[str, list[Field]] = {}
        for field in self.fields.values():
            sections.setdefault(field.option.section, []).append(field)
        return sections

    @property
    def remarks(self) -> list[str]:
        """The text of each problem whose setting has no field."""
        settings = {field.setting for field in self.fields.values()}
        return [str(problem) for problem in self.problems if problem.setting not in settings]


class FieldValues(NamedTuple):
    """The fields' values and errors, by their settings' names. A field that has an error has its default as value."""

    values: dict[str, Any]
    errors: dict[str, Problem]


def read_fields(specs: Mapping[str, FieldSpec], contents: Mapping[str, Any]) -> FieldValues:
    """Read each field by itself. `specs` and `contents` go by the fields' keys."""
    found = FieldValues({}, {})
    for key, spec in specs.items():
        try:
            found.values[spec.setting] = spec.read(contents.get(key, UNSET))
        except ConfigError as error:
            found.values[spec.setting], found.errors[spec.setting] = spec.read(UNSET), error.problems[0]
    return found


def build_form(
    specs: Mapping[str, FieldSpec],
    contents: Mapping[str, Any],
    decided_elsewhere: Mapping[str, Any],
    problems: Sequence[Problem] = (),
    *,
    is_refused: bool = False,
) -> Form:
    """Work out every field from its content and the `problems`.

    A field is enabled while its switches let it act, and while it has an error, so that the user can correct it.
    `decided_elsewhere` holds the switches whose values do not come from these fields.
    """
    values, errors = read_fields(specs, contents)
    switches = {**values, **decided_elsewhere}
    placed = {problem.setting: problem for problem in problems}
    fields = {}
    for key, spec in specs.items():
        is_invalid = spec.setting in errors
        has_error = is_invalid or (is_refused and spec.setting in placed)
        changed = is_invalid or values[spec.setting] != spec.read(UNSET)
        fields[key] = Field(
            key,
            spec.setting,
            spec.option,
            shown=spec.show(contents.get(key, UNSET)),
            default=spec.show(UNSET),
            changed=changed,
            enabled=has_error or (changed if spec.is_unused else spec.option.is_active(switches)),
            problem=errors.get(spec.setting) or placed.get(spec.setting),
            has_error=has_error,
        )
    return Form(fields, tuple(problems), is_refused)
