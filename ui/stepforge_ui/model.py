"""The panel's state, without widgets: the chosen entry, and the user's edits to each entry."""

import copy
from typing import Any

from stepforge import OptimizerConfig, registry
from stepforge.forms.config_form import ConfigForm, config_form, contents_of, read_contents
from stepforge.forms.spec import Typed
from stepforge.options.best import split_best


class PanelModel:
    """Keeps a draft for each entry that the user has chosen, so that switching entries loses no edit.

    A field's key is its setting as users write it, such as "beta1" or "muon_adam_config.beta1".
    """

    def __init__(self, config: OptimizerConfig | None = None) -> None:
        self.load(config or OptimizerConfig())

    def load(self, config: OptimizerConfig) -> None:
        """Show `config`, and forget the drafts of every entry."""
        checked = OptimizerConfig.from_dict(config.to_dict())
        self.name = checked.optimizer
        self._drafts: dict[str, dict[str, Any]] = {self.name: contents_of(checked)}
        self.mark_saved()

    def mark_saved(self) -> None:
        """Take the present state as the one with which `is_dirty` compares."""
        self._saved = copy.deepcopy((self.name, self._drafts))

    @property
    def is_dirty(self) -> bool:
        """Whether the entry, or a value in any draft, has changed since the last load or save."""
        saved_name, saved = self._saved
        return saved_name != self.name or any(
            read_contents(registry.get(name), draft) != read_contents(registry.get(name), saved.get(name, {}))
            for name, draft in self._drafts.items()
        )

    def choose(self, name: str) -> None:
        """Switch to the entry of that name, and to its draft. The settings of `keep_best` come along."""
        name = registry.get(name).name
        best, self._drafts[self.name] = split_best(self._drafts[self.name])
        self.name = name
        self._drafts.setdefault(name, {}).update(best)

    def edit(self, key: str, shown: str | bool) -> None:
        """Put text, which may be invalid, or a switch's position into a field."""
        self._drafts[self.name][key] = Typed(shown) if isinstance(shown, str) else shown

    def reset(self, key: str | None = None) -> None:
        """Return one field to its default, or without a key all of the chosen entry's."""
        draft = self._drafts[self.name]
        self._drafts[self.name] = {each: value for each, value in draft.items() if key not in (None, each)}

    def config(self) -> OptimizerConfig:
        """The config that the fields describe. Raises `ConfigError` while there is an error."""
        return self.view().valid_config()

    def view(self) -> ConfigForm:
        """What the panel shows for the chosen entry."""
        return config_form(registry.get(self.name), self._drafts[self.name])
