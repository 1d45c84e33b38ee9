"""One process at a time writes to a run's folder, and what a killed one left is cleared."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stepforge import load_checkpoint, save_checkpoint
from stepforge.cli import main
from stepforge.lab.studies import compare
from stepforge.lab.train import pictures
from stepforge.lab.train.session import Session

pytestmark = pytest.mark.slow

RUN = Path("runs/run-001")
JOB = ["steps=2", "batch_size=1", "samples=0"]
COMMANDS = {
    "train": (["train", "ADAMW", "precision=bf16", *JOB], ["train", f"resume={RUN}", "steps=3"]),
    "compare": (
        ["compare", "ADAMW", "ADAM", *JOB, "--seeds", "1", "--draws", "4", "--checks", "1"],
        ["compare", f"resume={RUN}", "--seeds", "2"],
    ),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pictures, "save_loss_plot", lambda *_: None)
    monkeypatch.setattr(compare, "save_plot", lambda *_: None)


def files():
    return {path: path.read_bytes() for path in RUN.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_live_run_is_not_taken_over_and_a_killed_one_is(command, capsys):
    start, resume = COMMANDS[command]
    assert main(start) == 0
    holding = f"import filelock; lock = filelock.FileLock({str(RUN / '.lock')!r}); lock.acquire(); print(); input()"
    (partial := RUN / ".checkpoint.pt.0123abcd.partial").write_text("half")
    with subprocess.Popen([sys.executable, "-uc", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        before = files()
        assert main(resume) == 2
        assert "is in use by another process" in capsys.readouterr().err
        assert files() == before and partial.exists()
        other.kill()
    assert main(resume) == 0 and not partial.exists()


def test_a_new_run_holds_its_folder_from_the_start(monkeypatch):
    step, found = Session.step, []

    def step_and_try(session):
        if session.steps_done == 1:
            found.append(main(["train", f"resume={RUN}"]))
        return step(session)

    monkeypatch.setattr(Session, "step", step_and_try)
    assert main([*COMMANDS["train"][0], "save_every=1"]) == 0
    assert found == [2]


def test_a_save_clears_only_old_leftovers_of_its_own_file():
    names = (".a[1].pt.0123abcd.partial", ".a[1].pt.4567abcd.partial", ".b.pt.0123abcd.partial")
    for name, age in zip(names, (7200, 5, 7200), strict=True):
        Path(name).write_text("half")
        os.utime(name, (time.time() - age,) * 2)
    save_checkpoint({"a": 1}, "a[1].pt")
    assert sorted(path.name for path in Path().iterdir()) == [*names[1:], "a[1].pt"]
    assert load_checkpoint("a[1].pt") == {"a": 1}
