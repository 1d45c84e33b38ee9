"""What the doctor says, and what its report holds. No test here looks at a speed."""

import getpass
import json
import os
import subprocess
import sys

import pytest
import torch

from stepforge import AdamW_adv
from stepforge.cli import main
from stepforge.engine.backends.compiler import BackendChoice
from stepforge.engine.backends.generated import toolchain_version
from stepforge.lab.bench import cases, scoring
from stepforge.lab.bench.contenders import Contender
from stepforge.lab.doctor import agreement, checks, report
from stepforge.lab.doctor.privacy import anonymous

CPU = torch.device("cpu")


@pytest.fixture
def short_report(monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "workloads", lambda: {"sdxl-lora-r16": [(16, 64), (64, 16)]})
    monkeypatch.setitem(report._PLANS, "generated", ((), ("adamw-sdxl",)))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "stepforge-report.json"


@pytest.mark.needs_c_compiler
def test_it_names_the_back_end_and_the_toolchain(capsys):
    assert main(["doctor"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "Compiled step on cpu: works with the generated back end" in out
    assert f"Toolchain on cpu: {' '.join(toolchain_version(CPU).split())}" in out


@pytest.mark.needs_c_compiler
def test_it_says_why_a_later_back_end_was_taken(monkeypatch):
    monkeypatch.setattr(AdamW_adv, "compile_backends", {"cpu": BackendChoice("inductor", "No C compiler\nwas found.")})
    check = checks.try_compiled_step(CPU)
    assert not check.failed
    assert "the inductor back end" in check.text
    assert check.text.endswith("No C compiler was found.")


@pytest.mark.needs_c_compiler
def test_a_step_that_is_wrong_or_raises_is_a_failure(monkeypatch):
    step = AdamW_adv.step
    monkeypatch.setattr(AdamW_adv, "step", lambda self: (step(self), step(self)))
    check = checks.try_compiled_step(CPU)
    assert check.failed and "wrong result" in check.text
    monkeypatch.setattr(torch, "ones_like", lambda _: 1 / 0)
    check = checks.try_compiled_step(CPU)
    assert check.failed and "ZeroDivisionError" in check.text


@pytest.mark.slow
def test_a_machine_without_a_compiler_or_extras_gets_the_cure_and_a_report(tmp_path):
    (home := tmp_path / "ada-lovelace").mkdir()
    environment = {
        **os.environ,
        **dict.fromkeys(("HOME", "USERPROFILE", "STEPFORGE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(home)),
        **dict.fromkeys(("CC", "CXX"), str(home / "absent")),
        "CUDA_VISIBLE_DEVICES": "",
    }
    extras = ("adv_optm", "diffusers", "matplotlib", "PIL", "tomlkit", "transformers")
    script = f"import sys; sys.modules.update(dict.fromkeys({extras})); import stepforge.cli as c; sys.exit(c.main())"
    command = [sys.executable, "-c", script, "doctor", "--report", "~/r.json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    verdict = next(line for line in done.stdout.splitlines() if "Compiled step on" in line)  # as the panel reads it
    assert verdict.startswith("FAIL") and "falls back to eager" in verdict and "Install a C" in verdict
    assert "none for generated kernels" in done.stdout
    text = (home / "r.json").read_text()
    assert "ada-lovelace" not in text
    content = json.loads(text)
    assert (content["backend"], content["race"], content["error"]) == ("eager", [], None)
    assert [each["passed"] for each in content["checks"]] == [False]


@pytest.mark.needs_c_compiler
def test_the_report_is_one_file_with_versions_checks_and_a_race(short_report, capsys):
    assert main(["doctor", "--report", "--device", "cpu"]) == 0
    assert list(short_report.parent.iterdir()) == [short_report]
    content = json.loads(short_report.read_text())
    found = {each["subject"]: each["text"] for each in content["findings"]}
    assert found["torch"] == torch.__version__
    assert {"stepforge", "Python", "Device cpu", "Toolchain on cpu", "Compiled step on cpu"} < set(found)
    assert (content["device"], content["backend"], content["error"]) == ("cpu", "generated", None)
    assert [(each["case"], each["passed"]) for each in content["checks"]] == [("adamw", True)]
    (row,) = content["race"]
    assert (row["unit"], row["measured"]) == ("x torch-fused", pytest.approx(row["ms"] / row["peer_ms"]))
    assert "gap to eager" in capsys.readouterr().out


@pytest.mark.needs_c_compiler
def test_every_planned_check_passes_and_every_planned_row_exists():
    checked, rows = report._PLANS["generated"]
    assert [each for case in checked if not (each := agreement.compare_with_eager(case, CPU)).passed] == []
    assert {*rows, *report._PLANS["inductor"][1]} <= set(scoring.TARGETS)


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize("fault", [0.01, torch.nan])
def test_a_compiled_step_that_strays_fails_the_report(fault, short_report, monkeypatch):
    step = Contender.step

    def stray(self):
        step(self)
        if self.name == cases.OURS_COMPILED:
            self.optimizer.param_groups[0]["params"][-1].data[-100:] += fault

    monkeypatch.setattr(Contender, "step", stray)
    assert main(["doctor", "--report"]) == 1
    assert not json.loads(short_report.read_text())["checks"][0]["passed"]


@pytest.mark.needs_c_compiler
def test_a_crash_is_written_down_with_what_came_before(short_report, monkeypatch):
    def crash(*_):
        raise RuntimeError("out of memory in /home/ada/x.py")

    monkeypatch.setattr(scoring.Scorer, "score", crash)
    assert main(["doctor", "--report"]) == 1
    content = json.loads(short_report.read_text())
    assert content["error"] == "RuntimeError: out of memory in ~/x.py"
    assert content["checks"][0]["passed"]


@pytest.mark.needs_c_compiler
def test_a_file_is_replaced_only_when_asked(short_report, monkeypatch, capsys):
    monkeypatch.setattr(report.Report, "measure", lambda _: short_report.write_text("mine"))
    for _ in ("it appears during the run", "it is there from the start"):
        assert main(["doctor", "--report"]) == 2
        out, err = capsys.readouterr()
        assert "--overwrite" in err
        assert short_report.read_text() == "mine"
    assert out == ""
    assert main(["doctor", "--report", "--overwrite"]) == 0
    assert json.loads(short_report.read_text())["report_format"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--report no/such/folder.json", "cannot be written"),
        ("--report . --overwrite", "cannot be written"),
        ("--report --device abacus", "cannot be used"),
        ("--overwrite", "need --report"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, short_report, capsys):
    assert main(["doctor", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert out == "" and message in err


@pytest.mark.parametrize(
    ("home", "text", "shared"),
    [
        ("/data/al", "no /data/al/bin/cc in /data/alps", "no ~/bin/cc in /data/alps"),
        ("/", "/tmp/torchinductor_al/a.cpp: Install it", "/tmp/torchinductor_USER/a.cpp: Install it"),
        ("/root", "/home/bob/cc and /Users/eve/cc", "~/cc and ~/cc"),
        (r"D:\People\Al Smith", r"'d:\\people\\Al Smith\\cl.exe', D:/People/Al Smith/x", r"'~\\cl.exe', ~/x"),
        (r"C:\Users\Al Smith", r"C:\Users\ALSMIT~1\Temp", r"~\Temp"),
        ("/home/al", "/mnt/c/Users/Bo van Dyk/cl.exe", "/mnt/c~/cl.exe"),
    ],
)
def test_homes_and_user_names_are_taken_out(home, text, shared, monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda _: home)
    monkeypatch.setattr(getpass, "getuser", lambda: "al")
    assert anonymous(text) == shared
