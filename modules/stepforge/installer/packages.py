"""Installs and removes stepforge in the Python that runs this. No package that is there already is changed."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from stepforge.errors import ConfigError
from stepforge.installer import project
from stepforge.utils.commands import pip_command, pip_words

FOLDER = Path(sysconfig.get_path("purelib"))
_EXTRAS = ("kohya", "report")
# pip's own isolated build fails in a portable Python, which ignores PYTHONPATH.
_BUILD = "import sys; sys.path.insert(0, sys.argv[1]); import hatchling.build as b; b.build_wheel(sys.argv[2])"
_VARIABLES = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_NO_INPUT": "1", "PYTHONIOENCODING": "utf-8"}
_OFFLINE = "If the lines above speak of a connection, check the internet connection and start the installer again."


def installed() -> dict[str, str]:
    """Each package's version. Where there are two copies, it is that of the one which Python imports."""
    found = [(each.metadata["Name"], each.version) for each in metadata.distributions() if "Name" in each.metadata]
    return {_normal(name): version for name, version in reversed(found) if version}


def has_stepforge() -> bool:
    return any(FOLDER.glob("stepforge-*.dist-info"))


def install() -> None:
    """Build the downloaded folder and install it, even over the same version number."""
    with tempfile.TemporaryDirectory() as name:
        scratch, before = Path(name), installed()
        print("Preparing stepforge. This needs the internet, and takes a minute or two.")
        _run([*pip_words("install"), "--target", "tools", project.build_tool()], scratch, _OFFLINE)
        _run([sys.executable, "-c", _BUILD, str(scratch / "tools"), name], project.FOLDER, "Download stepforge again.")
        (wheel,) = scratch.glob("*.whl")
        sys.path.insert(0, str(scratch / "tools"))  # for `packaging`, which comes with the build tool
        requirements = _requirements(wheel, before)
        (scratch / "kept.txt").write_text("\n".join(_pins(before)), encoding="utf-8")
        sys.path.remove(str(scratch / "tools"))
        print("Installing it. The trainer's own packages stay as they are.")
        _run([*pip_words("install"), "--constraint", "kept.txt", *requirements], scratch, _OFFLINE)
        if damaged := _damaged(requirements):
            _run([*pip_words("install"), "--no-deps", "--force-reinstall", *damaged], scratch, _OFFLINE)
        if not _has_record():
            _remove_leftovers()
        cure = "Close the trainer and stepforge's panel, and start the installer again."
        _run([*pip_words("install"), "--no-deps", "--force-reinstall", wheel.name], scratch, cure)
    if added := sorted(installed().keys() - before.keys() - {"stepforge"}):
        print(f"It also needed these, which are now installed: {', '.join(added)}.")


def uninstall() -> None:
    """What came with stepforge stays, since the trainer may have come to need it."""
    if _has_record():
        words = pip_words("uninstall")
        words += [] if "--python" in words else ["--yes"]  # uv never asks
        with tempfile.TemporaryDirectory() as scratch:
            _run([*words, "stepforge"], Path(scratch), "Close the trainer and stepforge's panel, and try again.")
    _remove_leftovers()


def _has_record() -> bool:
    """pip will neither replace nor remove an install that was cut short, as it has no list of its files."""
    return any(FOLDER.glob("stepforge-*.dist-info/RECORD"))


def _remove_leftovers() -> None:
    for pattern in ("stepforge-*.dist-info", "stepforge", "stepforge_ui", "stepforge_presets"):
        for folder in FOLDER.glob(pattern):
            shutil.rmtree(folder)
    for file in FOLDER.glob("stepforge*_hook.py"):
        file.unlink()


def _requirements(wheel: Path, versions: dict[str, str]) -> list[str]:
    """What the wheel and its extras need, less torch, whose own needs are the trainer's business."""
    from packaging.requirements import Requirement

    with zipfile.ZipFile(wheel) as archive:
        (text,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
    wanted = []
    for need in map(Requirement, re.findall(r"(?m)^Requires-Dist: (.+)", text)):
        extras = [extra for extra in ("", *_EXTRAS) if not need.marker or need.marker.evaluate({"extra": extra})]
        if not extras or need.name == "torch":
            continue
        version, plain = versions.get(_normal(need.name)), f"{need.name}{need.specifier}"
        if version is None or need.specifier.contains(version, prereleases=True):
            wanted.append(plain)
            continue
        clash = f"needs {plain}, but the trainer has {version}, and the installer changes none of its packages."
        cure = f"Update the trainer, or upgrade that one package with this command:\n    {pip_command(plain)}"
        if "" in extras:
            raise ConfigError(f"stepforge {clash} {cure}\nThen start the installer again.")
        print(f"Training will work. stepforge's optional part '{extras[0]}' {clash} {cure}")
    return wanted


def _damaged(requirements: Sequence[str]) -> list[str]:
    """Pins for those that have lost a module, which pip does not notice. `files` would leave the lost ones out."""
    names = {_normal(re.split(r"[<>=!~]", each)[0]) for each in requirements}
    return [
        f"{each.name}=={each.version}"
        for each in metadata.distributions(path=[str(FOLDER)])
        if "Name" in each.metadata and _normal(each.name) in names
        if not all((FOLDER / name).exists() for name in re.findall(r"(?m)^(.+\.py),", each.read_text("RECORD") or ""))
    ]


def _pins(versions: dict[str, str]) -> list[str]:
    from packaging.requirements import InvalidRequirement, Requirement

    pins = []
    for name, version in versions.items():
        with suppress(InvalidRequirement):  # one odd version would make pip refuse the whole file
            pins.append(str(Requirement(f"{name}=={version}")))
    return pins


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _run(command: Sequence[str], folder: Path, cure: str) -> None:
    """Its output is shown only if it fails."""
    variables = {**os.environ, **_VARIABLES}
    done = subprocess.run(command, cwd=folder, env=variables, input=b"", capture_output=True, check=False)
    if done.returncode:
        print((done.stdout + done.stderr).decode(errors="replace").strip())
        if b"No module named pip" in done.stderr:
            cure = (
                f"{sys.executable} has no pip. Install uv or your system's python3-venv, and start the installer again."
            )
        raise ConfigError(f"That step failed. {cure}")
