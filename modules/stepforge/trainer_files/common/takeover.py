"""Decides whether one of a trainer's own optimizers runs on our core, and with which settings.

Each trainer declares one `Takeover`. Its plugin and its file reader both ask that, so `show` agrees with the run.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options.option import AUTO
from stepforge.registry.library_choice import needed_for
from stepforge.trainer_files.common.optimizer_class import OptimizerClass
from stepforge.trainer_files.common.own_names import ENTRY
from stepforge.trainer_files.common.trainer_file import RATE, defaults_of

Keys = Callable[[str], Any]  # gives the value of a key of the trainer's config, or None


def works_on_flat_weights(entry_name: str, settings: Mapping[str, Any]) -> bool:
    """For the entries and settings that a takeover can have. The core itself decides this only once it runs."""
    is_compact = settings.get("state_precision") in ("int8_sr", "factored") or settings.get("slice_p", 1) > 1
    looks_at_tensor = any(map(settings.get, ("cautious", "adanorm", "use_gc", "ema_decay")))
    return entry_name in ("ADAM", "ADAMW", "ADAMW_BF16", "LION", "PRODIGY") and not (is_compact or looks_at_tensor)


def _is_flattened(keys: Keys) -> bool:
    """By the trainer's config, or by what `accelerate launch` has put into the environment."""
    deepspeed, fsdp = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("DEEPSPEED", "FSDP"))
    is_older = (
        str(keys("fsdp_version") or 2) == "1" if keys("fsdp_enable") else fsdp and os.environ.get("FSDP_VERSION") != "2"
    )
    return bool(keys("deepspeed") or deepspeed or is_older)


class Decision(NamedTuple):
    """Either the config that our core runs, or the reason why the trainer keeps its own optimizer."""

    config: OptimizerConfig | None = None
    objection: str | None = None


@dataclass(frozen=True)
class Takeover:
    """One trainer's table of the optimizers that our core can run in place of its own."""

    names: str  # as the trainer's configs spell them, separated by spaces
    # Given an entry's name and settings, why this trainer's own optimizer must run them, if it must.
    trainers_objection: Callable[[str, Mapping[str, Any], Keys], str | None] = lambda *_: None
    # By entry, the settings that make our core behave as the trainer's own optimizer does.
    keeps: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def covers(self, name: str) -> bool:
        return name.casefold() in self.names.casefold().split()

    def is_requested(self, name: str, *, takes_all: bool, switch: bool | None = None) -> bool:
        """Whether the user wants this optimizer taken over. A `switch` in the config wins over `attach --all`."""
        return self.covers(name) and (takes_all if switch is None else switch)

    def settings_for(self, entry_name: str) -> dict[str, Any]:
        """The settings that a takeover gives the entry, unless the trainer's config sets them."""
        return {"compile": AUTO, "stochastic_rounding": True, **self.keeps.get(entry_name, {})}

    def on_core(self, built: OptimizerClass) -> OptimizerClass:
        """The class as it behaves once it is taken over."""
        return replace(built.but(**self.settings_for(built.entry_name)), is_library=False, is_taken_over=True)

    def objection_to(self, built: OptimizerClass, settings: Mapping[str, Any], keys: Keys) -> str | None:
        """Why the class cannot be taken over with these settings, or None if it can."""
        if needed_for(built.entry, settings):
            return "Only its library has one of these settings."
        if _is_flattened(keys) and not works_on_flat_weights(built.entry_name, settings):
            return "DeepSpeed and the older FSDP flatten the weights, and ours needs them whole."
        return self.trainers_objection(built.entry_name, settings, keys)

    def decide(self, name: str, built: OptimizerClass, arguments: Mapping[str, Any], keys: Keys) -> Decision:
        """Decide for a call of the class. It is taken over only if our core follows every argument."""
        try:
            given = built.interpret(arguments, name)
            if given.lacking:
                return Decision(objection=f"On the core, it would differ: {given.lacking[0]}")
            rate = {} if keys(RATE) is None else {RATE: keys(RATE)}
            settings = self.on_core(built).bare_settings() | {key: value for key, (value, _) in given.settings.items()}
            usual = defaults_of(built.entry)
            changed = {key: value for key, value in settings.items() if value != usual[key]}
            config = OptimizerConfig.from_settings(built.entry_name, changed)
            objection = self.objection_to(built, config.settings() | rate, keys)
        except ConfigError as error:
            objection = str(error)
        return Decision(config) if objection is None else Decision(objection=objection)

    def our_arguments(
        self, name: str, built: OptimizerClass, arguments: Mapping[str, Any], keys: Keys = lambda _: None
    ) -> dict[str, Any] | None:
        """Decide and tell the user. Returns the arguments for `stepforge.Optimizer`, or None if not taken over."""
        given = {key: list(value) if type(value) is tuple else value for key, value in arguments.items()}
        config, objection = self.decide(name, built, given, keys)
        if config is None:
            note_not_taken_over(name, objection)
            return None
        built.read(given, name)  # for its warnings and notes
        note(f"{name} runs on stepforge's core, as {built.entry_name}.")
        named = config.named_settings()
        return {ENTRY: built.entry_name, **{key: value for key, value in named.items() if key != RATE}}


def note_not_taken_over(name: str, objection: str | None) -> None:
    note(f"{name} is not taken over, and stays the trainer's own. {objection}")
