"""The layouts are those that each program's own setup makes."""

import sys
from pathlib import Path

import pytest

from stepforge.installer import finding, portable
from stepforge.installer.asking import dropped_path, pasted_path
from stepforge.trainer_files.trainers import TRAINERS

WINDOWS = sys.platform == "win32"
PYTHON = "Scripts/python.exe" if WINDOWS else "bin/python"
PACKAGES = "Lib/site-packages" if WINDOWS else "lib/python3.12/site-packages"
# The trainer, its code, the environments that train, and other environments.
LAYOUTS = {
    "OneTrainer": ("onetrainer", ".", ["venv"], []),
    "OneTrainer on conda": ("onetrainer", ".", ["conda_env"], []),
    "kohya's GUI, by pip and by uv": ("sd-scripts", "sd-scripts", ["venv", ".venv"], []),
    "Easy Training Scripts": ("sd-scripts", "backend/sd_scripts", ["backend/sd_scripts/venv"], ["venv"]),
    "kohya's GUI in Pinokio": ("sd-scripts", "app/sd-scripts", ["app/venv"], []),
    "FluxGym": ("sd-scripts", "sd-scripts", ["env"], []),
    "musubi-tuner": ("musubi-tuner", "src", [".venv"], []),
    "portable ai-toolkit": ("ai-toolkit", "ai-toolkit", ["python_embeded"], []),
    "SimpleTuner as a package": ("simpletuner", f".venv/{PACKAGES}", [".venv"], []),
    "diffusion-pipe on conda": ("diffusion-pipe", ".", [], []),
}


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def trainer_in(folder, name):
    touch(folder / TRAINERS[name].marks[0])
    return folder


@pytest.fixture
def serving(monkeypatch):
    """The Pythons that have the trainer's packages. All have torch."""
    paths = []
    monkeypatch.setattr(finding, "python_at", lambda path, _: finding.Python(path, (3, 12), path in paths, True))
    return paths


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_trainer_and_its_pythons_are_found_from_any_folder_that_one_would_drop(layout, tmp_path, serving):
    name, code, training, others = LAYOUTS[layout]
    root = trainer_in((top := tmp_path / "top") / code, name)
    serving += [touch(top / each / PYTHON) for each in training]
    for each in others:
        touch(top / each / PYTHON)
    for dropped in (top, touch(top / "start.bat"), root if root.name != "site-packages" else top / ".venv"):
        (checkout,) = finding.checkouts_at(dropped)
        assert (checkout.trainer.name, checkout.root) == (name, root)
        assert [python.path for python in finding.own_pythons(checkout)] == serving


def test_torch_is_enough_only_inside_the_trainers_folder(tmp_path, serving):
    (checkout,) = finding.checkouts_at(trainer_in(tmp_path / "SimpleTuner", "simpletuner"))
    touch(tmp_path / "venv" / PYTHON)
    assert finding.own_pythons(checkout) == []
    own = touch(checkout.root / ".venv" / PYTHON)
    assert [python.path for python in finding.own_pythons(checkout)] == [own]


def test_a_folder_of_several_trainers_gives_each_and_a_strangers_gives_none(tmp_path):
    roots = [trainer_in(tmp_path / name, name) for name in ("sd-scripts", "onetrainer")]
    assert [each.root for each in finding.checkouts_at(tmp_path)] == roots
    assert finding.checkouts_at(touch(tmp_path / "Pictures/a.png").parent) == []


def test_trainers_are_offered_from_the_usual_places(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(finding, "FOLDER", tmp_path / "Downloads/stepforge-main/stepforge-main")
    places = ["AI/OneTrainer", "pinokio/api/ot.git/app", "StabilityMatrix/Packages/OneTrainer", "Desktop/OneTrainer"]
    folders = [trainer_in(tmp_path / place, "onetrainer") for place in places]
    assert sorted(each for each in finding.likely_folders() if tmp_path in each.parents) == sorted(folders)


def test_condas_environments_are_offered_if_they_have_the_trainers_packages(tmp_path, monkeypatch, serving):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    folders = [tmp_path / "envs" / name for name in ("base", "pipe", "deleted")]
    touch(tmp_path / ".conda/environments.txt").write_text("\n".join(map(str, folders)))
    serving += [touch(folder / PYTHON) for folder in folders[:2]][1:]
    assert [python.path for python in finding.other_pythons(TRAINERS["diffusion-pipe"])] == serving


@pytest.mark.parametrize("spell", ["{}", '"{}"', "'{}' ", '{}"', "{}/", "file://{}", "escaped"])
def test_a_path_is_read_as_a_terminal_pastes_it(spell, tmp_path):
    if WINDOWS and spell in ("file://{}", "escaped"):
        pytest.skip("Only Linux's terminals paste these.")
    (folder := tmp_path / "R&D's 100%! ^(ü)").mkdir()
    texts = {"escaped": "'" + str(folder).replace("'", "'\\''") + "'", "file://{}": folder.as_uri()}
    assert pasted_path(texts.get(spell) or spell.format(folder)) == folder


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (r'\install.bat" D:\R&D,^(1)\kohya"', r"D:\R&D,^(1)\kohya"),
        (r'\uninstall.bat" D:\a;b"', r"D:\a;b"),
        (r'\install.bat" "', None),
        (r'\install.bat" "D:\a b""', None),  # cmd passes it whole
        (r'\install.bat" D:\a --yes"', None),
        (r'\mine.bat" D:\a"', None),  # another script, which calls ours
    ],
)
def test_a_dropped_path_is_taken_from_cmds_own_line(rest, expected):
    assert dropped_path(rf'C:\WINDOWS\system32\cmd.exe /c ""C:\a b{rest}') == (expected and Path(expected))


@pytest.mark.parametrize("content", [b".\r\n# import site\r\n", b".\r\n# import site"])
def test_a_portable_python_is_made_to_run_hooks_and_is_put_back(content, tmp_path, monkeypatch):
    (path := tmp_path / "python312._pth").write_bytes(content)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python.exe"))
    portable.allow_hooks()
    assert path.read_bytes() == content  # this Python runs them already
    monkeypatch.setattr(portable, "files_that_skip_hooks", lambda: [path])
    portable.allow_hooks()
    assert b"import site" in path.read_bytes().splitlines()
    portable.restore()
    assert path.read_bytes() == content
