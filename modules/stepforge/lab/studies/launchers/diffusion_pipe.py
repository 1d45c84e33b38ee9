"""Runs diffusion-pipe through DeepSpeed's launcher, on this machine alone."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError
from stepforge.jobs.trainers.values import whole
from stepforge.lab.studies.launchers.launcher import Launcher, Run
from stepforge.plugins.diffusion_pipe.plugin import SEED_VARIABLE
from stepforge.trainer_files.common.tables import one_table
from stepforge.trainer_files.documents.changes import ABSENT

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_REMOVED = """save_every_n_epochs save_every_n_examples checkpoint_every_n_epochs checkpoint_every_n_minutes
eval_every_n_steps eval_every_n_epochs eval_every_n_examples resume_from_checkpoint regenerate_cache monitoring"""
_NEVER = 10**9  # it insists on an interval for saving


class DiffusionPipeLauncher(Launcher):
    @property
    def _stages(self) -> int:
        return whole(one_table(self.reader.file.data), "pipeline_stages", 1, least=1)

    @property
    def _cards(self) -> list[str]:
        """A config does not say how many it is meant for, so without the variable there is one for each stage."""
        named = os.environ.get(_VISIBLE, "").replace(",", " ").split()
        return named or [str(index) for index in range(self._stages)]

    def check(self) -> list[str]:
        cards = ",".join(self._cards)
        if len(self._cards) % self._stages:
            raise ConfigError(
                f"pipeline_stages is {self._stages}, and {_VISIBLE} is {cards}. Name a multiple of {self._stages} GPUs."
            )
        return [
            f"The runs use {_VISIBLE}={cards}. Set that variable if you train on other GPUs, as more GPUs can make a "
            "larger batch.",
            "diffusion-pipe keeps its cache beside the images. The runs use that one, and fill it if need be.",
        ]

    def keys(self, run: Run) -> Mapping[str, Any]:
        own = {"output_dir": str(run.folder / "output"), "save_every_n_steps": _NEVER, "eval_before_first_step": False}
        return dict.fromkeys(_REMOVED.split(), ABSENT) | own

    def command(self, config: Path, run: Run) -> list[str]:
        with socket.create_server(("127.0.0.1", 0)) as free:  # another run may hold the usual port
            port = f"--master_port={free.getsockname()[1]}"
        deepspeed = [str(self.python), "-m", "deepspeed.launcher.runner", f"--hostfile={os.devnull}", port]
        return [*deepspeed, "train.py", "--deepspeed", "--config", str(config), port]

    def variables(self, run: Run) -> Mapping[str, str]:
        return {_VISIBLE: ",".join(self._cards), SEED_VARIABLE: str(run.seed)}
