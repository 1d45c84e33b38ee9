"""Finds trainers on this computer, and the Python of each."""

import json
import os
import re
import string
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stepforge.errors import ConfigError
from stepforge.installer.project import FOLDER
from stepforge.trainer_files.trainers import TRAINERS, Trainer, python_of, pythons_in

_LAUNCHERS = ("pinokio/api", "StabilityMatrix/Packages", "StabilityMatrix/Data/Packages")
_SYSTEMS = re.compile(r"[.$].*|Windows|Program(Data| Files.*)|AppData|proc|sys")  # folders that hold no trainer
_PROBE = """
import importlib.util, json, sys
print(json.dumps([sys.version_info[:2], [importlib.util.find_spec(name) is not None for name in sys.argv[1:]]]))
"""


class Checkout(NamedTuple):
    """`root` holds the trainer's code. `top` is the folder that the user knows, such as a GUI's around it."""

    trainer: Trainer
    root: Path
    top: Path


class Python(NamedTuple):
    path: Path
    version: tuple[int, ...]
    has_trainer: bool  # whether the trainer's packages are installed in it
    has_torch: bool


def checkouts_at(path: Path) -> list[Checkout]:
    """The trainers in a folder, or one level down, where Pinokio keeps them. A file stands for its folder."""
    folder = path.parent if os.path.isfile(path) else path  # noqa: PTH113
    own = _held_by(folder)
    if any(each.root == folder for each in own):
        return own
    named = [each.trainer for each in own]
    return own + [each for child in _children(folder) for each in _held_by(child) if each.trainer not in named]


def likely_folders() -> list[Path]:
    """The trainers near stepforge's folder, and in the places where people and launchers put them."""
    homes = [Path.home(), *(Path.home() / name for name in ("Desktop", "Documents", "Downloads"))]
    if sys.platform == "win32":
        homes += filter(os.path.isdir, (Path(f"{letter}:/") for letter in string.ascii_uppercase[2:]))
    launchers = [home / inner for home in (*homes, Path.home() / "AppData/Roaming") for inner in _LAUNCHERS]
    # Windows unpacks a ZIP file into a folder of its own, so its neighbours are two levels up.
    places = [*FOLDER.parents[:2], *homes, *launchers]
    found: dict[Path, Path] = {}
    for folder in dict.fromkeys(child for place in places for child in _children(place)):
        for each in checkouts_at(folder):
            found.setdefault(each.root.resolve(), each.top)
    return list(found.values())


def own_pythons(checkout: Checkout) -> list[Python]:
    """Those with the trainer's packages, in the nearest folder that has any. kohya's GUI may have two.

    Failing that, torch is enough inside the trainer's folder, from which SimpleTuner can run without being installed.
    """
    around = [checkout.root, *checkout.root.parents]
    with_torch: list[Python] = []
    for folder in around[: around.index(checkout.top) + 2]:
        itself = python_of(folder) if checkout.root.name == "site-packages" else None
        pythons = _starting(checkout.trainer, [itself] if itself else pythons_in(folder))
        if found := [python for python in pythons if python.has_trainer]:
            return found
        if not with_torch and folder.is_relative_to(checkout.top):
            with_torch = [python for python in pythons if python.has_torch]
    return with_torch


def other_pythons(trainer: Trainer) -> list[Python]:
    """Those with the trainer's packages among conda's environments, the active one and the one that runs this."""
    environments = [os.environ.get("VIRTUAL_ENV", ""), os.environ.get("CONDA_PREFIX", "")]
    with suppress(OSError):
        environments += (Path.home() / ".conda/environments.txt").read_text("utf-8", "replace").splitlines()
    paths = [python_of(Path(each)) for each in environments if each]
    paths.append(python_of(Path(sys.prefix)) or Path(sys.executable))
    return [python for python in _starting(trainer, list(dict.fromkeys(filter(None, paths)))) if python.has_trainer]


def python_at(path: Path, trainer: Trainer) -> Python:
    """`path` is a Python, or the folder of its environment."""
    program = python_of(path) or path
    try:
        with tempfile.TemporaryDirectory() as scratch:
            command = [str(program), "-c", _PROBE, trainer.needs, "torch"]
            done = subprocess.run(command, cwd=scratch, input=b"", capture_output=True, check=False)
        version, (has_trainer, has_torch) = json.loads(done.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError):
        raise ConfigError(f"{path} is not a Python that starts, nor the folder of one.") from None
    return Python(program, tuple(version), has_trainer, has_torch)


def _starting(trainer: Trainer, paths: list[Path]) -> list[Python]:
    found = []
    for path in paths:
        try:
            found.append(python_at(path, trainer))
        except ConfigError as error:
            print(error)
    return found


def _held_by(folder: Path) -> list[Checkout]:
    with suppress(OSError):  # a folder that this user may not read
        for place in (folder, *_site_packages(folder)):  # SimpleTuner can be installed as a package
            found = [Checkout(each, root, folder) for each in TRAINERS.values() if (root := each.within(place))]
            if found:
                return found
    return []


def _site_packages(folder: Path) -> Iterator[Path]:
    for python in filter(None, [python_of(folder), *pythons_in(folder)]):
        environment = python.parents[python.parent.name in ("bin", "Scripts")]
        yield from environment.glob("Lib/site-packages" if sys.platform == "win32" else "lib/python*/site-packages")


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(filter(os.path.isdir, (each for each in folder.iterdir() if not _SYSTEMS.fullmatch(each.name))))
    return []
