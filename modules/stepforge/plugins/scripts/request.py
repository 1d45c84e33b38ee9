"""What the user asks of `stepforge run`. It reaches each of the script's processes through the environment."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from stepforge import registry
from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import note, silenced
from stepforge.options.training import TRAIN_OPTIONS
from stepforge.presets.formats import read_named
from stepforge.presets.native import Preset, with_overrides
from stepforge.trainer_files.common.own_names import ENTRY
from stepforge.trainer_files.common.trainer_file import RATE

VARIABLE = "STEPFORGE_RUN"


@dataclass(frozen=True)
class Request:
    """A preset that replaces the script's optimizer, or else overrides for it, or neither."""

    preset: str | None = None  # for messages. The file is read once, before the script can change its directory
    config: dict[str, Any] | None = None  # the preset's, after any overrides
    rate: float | None = None  # in place of the script's
    overrides: Sequence[str] = ()

    @classmethod
    def read(cls, preset: str | None, overrides: Sequence[str]) -> "Request":
        """Check a command line, as far as that is possible before the script's optimizer is known."""
        entries = [text for key, _, text in (word.partition("=") for word in overrides) if key.strip() == ENTRY]
        if preset is None and not entries:
            return cls(rate=_rate_in(_tried_on_any_entry(overrides)), overrides=overrides)
        name = entries[-1] if preset is None else preset
        named = read_named(name)
        if named.training:
            note(
                f"The script has its own settings for these, so the preset's are not used: {', '.join(named.training)}."
            )
        edited = overridden(named, overrides)
        return cls(name, edited.optimizer.to_dict(), _rate_in(edited))

    @classmethod
    def from_environment(cls) -> "Request":
        return cls(**json.loads(os.environ[VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @property
    def changes_settings(self) -> bool:
        return self.config is not None or bool(self.overrides)


def overridden(preset: Preset, overrides: Sequence[str]) -> Preset:
    """The preset after the overrides, which must all be the optimizer's."""
    keys = [word.partition("=")[0].strip() for word in overrides]
    if others := [key for key in keys if key in TRAIN_OPTIONS and not _is_optimizers(key)]:
        raise ConfigError(f"{others[0]} is no setting of an optimizer. The script's own arguments follow its name.")
    # warmup_steps alone would be the built-in trainer's.
    words = [word if word.startswith(ENTRY) else f"{ENTRY}.{word}" for word in overrides]
    return with_overrides(preset, words)


def _is_optimizers(key: str) -> bool:
    return any(key in entry.options for entry in registry.entries())


def _rate_in(edited: Preset) -> float | None:
    return edited.optimizer.settings()[RATE] if RATE in edited.overridden else None


def _tried_on_any_entry(overrides: Sequence[str]) -> Preset:
    """Apply the overrides to the first entry that takes them. If none does, raise AdamW's error."""
    errors = []
    for name in ("ADAMW", *(entry.name for entry in registry.entries() if entry.on_core)):
        try:
            with silenced():
                return overridden(Preset(OptimizerConfig(name)), overrides)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]
