"""Findings reach the log and the listeners while a run trains."""

import logging
import sys
from pathlib import Path

import pytest
import torch

from stepforge import AdamW
from stepforge.diagnostics import live
from stepforge.diagnostics.report import report_of
from support import assert_same, make_params, run, set_grads, through_file

ON = dict(diagnostics=True, diagnostics_every=10, compiled_optimizer=False)


@pytest.fixture(autouse=True)
def reports(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    caplog.set_level(logging.INFO, "stepforge")
    heard = []
    monkeypatch.setattr(live, "listeners", [heard.append])
    return heard


def matrix(dtype=torch.float32):
    return make_params([(64, 48)], dtype)


def test_a_finding_is_logged_once_with_its_cure_and_agrees_with_the_file(reports, caplog):
    run(AdamW(params := matrix(), lr=1e-8, **ON), params, 130)
    final = report_of(Path())
    (finding,) = final.findings
    assert caplog.text.count(finding.title) == caplog.text.count(f"Setting: {finding.overrides[0]}") == 1
    assert (reports[-1].summary, reports[-1].file) == (final.summary, final.file.absolute())
    assert [each.kind for each in reports[-1].findings] == ["rate-low"]
    assert not any(each.findings for each in reports[:10])  # up to step 90


@pytest.mark.filterwarnings("ignore::stepforge.errors.StepforgeWarning")
def test_a_warm_up_gives_no_finding_that_its_end_takes_back(reports):
    """Its first steps are too short for bf16, and too short to learn."""
    optimizer = AdamW(params := matrix(torch.bfloat16), lr=3e-3, stochastic_rounding=False, **ON)
    for step in range(330):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (step + 1) / 200) ** 4
        set_grads(params, step)
        optimizer.step()
    assert not any(each.findings for each in reports)
    assert ("still rising" in reports[5].remarks[0], reports[-1].remarks) == (True, [])


def test_a_resumed_run_is_judged_after_it_has_settled_again(reports):
    first = AdamW(params := matrix(), lr=1e-8, compiled_optimizer=False)
    run(first, params, 150)
    second = AdamW(params, lr=1e-8, **ON)
    second.load_state_dict(through_file(first.state_dict()))
    run(second, params, 120, start=150)
    assert not any(each.findings for each in reports[:9])
    assert [each.kind for each in reports[-1].findings] == ["rate-low"]


def test_a_listener_that_fails_stops_neither_the_run_nor_the_others(reports, caplog):
    live.listeners.insert(0, lambda _: 1 / 0)
    plain, params = matrix(), matrix()
    assert_same(run(AdamW(params, **ON), params, 20), run(AdamW(plain, compiled_optimizer=False), plain, 20))
    assert (len(reports), caplog.text.count("could not be shown")) == (3, 1)


def test_a_long_run_keeps_few_records_and_remembers_a_rare_gradient(reports):
    watch, layer = live.Watch(Path("d.jsonl")), dict(shape=[64, 48], dtype="float32", group=0, is_stochastic=False)
    layers = [{"name": name, "is_adapter": False, **layer} for name in ("rare", "idle")]
    watch.add({"part": 0, "algorithm": "AdamW", "groups": [""], "layers": layers})
    for step in (1, *range(50, 100_001, 50)):
        figures = dict(grad=[step == 50, 0], weight=[0.1] * 2, update=[1e-4] * 2, lost=[0] * 2)
        watch.add(dict(part=0, step=step, groups=[{"lr": 1e-3}], skipped=[], unreached=[], **figures))
        watch.publish()
    (idle,) = reports[-1].findings[0].layers
    assert (idle.name, len(idle.grad), min(idle.grad), max(idle.grad)) == ("idle", 10, 1, 100_000)
