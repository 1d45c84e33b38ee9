"""Which of a trainer's own optimizers `attach --all` runs on our core, and how.

The plugin and the file tools both go by this.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.registry.library_choice import needed_for
from stepforge.trainer_files.common.optimizer_class import OptimizerClass
from stepforge.trainer_files.common.own_names import ENTRY
from stepforge.trainer_files.common.trainer_file import RATE, defaults_of

Keys = Callable[[str], Any]  # gives the value of a key of the trainer's config, or None


@dataclass(frozen=True)
class Takeover:
    """`objection` says why the trainer's own must run some settings, if it must. `keeps` is by the entry's name."""

    names: str
    objection: Callable[[str, Mapping[str, Any], Keys], str] = lambda *_: ""
    keeps: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # what else the core needs to do the same

    def has(self, name: str) -> bool:
        return name.casefold() in self.names.casefold().split()

    def on_core(self, built: OptimizerClass) -> OptimizerClass:
        """Nobody chose to lose small updates, so it rounds stochastically."""
        changed = built.but(stochastic_rounding=True, **self.keeps.get(built.entry_name, {}))
        return replace(changed, is_library=False, is_taken_over=True)

    def against_settings(self, built: OptimizerClass, settings: Mapping[str, Any], keys: Keys) -> str:
        """Why it is not taken over with these settings. Empty if it is."""
        if needed_for(built.entry, settings):
            return "Only its library has one of these settings."
        return self.objection(built.entry_name, settings, keys)

    def against_arguments(self, name: str, built: OptimizerClass, arguments: Mapping[str, Any], keys: Keys) -> str:
        """The same for a call of the class. The core must not have to leave out or change anything."""
        try:
            if lacking := built.interpret(arguments, name).lacking:
                return f"On the core, it would differ: {lacking[0]}"
            rate = {} if keys(RATE) is None else {RATE: keys(RATE)}
            return self.against_settings(built, self._config(name, built, arguments).settings() | rate, keys)
        except ConfigError as fault:
            return str(fault)

    def our_arguments(
        self, name: str, built: OptimizerClass, arguments: Mapping[str, Any], keys: Keys = lambda _: None
    ) -> dict[str, Any] | None:
        """Those with which `stepforge.Optimizer` does the same, or else None. A note says which."""
        given = {key: list(value) if type(value) is tuple else value for key, value in arguments.items()}
        if why := self.against_arguments(name, built, given, keys):
            return left_to_trainer(name, why)
        built.read(given, name)  # for what it tells the user
        note(f"{name} runs on stepforge's core, as {built.entry_name}.")
        named = self._config(name, built, given).named_settings()
        return {ENTRY: built.entry_name, **{key: value for key, value in named.items() if key != RATE}}

    def _config(self, name: str, built: OptimizerClass, arguments: Mapping[str, Any]) -> OptimizerConfig:
        given = {setting: value for setting, (value, _) in built.interpret(arguments, name).settings.items()}
        settings, usual = self.on_core(built).bare_settings() | given, defaults_of(built.entry)
        return OptimizerConfig.from_settings(built.entry_name, {k: v for k, v in settings.items() if v != usual[k]})


def left_to_trainer(name: str, why: str) -> dict[str, Any] | None:
    note(f"{name} is not taken over, and stays the trainer's own. {why}")
    return None
