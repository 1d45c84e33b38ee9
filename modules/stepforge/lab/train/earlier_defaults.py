"""The defaults of release 0.1, with which the runs and sweeps that it began go on."""

from dataclasses import replace
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.presets import Preset

_OF_ALL: dict[str, Any] = {"compile": False, "warmup_only": False, "muon_adam_lr": 1e-6}
_BY_ENTRY: dict[str, dict[str, Any]] = {
    **{name: {"stochastic_rounding": False} for name in ("ADAM", "ADAMW", "CAME", "CAME_8BIT")},
    "MUON": {"muon_adam_lr": 3e-4},
    "SCHEDULE_FREE_SGD": {"learning_rate": 1e-4},
}


def with_earlier_defaults(preset: Preset) -> Preset:
    config = preset.optimizer
    named, options = config.named_settings(), config.entry.options
    earlier = {
        name: value
        for name, value in (_OF_ALL | _BY_ENTRY.get(config.optimizer, {})).items()
        if name in options and (name not in named or (named[name] is None and not options[name].optional))
    }
    if not config.settings().get("MuonWithAuxAdam"):
        earlier.pop("muon_adam_lr", None)
    return replace(preset, optimizer=OptimizerConfig.from_settings(config.optimizer, named | earlier))
