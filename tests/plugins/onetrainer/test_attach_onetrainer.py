"""`stepforge onetrainer enable`, `disable` and `status`, in an environment of their own."""

import sysconfig

import pytest

import miniature_onetrainer
from environment import Environment
from stepforge.cli import main


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_the_hook_and_what_it_costs_other_programs(environment, tmp_path):
    listing = ("-c", "import sys; print(*sys.modules)")
    before = set(environment.python(*listing).stdout.split())
    first, where, hook = environment.stepforge("onetrainer", "enable", status=1)
    assert first.startswith("Attached,") and first.endswith("and others on request.")
    assert where.startswith("FAIL Environment: is not OneTrainer's") and hook == "Hook: loads in a new process."
    assert set(environment.python(*listing).stdout.split()) - before == {"stepforge_hook"}
    (tmp_path / "modules/util").mkdir(parents=True)
    (tmp_path / "modules/util/create.py").write_text("print('not OneTrainer')")
    other = environment.python("-c", "import modules.util.create")
    assert (other.stdout, other.stderr) == ("not OneTrainer\n", "")
    broken = environment.python(
        "-c", "import sys; sys.modules['omegaconf'] = sys.modules['stepforge'] = None; import modules.util.create"
    )
    assert broken.stdout == "not OneTrainer\n" and broken.stderr.count("the plugin could not be loaded") == 1
    (environment.packages / "zz_stepforge_onetrainer.pth").write_text("# damaged")
    (environment.packages / "zz_stepforge.pth").unlink()
    assert environment.stepforge("onetrainer", "status", status=1)[2].startswith("FAIL Hook: does not load")
    environment.run("disable")
    assert [path.name for path in environment.packages.glob("*.pth")] == ["seen.pth"]


def test_a_line_that_an_uninstalled_release_left_is_harmless(environment):
    environment.stepforge("onetrainer", "enable", "--all", status=1)
    (environment.packages / "seen.pth").unlink()
    assert environment.python("-c", "pass").stderr == ""


@pytest.mark.slow
def test_the_seams_are_checked_in_a_real_process(environment, tmp_path, capsys):
    miniature_onetrainer.write(tmp_path, ("num_epochs", "epochs"))
    first, where, hook, held, broken, also_broken = environment.stepforge("onetrainer", "enable", "--all", status=1)
    assert (
        first.endswith("every optimizer that our core has.")
        and where == f"Environment: runs the OneTrainer in {tmp_path}."
    )
    assert hook == "Hook: loads in a new process." and held.startswith("Seams that hold: 17 of 19")
    assert broken.startswith("FAIL Seam: schedule:") and "no longer takes num_epochs" in broken
    assert also_broken.startswith("FAIL Seam: keep best:")
    assert (
        environment.python("-c", "import stepforge_onetrainer_hook as hook; print(hook.finder.takes_all)").stdout
        == "True\n"
    )
    (tmp_path / "modules/util/create.py").write_text("import a_package_that_it_lacks\ndef create_optimizer(): pass")
    assert main(["onetrainer", "status", "--onetrainer", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert "cannot run the OneTrainer in" in said and "a_package_that_it_lacks" in said and "Seams not reached" in said


@pytest.mark.slow
def test_where_every_check_holds_they_exit_with_0(environment, tmp_path):
    miniature_onetrainer.write(tmp_path)
    for action in ("enable", "status"):
        assert not any(line.startswith("FAIL") for line in environment.run(action))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["status", "--all"], "--all is for enable"),
        (["convert"], "needs BACKUP"),
        (["enable", "--onetrainer", "."], "is not OneTrainer's folder"),
    ],
)
def test_a_wrong_argument_changes_nothing(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    assert main(["onetrainer", *arguments]) == 2 and cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
