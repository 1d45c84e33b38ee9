"""The benchmark's bookkeeping. No test here looks at a speed."""

import json

import pytest
import torch
from PIL import Image

from stepforge.bench import cases, meters
from stepforge.cli import main


def test_workloads_have_the_published_sizes():
    sizes = {
        name: (len(shapes), round(sum(torch.Size(s).numel() for s in shapes) / 1e6))
        for name, shapes in cases.workloads().items()
    }
    assert sizes["sdxl-lora-r16"] == (1444, 43)
    assert sizes["sd15-down-full"] == (252, 252)


def test_the_memory_meter_sees_a_peak_that_is_freed_again():
    def action():
        first = torch.ones(1000)
        del first
        torch.ones(500)

    assert meters.peak_bytes(action, torch.device("cpu")) == pytest.approx(4000, abs=64)


def test_a_run_gives_a_table_json_and_a_chart(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cases, "workloads", lambda: {"tiny": [(64, 64), (64, 64), (64,)]})
    contenders = "stepforge-compiled,stepforge-eager,adv_optm-eager,torch-fused,copy"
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
                contenders,
                "--steps",
                "1",
                *outputs,
            ]
        )
        == 0
    )
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [each["contender"] for each in results if each["case"] == "adamw"] == contenders.split(",")
    assert "torch-fused" not in [each["contender"] for each in results if each["case"] != "adamw"]
    assert [each["graphs"] for each in results[:2]] == [1, 0]
    assert results[0]["state_bytes_per_parameter"] == pytest.approx(4, abs=0.01)
    assert "| x adv_optm |" in capsys.readouterr().out
    assert Image.open(tmp_path / "b.png").width > 400
