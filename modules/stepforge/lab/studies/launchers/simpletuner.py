"""Runs SimpleTuner's train.py for a sweep, in one process."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from stepforge.errors import ConfigError
from stepforge.jobs.trainers.simpletuner.held_out import DATASETS, enabled, kind_of, read_json
from stepforge.jobs.trainers.simpletuner.reader import SimpleTunerJob
from stepforge.jobs.trainers.values import text, whole
from stepforge.lab.studies.launchers.launcher import Launcher, Run
from stepforge.utils.files import write_text

_DELETING = ("delete_unwanted_images", "delete_problematic_images", "delete_nsfw_images")
_OFF = (*_DELETING, "delete_model_after_load", "push_to_hub", "push_checkpoints_to_hub", "validation_on_startup")
_UNSET = """checkpointing_steps checkpoint_epoch_interval checkpointing_rolling_steps webhook_config publishing_config
custom_tracker post_checkpoint_script post_upload_script"""


class SimpleTunerLauncher(Launcher):
    def check(self) -> list[str]:
        if remote := [each.get("id") for each in self._datasets() if each.get("type") == "aws"]:
            raise ConfigError(f"A sweep would write its cache into the bucket of {remote[0]}. Use local datasets.")
        if (path := self.start_folder / "config/config.env").is_file() and b"CONFIG_PATH=" in path.read_bytes():
            raise ConfigError(f"{path} sets CONFIG_PATH, so SimpleTuner would not run the sweep's copies. Remove that.")
        return [
            "Each run uses one GPU. As always, SimpleTuner keeps its lists of images beside the images, and rewrites "
            f"{self.start_folder / 'debug.log'}."
        ]

    @property
    def seed(self) -> int | None:
        return max(whole(self.reader.file.keys, "seed", least=-1), 0) or None  # 0 and -1 ask for a new one each time

    @property
    def start_folder(self) -> Path:
        """SimpleTuner is often an installed package, which users start in a folder of their own."""
        own = [] if self.root.name in ("site-packages", "dist-packages") else [self.root]
        folders, name = [*own, Path.cwd(), *self.reader.lookup.folders], text(self.reader.file.keys, DATASETS)
        return next((each for each in folders if (each / name).exists()), folders[0])

    def keys(self, run: Run) -> Mapping[str, Any]:
        return {
            **dict.fromkeys(_OFF, False),
            **dict.fromkeys(_UNSET.split()),
            **{key: str(run.cache / key) for key in ("cache_dir", "cache_dir_text", "cache_dir_vae")},
            DATASETS: str(run.folder / "datasets.json"),
            "output_dir": str(run.folder),
            "logging_dir": "logs",
            "resume_from_checkpoint": "",  # without the key, it is "latest"
            "report_to": "none",
            "validation_disable": True,
            "disable_benchmark": True,
            "checkpoint_step_interval": 0,
            "seed": run.seed or 1,
        }

    def write(self, run: Run) -> Path:
        """The copy is JSON even of a TOML file, which SimpleTuner reads only inside its own folder of configs."""
        datasets = self._datasets()
        for number, each in enumerate(datasets):
            each |= {key: False for key in _DELETING if key in each}
            each["cache_dir" if kind_of(each).endswith("embeds") else "cache_dir_vae"] = str(run.cache / str(number))
        users_output = json.dumps(text(self.reader.file.keys, "output_dir"))[1:-1]
        write_text(run.folder / "datasets.json", json.dumps(datasets, indent=2).replace("{output_dir}", users_output))
        settings = {**self.reader.file.keys.home, **self.keys(run)}
        kept = {key: value for key, value in settings.items() if value is not None}
        write_text(path := run.folder / "config.json", json.dumps(kept, indent=2))
        return path

    def command(self, config: Path, run: Run) -> list[str]:
        return [str(self.python), "-m", "simpletuner.train"]

    def variables(self, run: Run) -> Mapping[str, str]:
        return {"CONFIG_PATH": str(run.folder / "config.json"), "SIMPLETUNER_CONFIG_BACKEND": "json"}

    def _datasets(self) -> list[dict[str, Any]]:
        path = self.start_folder / text(self.reader.file.keys, DATASETS)
        if (datasets := read_json(path) if path.is_file() else cast(SimpleTunerJob, self.reader).datasets()) is None:
            raise ConfigError(f"A sweep needs the file of datasets that {DATASETS} names, and there is none.")
        return enabled(datasets)
