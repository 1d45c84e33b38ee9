"""Each trainer's launcher."""

from stepforge.lab.studies.launchers.ai_toolkit import AiToolkitLauncher
from stepforge.lab.studies.launchers.diffusion_pipe import DiffusionPipeLauncher
from stepforge.lab.studies.launchers.launcher import Launcher
from stepforge.lab.studies.launchers.onetrainer import OneTrainerLauncher
from stepforge.lab.studies.launchers.sd_scripts import SdScriptsLauncher
from stepforge.lab.studies.launchers.simpletuner import SimpleTunerLauncher

# By the name that `stepforge attach` takes.
LAUNCHERS: dict[str, type[Launcher]] = {
    "onetrainer": OneTrainerLauncher,
    "sd-scripts": SdScriptsLauncher,
    "ai-toolkit": AiToolkitLauncher,
    "diffusion-pipe": DiffusionPipeLauncher,
    "simpletuner": SimpleTunerLauncher,
}
