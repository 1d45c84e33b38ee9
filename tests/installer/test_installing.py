"""Starts the real scripts, with the real pip. Its only index is a folder of wheels made from this environment."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import miniature_trainers
from environment import Environment
from stepforge.trainer_files import trainers

ROOT = Path(__file__).parents[2]
SUFFIX = ".bat" if sys.platform == "win32" else ".sh"
SHIPPED = {"modules": "", "ui": "", "optimizer_configs": "stepforge_presets"}


def pack(name, folder):
    """Write a wheel of an installed package, and of each that it needs."""
    package = metadata.distribution(name)
    with zipfile.ZipFile(folder / f"{name.replace('-', '_')}-{package.version}-py3-none-any.whl", "w") as wheel:
        for file in package.files:
            if ".." not in file.parts and file.suffix != ".pyc":
                wheel.write(file.locate(), file.as_posix())
    for need in map(Requirement, package.requires or ()):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            pack(need.name, folder)


def record_of(name, version, *needs):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    files = {"METADATA": "\n".join(lines), "RECORD": "", "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}
    return {f"{name}-{version}.dist-info/{file}": text for file, text in files.items()}


class User:
    """Has downloaded stepforge, and has kohya's GUI."""

    def __init__(self, folder):
        self.download, self.gui, self.wheels = folder / "Down loads (1)", folder / "R&D ! ^(ü)", folder / "wheels"
        for name in SHIPPED:
            shutil.copytree(ROOT / name, self.download / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", f"install{SUFFIX}", f"uninstall{SUFFIX}"):
            shutil.copy(ROOT / name, self.download)
        self.wheels.mkdir()
        pack("hatchling", self.wheels)
        miniature_trainers.write("sd-scripts", self.gui / "sd-scripts")
        self.environment = Environment(self.gui)
        self.packages, self.hook = self.environment.packages, self.environment.packages / "zz_stepforge.pth"
        (self.packages / "seen.pth").write_text("\n".join(site.getsitepackages()))
        (self.packages / "voluptuous.py").touch()

    def has(self, *package):
        for name, text in record_of(*package).items():
            (self.packages / name).parent.mkdir(exist_ok=True)
            (self.packages / name).write_text(text)

    def start(self, script, *flags, answers="", status=0):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))}
        variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.wheels.as_uri(), "PIP_CONFIG_FILE": os.devnull}
        variables |= {"PIP_COMPILE": "false", "PYTHONIOENCODING": "utf-8"}
        command = [str(self.download / f"{script}{SUFFIX}"), str(self.gui), *flags]
        if sys.platform == "win32":
            command = 'cmd /c "' + " ".join(f'"{word}"' for word in command) + '"'
        done = subprocess.run(
            command, env=variables, input=answers, capture_output=True, encoding="utf-8", errors="replace"
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def files(self):
        return sorted(each.name for each in self.packages.iterdir() if each.name != "__pycache__")


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.mark.slow
def test_it_installs_every_file_and_updates_and_repairs_and_undoes(user):
    before = user.files()
    said = user.start("install", "--yes", "--no-all")
    assert "Seams that hold" in said and "FAIL" not in said and "-m stepforge doctor" in said
    assert "attach('sd-scripts')" in user.hook.read_text()
    assert all("stepforge" in name for name in {*user.files()} - {*before})
    for source, target in SHIPPED.items():  # presets, C headers and stubs too
        files = [each for each in (user.download / source).rglob("*") if each.is_file()]
        places = [user.packages / target / each.relative_to(user.download / source) for each in files]
        assert files and not [place for place in places if not place.is_file()]
    where = "from stepforge import list_presets, __file__; print(ascii(__file__), 'lora-adamw' in list_presets())"
    assert user.environment.python("-c", where).stdout.split("\n")[0] == (
        f"{str(user.packages / 'stepforge/__init__.py')!a} True"
    )

    (user.download / "modules/stepforge/utils/newer.py").touch()
    (user.packages / "stepforge/errors.py").unlink()
    next(user.packages.glob("stepforge-*/RECORD")).unlink()
    user.start("install", "--yes")
    assert (user.packages / "stepforge/utils/newer.py").exists() and "attach('sd-scripts')" in user.hook.read_text()

    assert "-m stepforge convert PATH" in user.start("uninstall", answers="\n", status=1) and user.hook.exists()
    (user.packages / "stepforge/errors.py").unlink()
    user.start("uninstall", "--yes")
    assert user.files() == before


@pytest.mark.slow
def test_it_repairs_a_package_that_stepforge_needs(user):
    pack("tomlkit", user.wheels)
    with zipfile.ZipFile(next(user.wheels.glob("tomlkit*"))) as wheel:
        wheel.extractall(user.packages, [name for name in wheel.namelist() if name != "tomlkit/api.py"])
    user.start("install", "--yes")
    assert (user.packages / "tomlkit/api.py").is_file()


@pytest.mark.slow
def test_undoing_leaves_stepforge_to_another_trainer_of_the_same_python(user):
    user.has("stepforge", "0.2.0")
    user.hook.write_text("# attach('sd-scripts:all musubi-tuner:all')")
    assert "stays installed for musubi-tuner" in user.start("uninstall", "--yes")
    assert "attach('musubi-tuner:all')" in user.hook.read_text() and "stepforge-0.2.0.dist-info" in user.files()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("packages", "cause"),
    [
        ([("torch", "2.5.1+cu124")], "has torch 2.5.1+cu124, and stepforge needs 2.6"),
        ([("filelock", "3.0")], "needs filelock>=3.12, but the trainer has 3.0"),
        ([("omegaconf", "2.3.0", "parser>=2"), ("parser", "1")], "parser"),
    ],
    ids=["torch", "a dependency", "a dependency's own"],
)
def test_a_package_of_the_trainers_is_never_changed(user, packages, cause):
    with zipfile.ZipFile(user.wheels / "parser-2-py3-none-any.whl", "w") as wheel:
        for name, text in record_of("parser", "2").items():
            wheel.writestr(name, text)
    for package in packages:
        user.has(*package)
    before = user.files()
    assert cause in user.start("install", "--yes", status=1)
    assert user.files() == before


def test_the_scripts_look_for_a_python_wherever_the_installer_does():
    sh, bat = (ROOT / "install.sh").read_text(), (ROOT / "install.bat").read_text()
    assert all(f" {name}" in bat.replace("(", " ") for name in trainers._ENVIRONMENTS)
    assert all(f" {name} " in sh for name in trainers._ENVIRONMENTS if name != "python_embeded")


@pytest.mark.parametrize("name", ["install.bat", "uninstall.bat"])
def test_a_batch_file_is_ascii_with_windows_line_ends(name):
    content = (ROOT / name).read_bytes()
    assert content.isascii() and content.count(b"\n") == content.count(b"\r\n") > 0
