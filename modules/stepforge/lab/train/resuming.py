"""Which settings a resumed run may change, and how they reach its optimizer."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from stepforge import registry
from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, StateError
from stepforge.factory.following import SHAPING_STATE, library_settings, rate_is_a_start
from stepforge.notices import note, warn
from stepforge.options.auxiliary import as_written
from stepforge.options.defaults import FIRST_VALUES
from stepforge.presets import Preset
from stepforge.registry.library_faults import ONLY_FOR_8_BITS
from stepforge.utils.files import user_path

# These leave the weights as they would be without them.
_INCIDENTAL = ("device", "output_dir", "save_every", "samples", "sample_steps")
_PATHS = ("model", "data")
_GROUPING = ("wd_ban_list", "MuonWithAuxAdam", "muon_hidden_layers", "muon_adam_regex")
_ALWAYS_FIXED = ("optimizer", *FIRST_VALUES, *_GROUPING)


def resolved(preset: Preset) -> Preset:
    """The preset with every setting filled in and with absolute paths, so that it resumes from any directory."""
    return anchored(replace(preset, optimizer=preset.optimizer.resolved(), training=asdict(preset.train_settings)))


def anchored(preset: Preset) -> Preset:
    """The preset with absolute paths to its model and images."""
    paths = {key: user_path(preset.training[key]) for key in _PATHS if preset.training.get(key)}
    found = {key: str(path.resolve()) for key, path in paths.items() if path.exists()}
    return replace(preset, training={**preset.training, **found})


def settings_of(preset: Preset) -> dict[str, Any]:
    """The settings that a run's checkpoint stores.

    An optimizer's setting that shares its name with one of the trainer's, such as `warmup_steps`, gets a prefix.
    """
    preset = resolved(preset)
    own = preset.optimizer.named_settings().items()
    return {
        "optimizer": preset.optimizer.optimizer,
        **{f"optimizer.{key}" if key in preset.training else as_written(key): value for key, value in own},
        **{key: value for key, value in preset.training.items() if key not in _INCIDENTAL},
    }


def without_idle_settings(preset: Preset) -> Preset:
    """Reset the settings that a library ignores. They are refused today, but an earlier release's run may hold them."""
    config = preset.optimizer
    settings, defaults = config.settings(), config.entry.defaults
    idle = [*config.entry.ignored, *(ONLY_FOR_8_BITS if settings.get("optim_bits") == 32 else ())]
    reset = {name: defaults[name] for name in idle if settings.get(name) != defaults.get(name)}
    if not reset:
        return preset
    warn(f"{config.optimizer}'s library never acted on {' or '.join(reset)}, so the run goes on without.")
    return replace(preset, optimizer=OptimizerConfig.from_settings(config.optimizer, settings | reset))


def check_changes(earlier: Mapping[str, Any], preset: Preset, *, steps_done: int) -> None:
    """Say what differs from the checkpoint's settings, or refuse a change that would not take effect."""
    now, entry = settings_of(preset), preset.optimizer.resolution().entry
    changed = [key for key in now if key in earlier and earlier[key] != now[key] and not _has_moved(key, earlier)]
    if now["steps"] < steps_done:
        raise ConfigError(f"steps is {now['steps']}, but the run has already taken {steps_done}.")
    if now["steps"] == steps_done and (idle := [key for key in changed if key != "steps"]):
        raise ConfigError(f"The run has taken all {steps_done} steps, so {idle[0]} would have no effect. Raise steps.")
    if steps_done and now["keep_best"] and not earlier.get("keep_best"):
        raise ConfigError("keep_best needs images that the run has not trained on, so start a new run with it.")
    for key in changed if steps_done else set(changed) & {"optimizer"}:
        if _is_fixed(key, entry, earlier):
            raise ConfigError(
                f"{key} cannot change from {earlier[key]} to {now[key]} during a run of {earlier['optimizer']}. "
                "Leave it as it was, or start a new run."
            )
    if changed:
        note(f"From step {steps_done + 1}: {', '.join(f'{key} {earlier[key]} -> {now[key]}' for key in changed)}.")
    if "model" in changed:
        warn("The trained weights come from the checkpoint. model gives only the layers and any frozen weights.")


def _has_moved(key: str, earlier: Mapping[str, Any]) -> bool:
    """Whether a folder that the run used is gone. Its new path then is no change of setting."""
    path = Path(earlier[key] or "") if key in _PATHS else Path()
    return path.is_absolute() and not path.exists()


def _is_fixed(key: str, entry: registry.Entry, earlier: Mapping[str, Any]) -> bool:
    """Whether a setting cannot change during a run. The core checks for itself which state it can convert."""
    if key == "seed":
        return bool(earlier["lora_rank"] and not earlier["model"])  # it draws the frozen weights under the LoRA
    if key == "learning_rate" and rate_is_a_start(entry):
        return True
    if entry.on_core or key in _ALWAYS_FIXED:
        return key in _ALWAYS_FIXED
    if key in ("trac", "lookahead"):
        return bool(earlier[key])  # their state would be lost
    if key == "max_unorm":
        return not earlier[key]  # it has no state
    return key in SHAPING_STATE


def load_optimizer(optimizer: Optimizer, saved: Any, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Load the optimizer's progress, and return the edits that give each group `config`'s settings again."""
    resolution = config.resolution()
    if resolution.entry.on_core:
        optimizer.load_state_dict(saved, keep_settings=True)  # type: ignore[call-arg]
        return []
    names = library_settings(resolution.entry, resolution.settings)
    wanted = [{key: group[key] for key in names & group.keys()} for group in optimizer.param_groups]
    try:
        optimizer.load_state_dict(saved)
    except (ValueError, KeyError) as error:
        raise StateError(f"The checkpoint does not fit {config.optimizer}: {error}") from None
    return [
        {key: value for key, value in values.items() if key not in group or group[key] != value}
        for group, values in zip(optimizer.param_groups, wanted, strict=True)
    ]
