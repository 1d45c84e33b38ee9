"""What the plugin reads and sets in OneTrainer's main window. It is the same in both toolkits."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from threading import Thread
from typing import Any

from stepforge.errors import ConfigError
from stepforge.plugins.onetrainer.checking import data_of
from stepforge.trainer_files.documents.changes import Change, changes_between
from stepforge.trainer_files.onetrainer.reader import REMEMBERED


class MainWindow:
    def __init__(self, view: Any) -> None:
        self._view, self._controller = view, getattr(view, "controller", view)  # before its Qt UI, they were one

    @property
    def data(self) -> dict[str, Any]:
        return data_of(self._controller.train_config)

    @property
    def training(self) -> Thread | None:
        thread: Thread | None = self._controller.training_thread
        return thread

    @property
    def is_reattaching(self) -> bool:
        """Whether Start is to rejoin a cloud run. That holds only during the click, so a later start is a new run."""
        return bool(self._view.cloud_tab.reattach)

    def take_typed_text(self) -> bool:
        """Put what is still being typed into the config, as Start does. Returns whether every field is valid."""
        return not getattr(sys.modules[type(self._controller).__module__], "flush_and_validate_all", list)()

    def apply(self, data: Mapping[str, Any]) -> list[Change]:
        """Set the fields to a config, and return what changed. Raises `ConfigError` after undoing a partial change."""
        before, wanted = self.data, data_of(type(self._controller.train_config).default_values().from_dict(data))
        try:
            self._set(wanted)
        except Exception:
            with suppress(Exception):
                self._set(before)
            raise ConfigError("The window did not take the cures, so please set them by hand.") from None
        return self._changes(before, wanted)

    def _set(self, data: Mapping[str, Any]) -> None:
        """Choosing an optimizer loads its remembered settings over the others, which a second pass puts right."""
        config = self._controller.train_config
        config.from_dict({key: value for key, value in data.items() if key in ("__version", REMEMBERED)})
        for _ in range(2):
            for change in self._changes(self.data, data):
                shown = change.new if isinstance(change.new, bool) else "" if change.new is None else str(change.new)
                self._view.ui_state.get_var(change.key).set(shown)
        if left := self._changes(self.data, data):
            raise ConfigError(f"The window did not take {left[0].key}.")

    @staticmethod
    def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
        """Those of the fields. A switch shows an empty value as off."""
        changes = changes_between(old, new)
        return [each for each in changes if each.path[0] != REMEMBERED and (each.old, each.new) != (False, None)]
