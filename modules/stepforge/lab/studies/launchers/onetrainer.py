"""Starts OneTrainer's command line (commit 23df383)."""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from stepforge.errors import ConfigError
from stepforge.jobs.reader import Edit
from stepforge.jobs.trainers.onetrainer.settings import Settings
from stepforge.lab.studies.launchers.launcher import Launcher, Run
from stepforge.trainer_files.onetrainer.keys import SWITCH

# OneTrainer has no seed. The generators are seeded after its imports, since it must load ZLUDA before torch.
_START = """import sys; sys.path.insert(0, "scripts"); import train
import random, torch; random.seed({seed}); torch.manual_seed({seed}); train.main()"""
_OFF = "continue_last_backup backup_before_save tensorboard debug_mode only_cache clear_cache_before_training"
_NEVER = "sample_after_unit backup_after_unit save_every_unit validate_after_unit"


class OneTrainerLauncher(Launcher):
    own_optimizer = Edit({f"optimizer.{SWITCH}": "off"})

    @property
    def _settings(self) -> Settings:
        return Settings(self.reader.file.data)

    def check(self) -> list[str]:
        if self._settings.is_on("cloud.enabled"):
            raise ConfigError("it trains in the cloud. Run the sweep on that machine, or switch cloud.enabled off.")
        return ["The runs start at the beginning, and not at your backup."] * self._settings.is_on(
            "continue_last_backup"
        )

    def keys(self, run: Run) -> Mapping[str, Any]:
        settings = self._settings
        is_folder = settings.text("output_model_format") in ("DIFFUSERS", "INTERNAL")
        suffix = PureWindowsPath(settings.text("output_model_destination")).suffix
        name = "model" if is_folder else f"model{suffix if suffix == '.ckpt' else '.safetensors'}"
        return {
            "workspace_dir": str(run.folder / "workspace"),
            "output_model_destination": str(run.folder / name),
            "debug_dir": str(run.folder / "debug"),
            "cache_dir": str(run.cache),
            **({"quantization.cache_dir": None} if settings.get("quantization.cache_dir") else {}),
            "samples": [],
            **dict.fromkeys(_OFF.split(), False),
            **dict.fromkeys(_NEVER.split(), "NEVER"),
        }

    def command(self, config: Path, run: Run) -> list[str]:
        return [str(self.python), "-X", "utf8", "-c", _START.format(seed=run.seed), "--config-path", str(config)]
