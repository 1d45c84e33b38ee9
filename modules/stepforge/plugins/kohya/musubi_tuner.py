"""The plugin for musubi-tuner (commit 30c658c), which calls `eval()` before sampling and saving by itself."""

from typing import Any

from stepforge.plugins.attaching.seams import BaseSeam, SeamSite
from stepforge.plugins.kohya import sd_scripts as kohya
from stepforge.trainer_files.kohya.musubi_tuner import MusubiFile


class Seam(BaseSeam):
    FACTORY = kohya.Seam.FACTORY.value
    FUSED_BACKWARD_PASS = kohya.Seam.FUSED_BACKWARD_PASS.value


class Plugin(kohya.Plugin):
    fused_seam, averages_seam = Seam.FUSED_BACKWARD_PASS, None
    takeover = MusubiFile.takeover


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
)
