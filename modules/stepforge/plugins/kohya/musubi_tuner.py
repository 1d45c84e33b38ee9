"""The plugin for musubi-tuner (commit 30c658c), which calls `eval()` before sampling and saving by itself."""

from typing import Any

from stepforge.errors import ConfigError
from stepforge.plugins.attaching.seams import BaseSeam, SeamSite
from stepforge.plugins.kohya import sd_scripts as kohya
from stepforge.plugins.kohya.best_arguments import best_settings
from stepforge.trainer_files.kohya.musubi_tuner import MusubiFile


class Seam(BaseSeam):
    FACTORY = kohya.Seam.FACTORY.value
    FUSED_BACKWARD_PASS = kohya.Seam.FUSED_BACKWARD_PASS.value
    START = "keep_best is refused only after the models have loaded"


class Plugin(kohya.Plugin):
    fused_seam, averages_seam = Seam.FUSED_BACKWARD_PASS, None
    takeover = MusubiFile.takeover

    def begin(self, args: Any) -> None:
        if best_settings(args).keep_best:
            raise ConfigError("keep_best needs validation, and musubi-tuner has none. Switch it off.")


def _replace_factory(plugin: Plugin, module: Any) -> None:
    kohya.replace_factory(plugin, module.NetworkTrainer)


SITES = (
    SeamSite(Seam.FACTORY, "musubi_tuner.training.trainer_base", "NetworkTrainer", _replace_factory),
    SeamSite(
        Seam.FUSED_BACKWARD_PASS,
        "musubi_tuner.modules.adafactor_fused",
        "patch_adafactor_fused",
        kohya.allow_fused_backward_pass,
    ),
    SeamSite(
        Seam.START,
        "musubi_tuner.training.accelerator_setup",
        "prepare_accelerator",
        kohya.watch_start("prepare_accelerator"),
    ),
)
