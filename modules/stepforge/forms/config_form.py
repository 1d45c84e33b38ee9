"""The form that has a field for every setting of an entry, and makes a config from them.

Its keys are the names that users write, such as "beta1" and "muon_adam_config.beta1".
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.forms.form import FieldValues, Form, build_form, read_fields
from stepforge.forms.spec import FieldSpec
from stepforge.options import UNSET
from stepforge.options.auxiliary import as_written
from stepforge.registry import Entry, library_choice


@dataclass(frozen=True)
class ConfigForm(Form):
    """A form with the config that it describes, which is None while there is an error."""

    entry: Entry
    builder: Entry  # the plain entry that would build the optimizer, whose package must be installed
    config: OptimizerConfig | None

    @property
    def errors(self) -> list[str]:
        """The text of each error that keeps the form from making a config."""
        return [] if self.config else [str(problem) for problem in self._refusal().problems]

    def valid_config(self) -> OptimizerConfig:
        """The config. Raises `ConfigError` while there is an error."""
        if self.config is None:
            raise self._refusal()
        return self.config

    def _refusal(self) -> ConfigError:
        at_fields = [field.problem for field in self.fields.values() if field.problem and field.has_error]
        return ConfigError(*(at_fields or self.problems))


def contents_of(config: OptimizerConfig) -> dict[str, Any]:
    """The contents with which the form shows a config."""
    return {as_written(name): value for name, value in config.named_settings().items()}


def read_contents(entry: Entry, contents: Mapping[str, Any]) -> FieldValues:
    """The values and errors of the entry's fields. Contents that mean the same give equal readings."""
    return read_fields(_specs(entry, _choice_of_build(entry, contents)), contents)


def config_form(entry: Entry, contents: Mapping[str, Any]) -> ConfigForm:
    """The entry's form. Invalid fields count as unset, so the problems of the others still show."""
    choice = _choice_of_build(entry, contents)
    specs = _specs(entry, choice)
    values, errors = read_fields(specs, contents)
    given = {
        spec.setting: None if contents[key] is None else values[spec.setting]  # a config keeps its nulls
        for key, spec in specs.items()
        if key in contents and spec.setting not in errors
    }
    try:
        config = OptimizerConfig.from_settings(entry.name, given)
        problems = tuple(config.resolution().problems)
    except ConfigError as error:
        config, problems = None, error.problems
    form = build_form(specs, contents, choice, problems, is_refused=config is None)
    builder = library_choice.pick(entry, choice)
    return ConfigForm(form.fields, form.problems, form.is_refused, entry, builder, None if errors else config)


def _choice_of_build(entry: Entry, contents: Mapping[str, Any]) -> dict[str, bool]:
    """The choice comes from the fields and not from a config, because an error in any field leaves no config."""
    return library_choice.implied(entry, read_fields(_specs(entry, {}), contents).values)


def _specs(entry: Entry, choice: Mapping[str, bool]) -> dict[str, FieldSpec]:
    unused = library_choice.unused_settings(entry, choice)
    return {
        as_written(name): FieldSpec(
            name,
            option if option.section else replace(option, section="Other"),
            default=unused.get(name, entry.defaults[name]),
            null_means=entry.null_means.get(name, UNSET),
            is_unused=name in unused,
        )
        for name, option in entry.options.items()
    }
