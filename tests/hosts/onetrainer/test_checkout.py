"""The real OneTrainer, on the CPU, in a copy of the checkout that STEPFORGE_ONETRAINER names.

STEPFORGE_ONETRAINER_PYTHON is its environment's Python, with stepforge installed. The plugin is left disabled.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from screen import virtual_screen
from stepforge import OptimizerConfig, export_onetrainer, load_checkpoint, load_preset, registry
from stepforge.hosts.onetrainer.keys import ADDED, BLANKS, STOCK, stock_settings, their_name
from support import quietly

CHECKOUT = os.environ.get("STEPFORGE_ONETRAINER")
PYTHON = os.environ.get("STEPFORGE_ONETRAINER_PYTHON", sys.executable)
INSIDE = Path(__file__).with_name("inside.py")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHECKOUT, reason="STEPFORGE_ONETRAINER names no checkout")]


class Host:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "OneTrainer"
        shutil.copytree(CHECKOUT, self.root, ignore=shutil.ignore_patterns(".git", "venv", "workspace*", "models"))

    def python(self, *arguments):
        environment = {**os.environ, "QT_QPA_PLATFORM": "offscreen"}
        done = subprocess.run([PYTHON, *arguments], cwd=self.root, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-4000:]
        return done.stdout + done.stderr

    def switch(self, action):
        self.python("-m", "stepforge", "onetrainer", action)

    def train(self, run, optimizer, **settings):
        """Returns the log and the last backup's optimizer."""
        path, workspace = self.folder / f"{run}.json", self.folder / run
        job = dict(
            training_method="LORA",
            base_model_name=str(self.folder / "model"),
            workspace_dir=str(workspace),
            cache_dir=str(workspace / "cache"),
            output_model_destination=str(workspace / "result.safetensors"),
            output_model_format="KOHYA_LORA",
            concepts=[{"__version": 2, "path": str(self.folder / "images")}],
            samples=[],
            tensorboard=False,
            offline_mode=True,
            train_device="cpu",
            train_dtype="FLOAT_32",
            resolution="64",
            aspect_ratio_bucketing=False,
            sample_after_unit="NEVER",
            backup_before_save=True,
            continue_last_backup=True,
            learning_rate_warmup_steps=0.5,
            epochs=1,
        )
        path.write_text(json.dumps({"__version": 11, **job, **settings}))
        quietly(export_onetrainer, optimizer, path)
        log = self.python("scripts/train.py", "--config-path", path)
        return log, load_checkpoint(max(workspace.glob("backup/*/optimizer/optimizer.pt")))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("onetrainer"))
    host.python(INSIDE, "model", host.folder)
    yield host
    host.switch("disable")


def steps_of(backup):
    return {int(state["step"]) for state in backup["state"].values()}


def test_our_tables_are_its_own(host):
    host.switch("disable")
    host.python(INSIDE, "tables", host.folder)
    blanks, windows = json.loads((host.folder / "tables.json").read_text())
    assert blanks == {**BLANKS, "__version": 0, "optimizer": "ADAMW", "muon_adam_config": {}}
    assert {*windows, *ADDED} == {*STOCK, *ADDED}
    for name, window in windows.items():
        entry = registry.get(name)
        ours = {their_name(entry, key): entry.defaults[key] for key in stock_settings(entry)}
        idle = {"muon_adam_config", *entry.backend_keys, *(["fused_back_pass"] if name == "ADAGRAD_8BIT" else [])}
        assert {key: value or 0 for key, value in window.items() if key not in idle} == {
            key: value or 0 for key, value in ours.items() if key not in idle
        }, name


def test_its_presets_run_as_we_read_them_and_the_plugin_changes_none(host):
    loaded = []
    for action in ("disable", "enable"):
        host.switch(action)
        host.python(INSIDE, "presets", host.folder)
        loaded.append(json.loads((host.folder / "presets.json").read_text()))
    assert len(loaded[0]) >= 60
    for name, stock in loaded[0].items():
        for way in ("command line", "window"):
            assert {key: loaded[1][name][way][key] for key in stock[way]} == stock[way], (name, way)
        config = quietly(load_preset, host.root / name)
        settings, window = config.settings(), stock["window"]
        assert (config.optimizer, config.learning_rate) == (window["optimizer"], stock["rate"]), name
        for key in stock_settings(config.entry):
            assert window[key] is None or settings[key] == window[key], (name, key)


def test_a_lora_continues_from_a_stock_backup_with_edits(host):
    host.switch("disable")
    log, backup = host.train("lora", OptimizerConfig("ADAMW_ADV"))
    assert "built by stepforge" not in log
    assert steps_of(backup) == {4} and "stepforge_format" not in backup["param_groups"][0]
    host.switch("enable")
    edited = OptimizerConfig("ADAMW_ADV", beta1=0.5, kourkoutas_beta=True, state_precision="int8_sr", compile=True)
    log, backup = host.train("lora", edited, epochs=2)
    assert log.count("ADAMW_ADV was built by stepforge, compiled") == 1 and "(0.9, 0.99) -> (0.5, 0.99)" in log
    assert "eagerly" not in log
    group = backup["param_groups"][0]
    assert (steps_of(backup), group["betas"], group["k_warmup_steps"]) == ({8}, (0.5, 0.99), 4)
    assert any("exp_avg_ratio_count" in state for state in backup["state"].values())


@pytest.mark.parametrize(
    ("optimizer", "job"),
    [
        (
            OptimizerConfig("MUON_ADV", MuonWithAuxAdam=False, fused_back_pass=True),
            dict(training_method="FINE_TUNE", output_model_format="DIFFUSERS"),
        ),
        (OptimizerConfig("LION_PRODIGY_ADV", fused_back_pass=True), {}),
    ],
    ids=["fused fine-tune", "added entry"],
)
def test_it_trains_backs_up_and_resumes(host, optimizer, job):
    host.switch("enable")
    for epochs in (1, 2):
        log, backup = host.train(optimizer.optimizer, optimizer, epochs=epochs, **job)
        assert f"{optimizer.optimizer} was built by stepforge" in log and "afresh" not in log
        assert steps_of(backup) == {4 * epochs}


def test_a_spawned_rank_has_the_plugin(host):
    host.switch("enable")
    host.python(INSIDE, "spawn", host.folder)


@pytest.mark.parametrize("toolkit", ["ctk", "qt"])
def test_its_window_shows_loads_and_saves_our_settings(host, toolkit):
    host.switch("enable")
    last_used = {"__version": 11, "optimizer": {"optimizer": "SOAP", "shampoo_beta": 0.5}}
    (host.root / "training_presets/#.json").write_text(json.dumps(last_used))
    with virtual_screen():
        host.python(INSIDE, toolkit, host.folder)
    saved = quietly(load_preset, host.folder / "saved.json")
    assert (saved.optimizer, saved.state_precision, saved.beta2_min, saved.grams_moment) == (
        "ADAMW_ADV",
        "int8_sr",
        0.8,
        True,
    )
    assert json.loads((host.folder / "saved.json").read_text())["optimizer_defaults"]["SOAP"]["shampoo_beta"] == 0.5
