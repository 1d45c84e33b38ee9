"""Attaches to musubi-tuner (commit 30c658c), which calls `eval()` where it should."""

from typing import Any

from stepforge.hosts.attaching.seams import BaseSeam, Place
from stepforge.hosts.musubi_tuner.file import MusubiFile
from stepforge.hosts.sd_scripts import adapter as kohya


class Seam(BaseSeam):
    FACTORY = kohya.Seam.FACTORY.value
    FUSED_BACKWARD_PASS = kohya.Seam.FUSED_BACKWARD_PASS.value


class Host(kohya.Host):
    fused_seam, averages_seam = Seam.FUSED_BACKWARD_PASS, None
    takeover = MusubiFile.takeover


def _replace_factory(host: Host, module: Any) -> None:
    kohya.replace_factory(host, module.NetworkTrainer)


PLACES = (
    Place(Seam.FACTORY, "musubi_tuner.training.trainer_base", "NetworkTrainer", _replace_factory),
    Place(
        Seam.FUSED_BACKWARD_PASS,
        "musubi_tuner.modules.adafactor_fused",
        "patch_adafactor_fused",
        kohya.allow_fused_backward_pass,
    ),
)
