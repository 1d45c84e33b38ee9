"""The trainers that stepforge attaches to, and how to find each one's folder and Python.

The installer reads this before anything is installed, so it imports only what needs no other package.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from stepforge.errors import ConfigError, nearest
from stepforge.utils.packages import is_installed
from stepforge_hook import PACKAGES

_INNER_FOLDERS = ("", "src", "sd-scripts", "backend/sd_scripts")  # where musubi-tuner and two GUIs keep the code
_ENVIRONMENTS = ("venv", ".venv", "conda_env", "env", "python_embeded")  # the last is portable ai-toolkit's spelling
_PYTHONS = ("Scripts/python.exe", "python.exe") if sys.platform == "win32" else ("bin/python",)


class Trainer(NamedTuple):
    """A training program that `stepforge attach` knows."""

    name: str
    title: str
    marks: tuple[str, ...]  # files that identify its folder, as its packages have common names
    needs: str  # a package that few other environments have
    by_default: str = "the optimizers that a config names as stepforge's"

    @property
    def possessive(self) -> str:
        return self.title + ("'" if self.title.endswith("s") else "'s")

    def is_in(self, folder: Path) -> bool:
        return any((folder / mark).is_file() for mark in self.marks)

    def within(self, folder: Path) -> Path | None:
        """The trainer's folder, if it is this one or lies where a GUI keeps it."""
        return next(filter(self.is_in, (folder / inner for inner in _INNER_FOLDERS)), None)

    def find(self, given: Path | None = None) -> Path | None:
        """The trainer's folder: the given one, one around this environment or directory, or an installed package's."""
        if given is None:
            nearby = [folder for start in (Path(sys.prefix), Path.cwd()) for folder in (start, *start.parents)]
            package = PACKAGES[self.name][0]
            spec = find_spec(package) if is_installed(package) and package not in sys.modules else None
            nearby += [Path(folder).parent for folder in (spec and spec.submodule_search_locations) or ()]
        else:
            nearby = [given.resolve()]
        found = next(filter(None, map(self.within, nearby)), None)
        if given is not None and found is None:
            raise ConfigError(f"{given} is not {self.possessive} folder, which has {self.marks[0]}.")
        return found


ONETRAINER = Trainer(
    "onetrainer",
    "OneTrainer",
    ("modules/trainer/GenericTrainer.py", "modules/util/config/TrainConfig.py", "modules/util/enum/TrainingMethod.py"),
    "mgds",
    by_default="the *_ADV optimizers",
)
TRAINERS = {
    trainer.name: trainer
    for trainer in (
        ONETRAINER,
        Trainer(
            "sd-scripts", "sd-scripts", ("library/adafactor_fused.py", "library/sdxl_original_unet.py"), "voluptuous"
        ),
        Trainer(
            "musubi-tuner",
            "musubi-tuner",
            ("musubi_tuner/hv_train_network.py", "musubi_tuner/training/trainer_base.py"),
            "easydict",
        ),
        Trainer(
            "ai-toolkit",
            "ai-toolkit",
            ("jobs/process/BaseSDTrainProcess.py", "toolkit/stable_diffusion_model.py"),
            "oyaml",
        ),
        Trainer(
            "simpletuner",
            "SimpleTuner",
            ("simpletuner/helpers/training/optimizer_param.py", "simpletuner/helpers/training/trainer.py"),
            "simpletuner",
        ),
        Trainer("diffusion-pipe", "diffusion-pipe", ("optimizers/gradient_release.py",), "deepspeed"),
    )
}
_OTHER_NAMES = {"kohya": "sd-scripts", "kohya-ss": "sd-scripts", "musubi": "musubi-tuner"}


def trainer_named(name: str) -> Trainer:
    folded = name.strip().casefold().replace("_", "-")
    if (found := TRAINERS.get(_OTHER_NAMES.get(folded, folded))) is None:
        raise ConfigError(f"There is no trainer {name!r}. {nearest(name, TRAINERS)} They are {', '.join(TRAINERS)}.")
    return found


def python_of(environment: Path) -> Path | None:
    return next(filter(Path.is_file, (environment / python for python in _PYTHONS)), None)


def pythons_in(folder: Path) -> list[Path]:
    """Those of the environments that trainers and their launchers make in a folder."""
    return [python for name in _ENVIRONMENTS if (python := python_of(folder / name))]
