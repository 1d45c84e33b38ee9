"""An edit keeps a file valid in its own syntax, layout and encoding."""

import ast
import os
import subprocess

import pytest
import yaml

from stepforge import OptimizerConfig, export_kohya, load_preset
from stepforge.presets.export import export
from support import quietly
from trainer_files import sample, saved_as, written


@pytest.mark.skipif(os.name == "nt", reason="it needs sh")
def test_the_shell_passes_an_edited_scripts_flags_on(tmp_path):
    path = sample("run.sh", tmp_path)
    export_kohya(OptimizerConfig("MARS", mars_type="lion", beta1=0.5, learning_rate=1e-3), path)
    script = 'accelerate() { printf "%s\\n" "$@"; }\n' + path.read_text()
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, cwd=tmp_path).stdout.splitlines()
    arguments = words[words.index("--optimizer_args") + 1 : words.index("--network_train_unet_only")]
    assert {"--optimizer_type=stepforge.MARS", "--unet_lr=0.001", "it; is | fine"} <= {*words}
    assert {key: ast.literal_eval(value) for key, value in (word.split("=") for word in arguments)} == {
        "betas": (0.5, 0.99),
        "mars_type": "lion",
    }


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "optimizer_params:",
        "optimizer_params: {}",
        "optimizer_params: {amsgrad: true}  # a",
        "optimizer_params:\n        betas:\n        - 0.1\n        - 0.2  # b",
    ],
)
def test_yaml_is_edited_in_any_layout(arguments, tmp_path):
    path = written(
        f"config:\n  process:\n  - train:\n      {arguments}\n      steps: 5\n    name: |\n      text", tmp_path
    )
    export(OptimizerConfig("ADAMW", beta1=0.5, beta2=0.6, learning_rate=1e-5), path)
    process = yaml.safe_load(path.read_text())["config"]["process"][0]
    assert (process["train"]["optimizer_params"]["betas"], process["train"]["lr"]) == ([0.5, 0.6], 1e-5)
    export(OptimizerConfig("ADAFACTOR"), path)
    process = yaml.safe_load(path.read_text())["config"]["process"][0]
    assert process == {"train": {"steps": 5, "lr": 1e-5, "optimizer": "adafactor"}, "name": "text"}


@pytest.mark.parametrize("name", ["gui.json", "sd-scripts.toml", "run.bat", "ai-toolkit.yaml"])
def test_another_encodings_bytes_survive_a_switch(name, tmp_path):
    path, _ = saved_as(name, "cp1252", "\r\n", tmp_path)
    quietly(export, OptimizerConfig("LION", weight_decay=0.5), path)
    assert b"keep-m\xe9" in path.read_bytes() and load_preset(path).weight_decay == 0.5
