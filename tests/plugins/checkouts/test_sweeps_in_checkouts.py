"""A sweep in the real sd-scripts and in the real OneTrainer finds its rate. They are found as in their other tests."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kohya_overfit
import pytest
from safetensors.torch import load_file
from test_kohya_checkouts import launched

from real_onetrainer import ON_A_CPU
from stepforge import load_preset
from stepforge.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="the launcher forks")]


@pytest.fixture
def finds_its_rate(tmp_path, monkeypatch, capsys):
    """The config's rate is too low, and its own outputs would go to `mine`."""

    def sweep(config, folder, variable):
        monkeypatch.chdir(tmp_path)
        for name, value in dict(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1").items():
            monkeypatch.setenv(name, value)
        text, first = config.read_text(), load_preset(config).learning_rate
        flags = ["--python", os.environ.get(f"{variable}_PYTHON", sys.executable), "--factor", "10", "--checks", "8"]
        status, said = main(["sweep", str(config), "--trainer", str(folder), *flags]), capsys.readouterr()
        print(said.err, said.out)
        assert (status, config.read_text(), Path("mine").exists()) == (0, text, False)
        trials = json.loads(Path("runs/run-001/compare.json").read_text())
        losses = {each["rate"]: sum(each["best_losses"]) or float("inf") for each in trials}
        best = min(trials, key=lambda each: losses[each["rate"]])
        assert first < best["rate"] < max(losses)
        assert min(best["held_out_losses"]) < 0.98 * best["first_loss"]
        assert len({each["first_loss"] for each in trials}) == 1
        assert all(
            each["steps"] == best["steps"][: len(each["steps"])] for each in trials if each["steps"] < best["steps"]
        )
        assert any("lora_up" in name for name in load_file(re.search("The best model is (.*)", said.out)[1]))
        assert main(shlex.split(said.out.splitlines()[-1])[3:]) == 0
        assert load_preset(config).learning_rate == best["rate"]

    return sweep


def test_sd_scripts(tmp_path, finds_its_rate):
    with launched("sd-scripts", tmp_path):
        keys = kohya_overfit.write(tmp_path) | dict(learning_rate=1e-3, max_train_steps=24, output_dir="mine")
    keys |= dict(save_every_n_steps=1, save_state=True, logging_dir="mine/logs", resume="mine/state")
    config = tmp_path / "config.toml"
    config.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    # The scripts know only the full size of a U-Net, so a copy of them gets the tiny one's.
    folder = shutil.copytree(os.environ["STEPFORGE_SD_SCRIPTS"], tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    unet = folder / "library/original_unet.py"
    unet.write_bytes(unet.read_bytes().replace(b"= (320, 640, 1280, 1280)", b"= (32, 32, 64, 64)"))
    finds_its_rate(config, folder, "STEPFORGE_SD_SCRIPTS")


def test_onetrainer(tmp_path, finds_its_rate):
    if not (checkout := os.environ.get("STEPFORGE_ONETRAINER")):
        pytest.skip("STEPFORGE_ONETRAINER names no checkout")
    python = os.environ.get("STEPFORGE_ONETRAINER_PYTHON", sys.executable)
    maker = Path(__file__).parents[1] / "onetrainer/inside_best.py"
    subprocess.run([python, "-B", maker, "images", tmp_path], cwd=checkout, check=True)
    concepts = [
        dict(path=str(tmp_path / "train"), balancing=48),
        dict(path=str(tmp_path / "held-out"), type="VALIDATION"),
    ]
    mine = {key: str(tmp_path / "mine" / key) for key in ("workspace_dir", "cache_dir", "output_model_destination")}
    job = {
        "__version": 11,
        **ON_A_CPU,
        **mine,
        **dict(training_method="LORA", lora_rank=8, lora_alpha=8, layer_filter="conv_in,conv_out,conv1,conv2"),
        **dict(base_model_name=str(tmp_path / "model"), output_model_format="KOHYA_LORA", continue_last_backup=True),
        **dict(epochs=1, batch_size=2, learning_rate=2e-3, learning_rate_warmup_steps=0),
        **dict(optimizer={"optimizer": "ADAMW"}, text_encoder={"train": False}, unet={"gradient_checkpointing": False}),
        "concepts": [{"__version": 2, **each} for each in concepts],
    }
    (config := tmp_path / "config.json").write_text(json.dumps(job))
    finds_its_rate(config, checkout, "STEPFORGE_ONETRAINER")
    cached = [path.stat().st_mtime for path in Path("runs/run-001/cache").rglob("*.pt")]
    second = sorted(path.stat().st_mtime for path in Path("runs/run-001").glob("*/config.json"))[1]
    assert cached and max(cached) < second
