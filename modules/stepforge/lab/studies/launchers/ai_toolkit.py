"""Runs ai-toolkit's run.py on a copy of a job."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepforge.jobs.trainers.values import as_whole
from stepforge.lab.studies.launchers.launcher import Launcher, Run

_OFF = {
    "log_dir": "",
    "logging.use_wandb": False,
    "logging.use_ui_logger": False,
    "save.save_every": 0,
    "save.push_to_hub": False,
    "train.disable_sampling": True,
    "train.start_step": 0,
    "train.validation_config.validate_every_n_steps": 0,  # keep_best has its own interval
}


class AiToolkitLauncher(Launcher):
    def check(self) -> list[str]:
        return ["ai-toolkit keeps its caches in the datasets' folders, so the runs share them with your own."]

    @property
    def seed(self) -> int | None:
        seed = self.reader.file.processes[0].get("training_seed")
        return None if seed is None else as_whole(seed, "training_seed")

    def keys(self, run: Run) -> Mapping[str, Any]:
        return {**_OFF, "training_folder": str(run.folder), "training_seed": run.seed}

    def command(self, config: Path, run: Run) -> list[str]:
        return [str(self.python), str(self.root / "run.py"), str(config)]

    def variables(self, run: Run) -> Mapping[str, str]:
        """training_seed leaves out numpy's generator."""
        return {"SEED": str(run.seed)}
