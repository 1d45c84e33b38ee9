"""Switches the OneTrainer plugin on and off for a Python environment."""

from pathlib import Path

from stepforge.trainer_files import hook_file as switch
from stepforge.trainer_files.trainers import ONETRAINER

AFTER_DISABLING = """OneTrainer is as it was from its next start. What was made meanwhile:
- Models and LoRAs are unaffected.
- Configs open, without stepforge's extra settings. One that names an entry which stepforge added falls back to
  ADAMW with only a line in the console, so choose another optimizer in it.
- Backups hold stepforge's optimizer state, which OneTrainer cannot be relied on to read. Run
  `stepforge onetrainer convert BACKUP` for a copy that it continues."""


def hook_file() -> Path:
    return switch.hook_file(ONETRAINER)


def is_enabled() -> bool:
    return ONETRAINER.name in switch.attached()


def describe() -> str:
    return switch.describe(ONETRAINER, ("Enabled", "Disabled"))


def enable(*, takes_all: bool = False) -> Path:
    return switch.attach(ONETRAINER, takes_all=takes_all)


def disable() -> bool:
    """Whether it was enabled."""
    return switch.detach(ONETRAINER)
