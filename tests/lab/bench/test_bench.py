"""The benchmark's bookkeeping. No test here looks at a speed."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from PIL import Image

from stepforge.cli import main
from stepforge.lab.bench import accuracy, cases, cold, contenders, meters, race, scoring
from stepforge.lab.bench.targets import TARGETS

CPU = torch.device("cpu")
TINY = [(64, 64), (64, 64), (64,)]
TINY_LORA = [(16, 256), (256, 16)]


@pytest.fixture
def tiny_workloads(monkeypatch):
    shrunk = {name: TINY_LORA if "lora" in name else TINY for name in cases.workloads()}
    monkeypatch.setattr(cases, "workloads", lambda: shrunk)


def test_workloads_have_the_published_sizes():
    sizes = {
        name: (len(shapes), round(sum(torch.Size(s).numel() for s in shapes) / 1e6))
        for name, shapes in cases.workloads().items()
    }
    assert sizes["sdxl-lora-r16"] == (1444, 43)
    assert sizes["sd15-down-full"] == (252, 252)
    assert cases.workloads()["tiny-tensors"] == [(8,)] * 1444


def test_the_memory_meter_sees_a_peak_that_is_freed_again():
    def action():
        first = torch.ones(1000)
        del first
        torch.ones(500)

    assert meters.peak_bytes(action, torch.device("cpu")) == pytest.approx(4000, abs=64)


@pytest.mark.needs_c_compiler
@pytest.mark.slow
def test_a_run_gives_a_table_json_and_a_chart(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cases, "workloads", lambda: {"tiny": TINY})
    names = "stepforge-compiled,stepforge-eager,adv_optm-eager,torch-fused,copy"
    outputs = ["--json", str(tmp_path / "b.json"), "--chart", str(tmp_path / "b.png")]
    assert (
        main(
            [
                "bench",
                "--workloads",
                "tiny",
                "--cases",
                "adamw,step-parameter",
                "--contenders",
                names,
                "--steps",
                "1",
                *outputs,
            ]
        )
        == 0
    )
    content = json.loads((tmp_path / "b.json").read_text())
    results = content["results"]
    assert set(content) >= {"machine", "steps", "results", "studies"}  # the keys that have been released
    assert set(results[0]) >= {
        *("workload", "case", "contender", "median_ms", "graphs", "cold_compile_s", "warm_compile_s"),
        *("state_bytes_per_parameter", "extra_memory_mb", "failure"),
    }
    assert [each["contender"] for each in results] == names.split(",") * 2
    assert all(each["median_ms"] and not each["failure"] for each in results)
    assert [each["backend"] for each in results[:5]] == ["generated", "eager", None, None, None]
    assert [each["graphs"] for each in results[:2]] == [1, 0]
    assert results[0]["state_bytes_per_parameter"] == pytest.approx(4, abs=0.01)
    assert "| time / torch fused | x adv_optm |" in capsys.readouterr().out
    assert Image.open(tmp_path / "b.png").width > 400


@pytest.mark.needs_c_compiler
@pytest.mark.slow
def test_every_target_is_measured_and_judged(tiny_workloads, tmp_path, capsys):
    assert main(["bench", "--targets", "--steps", "1", "--device", "cpu", "--json", str(tmp_path / "b.json")]) == 0
    content = json.loads((tmp_path / "b.json").read_text())
    rows = {each["row"]: each for each in content["targets"]}
    assert (list(rows), content["results"]) == (list(TARGETS), [])
    assert rows.pop("offload-copies")["why"] == "Only a card's state can be offloaded."
    for name, row in rows.items():
        assert row["backend"] == "generated"
        assert row["verdict"] == ("met" if row["measured"] <= TARGETS[name].at_most else "missed")
        if TARGETS[name].measure == "ratio":
            assert row["measured"] == pytest.approx(row["ms"] / row["peer_ms"])
            assert row["copy_ms"] is not None
    assert [rows[name]["unit"] for name in ("int8", "adafactor")] == ["x torch-fused", "x transformers"]
    assert (rows["launches"]["unit"], rows["launches"]["verdict"]) == ("sweeps", "met")
    assert rows["launches"]["measured"] > 0
    assert rows["host-hooks"]["measured"] == pytest.approx(rows["host-hooks"]["ms"] / rows["host-hooks"]["peer_ms"])
    assert "| at most |" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("row", ["launches-int8", "launches-adafactor"])
def test_a_loras_step_takes_few_launches_on_a_card(row):
    score = scoring.Scorer(CPU, 1).score(row)
    assert 0 < score.measured <= TARGETS[row].at_most


def test_the_copy_meter_counts_copies_in_host_memory():
    first, second = torch.ones(3), torch.zeros(3)
    assert meters.host_copies(lambda: (second.copy_(first), first.copy_(second), first + second)) == 2


@pytest.mark.needs_c_compiler
def test_contenders_take_turns_and_the_medians_are_compared(tiny_workloads, monkeypatch):
    turns, clock = [], iter([3, 2, 1, 90, 2, 1, 3, 50, 1] * 2)
    monkeypatch.setattr(meters, "seconds", lambda step, _: turns.append(step.__self__.name) or next(clock))
    score = scoring.Scorer(CPU, 3).score("adamw-sdxl")
    assert turns == ["stepforge-compiled", "torch-fused", "copy"] * 3
    assert (score.measured, score.copy_ms, score.verdict) == (1.5, 1000, "missed")
    monkeypatch.setitem(TARGETS, "adamw-sdxl", replace(TARGETS["adamw-sdxl"], at_most=1.5))
    assert scoring.Scorer(CPU, 3).score("adamw-sdxl").verdict == "met"


def test_rows_can_be_picked_and_a_missing_peer_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["bench", "--targets", "adafactor"]) == 0
    out = capsys.readouterr().out
    assert "skipped" in out and "pip install transformers" in out and "adamw" not in out
    assert main(["bench", "--targets", "adafacter"]) == 2
    assert "'adafactor'" in capsys.readouterr().err


@pytest.mark.needs_c_compiler
@pytest.mark.parametrize(("row", "backend"), [("adamw-sdxl", "eager"), ("launches", "eager"), ("launches", "inductor")])
def test_a_fallback_earns_no_verdict(row, backend, tiny_workloads, monkeypatch):
    monkeypatch.setattr(contenders.Contender, "backend", property(lambda self: self.name in cases.OURS and backend))
    score = scoring.Scorer(CPU, 1).score(row)
    assert (score.measured, score.verdict) == (None, "skipped")
    assert "stepforge doctor" in score.why


@pytest.mark.needs_c_compiler
@pytest.mark.slow
def test_a_first_step_builds_its_kernels_in_the_cache_it_is_given(tmp_path, monkeypatch):
    usual, own = tmp_path / "usual", tmp_path / "own"
    own.mkdir()
    monkeypatch.setenv("STEPFORGE_CACHE_DIR", str(usual))
    first = cold.first_steps(TINY, "adamw", cases.OURS_COMPILED, CPU, 1, str(own))
    assert (len(first.seconds), first.backend) == (1, "generated")
    assert any(path.is_file() for path in own.rglob("*"))
    assert not usual.exists()


@pytest.mark.slow
def test_compile_times_are_the_warm_ups_excess_and_a_failure_is_kept(monkeypatch):
    result = race.Result("tiny", "no-such-case", cases.OURS_COMPILED)
    cold.time_compiles(result, TINY, CPU)
    assert result.failure == "timing its compile failed: KeyError: 'no-such-case'"
    runs = iter([[9, 2, 1, 1], [3, 1, 1, 1]])
    monkeypatch.setattr(cold, "first_steps", lambda *_: cold.FirstSteps(next(runs), "generated"))
    cold.time_compiles(result, TINY, CPU)
    assert (result.cold_compile_s, result.warm_compile_s) == (9, 2)


def test_the_inductor_contender_picks_its_back_end():
    params = [torch.nn.Parameter(torch.ones(4))]
    (group,) = contenders.build_optimizer(cases.OURS_INDUCTOR, cases.CASES["adamw"], params).param_groups
    assert (group["compiled_optimizer"], group["compile_backend"]) == (True, "inductor")


def test_the_copy_moves_a_steps_bytes_through_a_bounded_buffer(monkeypatch):
    monkeypatch.setattr(contenders, "_COPY_BUFFER_BYTES", 1000)
    copy = contenders.Copy(contenders.Tensors([(1000,)], cases.CASES["adamw"], CPU), state_bytes=4000)
    moved = []
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: moved.append(target.nbytes + source.nbytes))
    copy.step()
    assert (sum(moved), max(moved)) == (3 * 2000 + 2 * 4000, 2000)


@pytest.mark.parametrize("has_peer", [False, True])
def test_the_accuracy_study_has_a_row_for_each_rule_and_job(has_peer, monkeypatch, tmp_path):
    if has_peer:
        pytest.importorskip("bitsandbytes")
    else:
        monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(accuracy, "_STEPS", 4)
    assert main(["bench", "--studies", "8bit-accuracy", "--device", "cpu", "--json", str(tmp_path / "b.json")]) == 0
    rows = json.loads((tmp_path / "b.json").read_text())["studies"]["8bit-accuracy"]
    assert len(rows) == len(accuracy.RULES) * len(accuracy.JOBS)
    assert 0 < rows[0]["stepforge %"] < 5
    assert rows[0]["stepforge bytes"] == pytest.approx(2.04, abs=0.01)
    assert ("bitsandbytes %" in rows[0]) == has_peer
