"""Turns a call to one of a trainer's own optimizers into the arguments with which our core does the same."""

from collections.abc import Mapping
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.hosts.common.optimizer_class import OptimizerClass
from stepforge.hosts.common.own_names import ENTRY
from stepforge.hosts.common.trainer_file import RATE, USE_LIBRARY, ask_for_library, defaults_of
from stepforge.notices import collected_warnings, note


def taken_over(name: str, built: OptimizerClass, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """None, with a note, if the core would have to leave out or change anything."""
    entry, settings = built.entry, built.bare_settings()
    settings["stochastic_rounding"] = True  # nobody chose to lose small updates
    listed = {key: list(value) if isinstance(value, tuple) else value for key, value in arguments.items()}
    try:
        with collected_warnings() as lacking:
            settings |= {setting: value for setting, (value, _) in built.read(listed, name).items()}
        if lacking:
            return left_to_trainer(name, f"On the core, it would differ: {lacking[0]}")
        if built.is_library:
            ask_for_library(entry, settings, {})
        usual = defaults_of(entry)
        config = OptimizerConfig.from_dotted(entry.name, {k: v for k, v in settings.items() if v != usual[k]})
    except ConfigError as fault:
        return left_to_trainer(name, str(fault))
    if config.settings().get(USE_LIBRARY):
        return left_to_trainer(name, "Only its library has one of these settings.")
    note(f"{name} runs on stepforge's core, as {entry.name}.")
    return {ENTRY: entry.name, **{k: v for k, v in config.to_dotted().items() if k != RATE}}


def left_to_trainer(name: str, why: str) -> dict[str, Any] | None:
    note(f"{name} is not taken over, and stays the trainer's own. {why}")
    return None
