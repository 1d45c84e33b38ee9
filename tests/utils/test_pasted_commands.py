import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from environment import Environment
from stepforge.cli import check
from stepforge.lab.doctor.privacy import anonymous
from stepforge.utils import commands
from stepforge.utils.commands import command_line, own_command, pip_command

WORDS = ["R&D (1)", "a&b", "a,b;c", "x^y!", "it's", "ü", "timm>=1", "lr=1e-4", "--into", "-a.b", "@a", "#a", "C:\\a b"]


def pasted(line, shell, folder):
    """What a shell prints for the line, in another folder and with a bare PATH."""
    if (program := shutil.which(shell)) is None:
        pytest.skip(f"There is no {shell}.")
    command = f'"{program}" /s /c "{line}"' if shell == "cmd" else [program, "-c", line]
    variables = {**os.environ, "PATH": os.defpath, "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["cmd" if sys.platform == "win32" else "sh", "pwsh"])
def test_every_word_reaches_a_program_with_an_awkward_path(shell, tmp_path, monkeypatch):
    python = Environment(tmp_path / "R&D (ü)").executable
    (script := tmp_path / "words.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "linux" if shell == "sh" else "win32")
        line = command_line(python, script, *WORDS)
    assert json.loads(pasted(line, shell, tmp_path).splitlines()[-1]) == WORDS


@pytest.mark.slow
def test_the_cure_in_a_message_runs_from_anywhere(tmp_path):
    environment = Environment(tmp_path / "my trainer")
    said = environment.python("-m", "stepforge", "status", "sd-scripts", status=1).stdout
    (environment.packages / "voluptuous.py").touch()
    pasted(said.split("`")[1], "cmd" if sys.platform == "win32" else "sh", tmp_path)
    assert "sd-scripts" in (environment.packages / "zz_stepforge.pth").read_text()


def test_windows_gets_a_python_with_a_console_and_quotes_only_where_needed(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(sys, "executable", r"C:\ai\venv\Scripts\pythonw.exe")
    assert own_command("report", "D:\\a b\\") == r'C:\ai\venv\Scripts\python.exe -m stepforge report "D:\a b\\"'


def test_a_path_does_not_depend_on_the_folder_in_which_it_is_pasted():
    assert own_command("report", Path("runs")) == own_command("report", Path.cwd() / "runs")


def test_an_environment_without_pip_gets_uv_or_the_pip_that_came_with_python(tmp_path, monkeypatch):
    (wheel := tmp_path / "ensurepip/_bundled/pip-25.0-py3-none-any.whl").parent.mkdir(parents=True)
    wheel.touch()
    monkeypatch.setattr(commands, "PathFinder", SimpleNamespace(find_spec=lambda name: None))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert pip_command("timm") == command_line("uv", "pip", "install", "--python", sys.executable, "timm")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert pip_command("timm") == command_line(sys.executable, wheel / "pip", "install", "timm")


def test_a_report_for_others_has_the_commands_without_their_paths():
    text = f"Run `{own_command('doctor')}`, or: {pip_command('timm')}"
    assert anonymous(text) == "Run `stepforge doctor`, or: pip install timm"


def test_check_breaks_no_command_across_lines(capsys):
    command = f"`{own_command('attach', 'onetrainer', '--all')}`"
    for length in range(24):
        check._print(f"{'word ' * length}{command}.", hanging="  ")
        assert command in capsys.readouterr().out


@pytest.mark.slow
def test_spelling_pips_command_leaves_setuptools_working():
    """torch.compile imports it."""
    program = "from stepforge.utils.commands import pip_command; pip_command('a'); import setuptools"
    subprocess.run([sys.executable, "-c", program], check=True)
