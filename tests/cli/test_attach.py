"""`stepforge attach`, `detach` and `status`."""

import subprocess
import sys
import sysconfig

import pytest

import miniature_trainers
from environment import Environment
from stepforge.cli import main
from stepforge.plugins.attaching import checks
from stepforge.trainer_files import hook_file
from stepforge.trainer_files.trainers import TRAINERS

RELEASED_LINE = 'import sys; exec("try: import stepforge_onetrainer_hook\\nexcept ImportError: pass")\n'
FINDERS = "import stepforge_hook as hook; print({name: each.takes_all for name, each in hook.finders.items()})"


@pytest.fixture
def packages(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr(checks, "examine", lambda *_: [])
    return tmp_path


def test_all_trainers_share_one_file_and_leave_none(packages, capsys):
    for place, name in enumerate(TRAINERS):
        assert main(["attach", name.upper(), *["--all"] * (place % 2)]) == 0
    assert main(["onetrainer", "disable"]) == main(["detach", "kohya"]) == 0
    assert hook_file.attached() == {
        "musubi-tuner": False,
        "ai-toolkit": True,
        "simpletuner": False,
        "diffusion-pipe": True,
    }
    assert [path.name for path in packages.iterdir()] == ["zz_stepforge.pth"]
    capsys.readouterr()
    main(["status"])
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["Not"] * 2 + ["Attached,"] * 4
    for name in TRAINERS:
        main(["detach", name])
    assert not list(packages.iterdir())


def test_onetrainers_own_commands_are_other_names_for_these(packages, capsys):
    def session(*commands):
        return [
            (main(command.split()), capsys.readouterr(), {path.name: path.read_text() for path in packages.iterdir()})
            for command in commands
        ]

    assert session(
        *(f"onetrainer {action}" for action in ("enable --all", "enable", "status", "disable", "disable"))
    ) == session(*(f"{command} onetrainer" for command in ("attach --all", "attach", "status", "detach", "detach")))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["attach", "sd-script"], "Did you mean 'sd-scripts'"),
        (["attach", "ai-toolkit", "--folder", "."], "is not ai-toolkit's folder"),
        (["status", "--folder", "."], "--folder needs TRAINER"),
    ],
)
def test_a_wrong_argument_changes_nothing(arguments, cause, packages, capsys):
    assert main(arguments) == 2 and cause in capsys.readouterr().err
    assert not list(packages.iterdir())


def test_no_plugin_imports_torch_before_its_trainer_does():
    script = "import sys; from stepforge.plugins.attaching import seams; list(map(seams.plugin_module, seams.TRAINERS))"
    assert subprocess.run([sys.executable, "-c", f"{script}; sys.exit('torch' in sys.modules)"]).returncode == 0


def test_a_released_line_that_takes_all_goes_on(tmp_path):
    environment = Environment(tmp_path)
    line = RELEASED_LINE.replace("_hook", "_hook; stepforge_onetrainer_hook.finder.takes_all = True")
    (environment.packages / "zz_stepforge_onetrainer.pth").write_text(line)
    done = environment.python("-c", FINDERS)
    assert (done.stdout, done.stderr) == ("{'onetrainer': True}\n", "")


@pytest.mark.slow
def test_a_released_line_goes_on_and_a_trainer_is_checked_in_a_real_process(tmp_path):
    environment = Environment(tmp_path)
    (environment.packages / "zz_stepforge_onetrainer.pth").write_text(RELEASED_LINE)
    assert environment.python("-c", FINDERS).stdout == "{'onetrainer': False}\n"
    folder = tmp_path / "sd-scripts"  # as kohya's GUI has it
    files = {name: (folder / name).read_bytes() for name in miniature_trainers.write("sd-scripts", folder)}
    _, where, hook, held = environment.stepforge("attach", "sd-scripts", "--all")
    assert (where, hook) == (f"Environment: runs the sd-scripts in {folder}.", "Hook: loads in a new process.")
    assert held.startswith("Seams that hold: 4 of 4")
    assert environment.python("-c", FINDERS).stdout == "{'onetrainer': False, 'sd-scripts': True}\n"
    assert {path.name for path in environment.packages.glob("*.pth")} == {"seen.pth", "zz_stepforge.pth"}
    assert {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")} == files
    (folder / "library/adafactor_fused.py").write_text("")
    assert environment.stepforge("status", "sd-scripts", status=1)[-1].startswith("FAIL Seam: fused backward pass:")
