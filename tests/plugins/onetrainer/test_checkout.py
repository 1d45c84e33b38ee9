"""The real OneTrainer, on the CPU, in a copy of the checkout that STEPFORGE_ONETRAINER names.

STEPFORGE_ONETRAINER_PYTHON is its environment's Python, with stepforge installed. The plugin is left disabled.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from real_onetrainer import ON_A_CPU
from screen import virtual_screen
from stepforge import OptimizerConfig, export_onetrainer, load_checkpoint, load_preset, registry
from stepforge.diagnostics.history import read_history
from stepforge.options.auxiliary import nested
from stepforge.trainer_files.onetrainer.keys import ADDED, BLANKS, OTHER_DEFAULTS, STOCK, stock_settings, their_name
from support import flat, gap, quietly

CHECKOUT = os.environ.get("STEPFORGE_ONETRAINER")
PYTHON = os.environ.get("STEPFORGE_ONETRAINER_PYTHON", sys.executable)
INSIDE, STEPS, WINDOW, MAIN_WINDOW, MEMORY = (
    Path(__file__).with_name(f"inside{part}.py") for part in ("", "_steps", "_window", "_main_window", "_memory")
)
_SOURCE = Path(CHECKOUT, "modules/util/config/TrainConfig.py").read_text(encoding="utf-8") if CHECKOUT else ""
VERSION = max(map(int, re.findall(r"config_version=(\d+)", _SOURCE)), default=0)
IS_NEWER = "factored_2nd" in _SOURCE  # it has moved to adv_optm 2.5
of_this_age = pytest.mark.skipif(VERSION < 11, reason="the checkout is from before the Qt UI and config version 11")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHECKOUT, reason="STEPFORGE_ONETRAINER names no checkout")]


class Checkout:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "OneTrainer"
        shutil.copytree(CHECKOUT, self.root, ignore=shutil.ignore_patterns(".git", "venv", "workspace*", "models"))

    def python(self, *arguments):
        environment = {**os.environ, "QT_QPA_PLATFORM": "offscreen"}
        done = subprocess.run([PYTHON, *arguments], cwd=self.root, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-4000:]
        return done.stdout + done.stderr

    def switch(self, action, *more):
        if action == "enable" and not more:  # as the command does, without its checks
            imports = "from stepforge.trainer_files import hook_file, trainers"
            return self.python("-c", f"{imports}; hook_file.attach(trainers.ONETRAINER)")
        return self.python("-m", "stepforge", "onetrainer", action, *more)

    def report(self, script, *arguments):
        self.python(script, *arguments, self.folder / "report.json")
        return json.loads((self.folder / "report.json").read_text())

    def job(self, run, **settings):
        workspace = self.folder / run
        job = dict(
            training_method="LORA",
            base_model_name=str(self.folder / "model"),
            workspace_dir=str(workspace),
            cache_dir=str(workspace / "cache"),
            output_model_destination=str(workspace / "result.safetensors"),
            output_model_format="KOHYA_LORA" if VERSION >= 11 else "SAFETENSORS",
            concepts=[{"__version": 2, "path": str(self.folder / "images")}],
            **ON_A_CPU,
            backup_before_save=True,
            continue_last_backup=True,
            learning_rate_warmup_steps=0.5,
            epochs=1,
        )
        return {"__version": VERSION, **job, **settings}

    def train(self, run, optimizer, **settings):
        """Returns the log and the last backup's optimizer."""
        path, workspace = self.folder / f"{run}.json", self.folder / run
        block = {"optimizer": optimizer} if isinstance(optimizer, dict) else {}
        path.write_text(json.dumps(self.job(run, **settings, **block)))
        if not block:
            quietly(export_onetrainer, optimizer, path)
        needs_kernel = "8BIT" in str(optimizer)
        log = self.python(*((INSIDE, "train") if needs_kernel else ("scripts/train.py", "--config-path")), path)
        return log, load_checkpoint(max(workspace.glob("backup/*/optimizer/optimizer.pt")))


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    trainer = Checkout(tmp_path_factory.mktemp("onetrainer"))
    trainer.python(INSIDE, "model", trainer.folder)
    yield trainer
    trainer.switch("disable")


def steps_of(backup):
    return {int(state["step"]) for state in backup["state"].values()}


@pytest.mark.skipif(IS_NEWER, reason="the tables are those of adv_optm 2.2.3")
def test_our_tables_are_its_own(trainer):
    trainer.switch("disable")
    trainer.python(INSIDE, "tables", trainer.folder)
    blanks, windows = json.loads((trainer.folder / "tables.json").read_text())
    assert blanks == {**BLANKS, "__version": 0, "optimizer": "ADAMW", "muon_adam_config": {}}
    assert {*windows, *ADDED} == {*STOCK, *ADDED}
    for name, window in windows.items():
        entry = registry.get(name)
        ours = {their_name(entry, key): nested(entry.defaults)[key] for key in stock_settings(entry)}
        ours |= OTHER_DEFAULTS.get(name, {})
        idle = {"muon_adam_config", *entry.backend_keys, *(["fused_back_pass"] if name == "ADAGRAD_8BIT" else [])}
        assert {key: value or 0 for key, value in window.items() if key not in idle} == {
            key: value or 0 for key, value in ours.items() if key not in idle
        }, name


@of_this_age
def test_its_presets_run_as_we_read_them_and_the_plugin_changes_none(trainer):
    loaded = []
    for action in ("disable", "enable"):
        trainer.switch(action)
        trainer.python(INSIDE, "presets", trainer.folder)
        loaded.append(json.loads((trainer.folder / "presets.json").read_text()))
    assert len(loaded[0]) >= 60
    for name, stock in loaded[0].items():
        for way in ("command line", "window"):
            assert {key: loaded[1][name][way][key] for key in stock[way]} == stock[way], (name, way)
        config = quietly(load_preset, trainer.root / name)
        settings, window = config.settings(), stock["window"]
        assert (config.optimizer, config.learning_rate) == (window["optimizer"], stock["rate"]), name
        for key in stock_settings(config.entry):
            assert window[key] is None or settings[key] == window[key], (name, key)


@pytest.mark.skipif(IS_NEWER, reason="its backups are those of adv_optm 2.5")
def test_a_lora_continues_from_a_stock_backup_with_edits(trainer):
    trainer.switch("disable")
    log, backup = trainer.train("lora", OptimizerConfig("ADAMW_ADV"))
    assert "built by stepforge" not in log
    assert steps_of(backup) == {4} and "stepforge_format" not in backup["param_groups"][0]
    trainer.switch("enable")
    edited = OptimizerConfig("ADAMW_ADV", beta1=0.5, kourkoutas_beta=True, state_precision="int8_sr", compile=True)
    log, backup = trainer.train("lora", edited, epochs=2)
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
        (OptimizerConfig("POLORA", fused_back_pass=True), dict(lora_decompose=True)),
    ],
    ids=["fused fine-tune", "added entry", "pairs"],
)
def test_it_trains_backs_up_and_resumes(trainer, optimizer, job):
    trainer.switch("enable")
    for epochs in (1, 2):
        log, backup = trainer.train(optimizer.optimizer, optimizer, epochs=epochs, **job)
        assert f"{optimizer.optimizer} was built by stepforge" in log and "afresh" not in log
        assert steps_of(backup) == {4 * epochs} and "cannot read" not in log


def test_a_spawned_rank_has_the_plugin(trainer):
    status = trainer.switch("enable", "--all")
    assert "FAIL" not in status and "loads in a new process" in status and "Settings:" not in status
    trainer.python(INSIDE, "spawn", trainer.folder)


@of_this_age
def test_every_preset_builds_on_our_core_and_follows_its_own(trainer):
    trainer.switch("enable", "--all")
    found = trainer.report(STEPS, "presets")
    assert len(found) >= 2 * 60
    # At a rate of 3e-6, torch's factor of decay is half a unit in fp32's last place. In fp64 only the rule is left.
    for dtype, most in (("fp32", 1e-2), ("fp64", 1e-6)):
        assert {name: gaps for name, gaps in found.items() if not max(gaps[dtype].values()) < most} == {}


# The corrections and limits that docs/compatibility.md lists.
DIFFERENT = {"PRODIGY eps"} | (
    {"ADOPT_ADV nesterov", "PRODIGY_ADV nesterov", "PRODIGY_ADV nnmf_factor"}
    if IS_NEWER
    else {"ADAMW_ADV weight_decay", *(f"{name}_ADV kourkoutas_beta" for name in ("ADAMW", "ADOPT", "PRODIGY"))}
    | {f"{name}_ADV {key}" for name in ("MUON", "ADAMUON") for key in ("accelerated_ns", "nnmf_factor")}
)
CANNOT_RUN_THERE = {"SCHEDULE_FREE_SGD blank", "ADOPT_ADV use_atan2", "PRODIGY_ADV scaled_wd"}


def bound(case):
    if "LION_8BIT" in case:  # a code that rounds the other way flips a sign
        return 0.15
    if case == "AdEMAMix optim_bits" or ("8BIT" in case and not case.startswith("ADAM_")):
        return 0.1
    if case == "ADAMUON_ADV rms_rescaling":  # steps shrink, so 12 steps' bf16 rounding is set against 6 short ones
        return 0.05
    return 0.03 if "MUON" in case else 0.01 if "PLUS" in case else 1e-3


def test_each_setting_means_what_it_does_there_and_backups_go_both_ways(trainer):
    trainer.switch("enable", "--all")
    found = trainer.report(STEPS, "settings")
    assert len(found) > 250 and {case for case, gaps in found.items() if "stock fails" in gaps} <= CANNOT_RUN_THERE
    compared = {case: max(gaps.values()) for case, gaps in found.items() if "stock fails" not in gaps}
    assert {case for case, most in compared.items() if not most < bound(case)} == DIFFERENT


def lora_in(backup):
    """In so narrow a model the norms cancel the time embedding, whose gradient is then only rounding noise."""
    stored = load_file(next(backup.glob("lora/*.safetensors")))
    return [stored[name] for name in sorted(stored) if name.endswith(".weight") and "time_emb" not in name]


@pytest.mark.parametrize(
    "block",
    [
        {"optimizer": "ADAMW", "fused": True, "stochastic_rounding": False},
        {"optimizer": "ADAFACTOR"},
        {"optimizer": "ADAMW_8BIT", "block_wise": True, "min_8bit_size": 256},
    ],
    ids=lambda block: block["optimizer"],
)
def test_a_run_goes_from_stock_to_us_and_back(trainer, block):
    name, job = block["optimizer"], dict(learning_rate=1e-3, learning_rate_warmup_steps=0)
    line, backups = f"{name} was built by stepforge", trainer.folder / name / "backup"
    trainer.switch("enable")
    log, saved = trainer.train(name, block, **job)
    assert line not in log and "runs its own" in log and "stepforge_format" not in saved["param_groups"][0]
    for epochs in (2, 3):
        log, saved = trainer.train(name, {**block, "use_stepforge": "on"}, epochs=epochs, **job)
        assert f"{line}, compiled to generated kernels, with " in log and "afresh" not in log and "differ" not in log
        assert steps_of(saved) == {4 * epochs} and "stepforge_format" in saved["param_groups"][0]
    last = max(backups.iterdir())
    before = {path: path.read_bytes() for path in last.rglob("*") if path.is_file()}
    shutil.copytree(trainer.folder / name, trainer.folder / f"{name}-ours")
    trainer.train(f"{name}-ours", {**block, "use_stepforge": "on"}, epochs=4, **job)
    trainer.switch("disable")
    said = trainer.switch("convert", last)
    assert "All of the optimizer's state is carried over" in said  # ADAMW has gone on rounding to nearest
    assert before == {path: path.read_bytes() for path in last.rglob("*") if path.is_file()}
    log, saved = trainer.train(name, block, epochs=4, **job)
    assert "stepforge" not in log.replace(str(trainer.folder), "") and f"{last.name}-stock" in log
    assert steps_of(saved) == {16} and "stepforge_format" not in saved["param_groups"][0]
    theirs, ours = (lora_in(max((trainer.folder / run / "backup").iterdir())) for run in (name, f"{name}-ours"))
    assert gap(theirs, ours, lora_in(last)) < (0.1 if "8BIT" in name else 1e-3)


def test_its_ema_follows_an_fp32_average_of_bf16_weights(trainer):
    trainer.switch("enable")
    for case, gaps in trainer.report(STEPS, "ema").items():
        assert max(gaps["ours"], gaps["resumed"], gaps["continued without us"]) < 1e-3 < 0.5 < gaps["stock"], case


def test_a_bf16_run_keeps_its_rounding_and_its_ema_from_stock_to_us_and_back(trainer):
    block = {"optimizer": "ADAMW", "stochastic_rounding": False}
    job = dict(lora_weight_dtype="BFLOAT_16", train_dtype="BFLOAT_16", ema="CPU", ema_update_step_interval=1)

    def train(epochs, **ours):
        log, saved = trainer.train("ema", block | ours, epochs=epochs, learning_rate=1e-3, **job)
        averages = load_checkpoint(max(trainer.folder.glob("ema/backup/*/ema/ema.pt")))["ema_parameters"]
        assert steps_of(saved) == {4 * epochs}
        return log, saved["param_groups"][0].get("stochastic_rounding"), averages

    trainer.switch("enable")
    assert train(1)[2][0].dtype is torch.bfloat16
    log, rounds, averages = train(2, use_stepforge="on")
    assert "goes on rounding to nearest" in log and not rounds and averages[0].dtype is torch.float32
    log, rounds, averages = train(3, use_stepforge="on", stepforge_rounding="on")
    assert "stochastic_rounding False -> True" in log and rounds
    result = load_file(trainer.folder / "ema/result.safetensors")
    weights = [each for name, each in result.items() if name.endswith(".weight")]
    assert torch.equal(flat(weights).sort().values, flat([each.bfloat16() for each in averages]).sort().values)
    trainer.switch("disable")
    trainer.switch("convert", max((trainer.folder / "ema/backup").iterdir()))
    assert train(4)[2][0].dtype is torch.float32


@pytest.mark.skipif(not IS_NEWER, reason="it needs a checkout that has moved to adv_optm 2.5")
def test_its_newer_keys_and_tags_act_in_a_real_run(trainer):
    trainer.switch("enable")
    block = {"optimizer": "ADAMW_ADV", "orthogonal_gradient": "iterative", "state_precision": "bf16_sr"}
    block |= dict(kourkoutas_beta=True, spectral_normalization=True, centered_wd=0.1, fisher_wd=True, weight_decay=0.1)
    for epochs in (1, 2):
        log, saved = trainer.train("newer", block, epochs=epochs, lora_decompose=True)
        assert "ADAMW_ADV was built by stepforge" in log and steps_of(saved) == {4 * epochs}
    group, states = saved["param_groups"][0], saved["state"].values()
    assert (group["orthogonal_gradient"], group["fisher_wd"], group["k_gradual_warmup"]) == ("iterative", True, True)
    marks = [frozenset(state.keys() & {"last_row_norms", "last_column_norms", "anchor"}) for state in states]
    assert set(marks) == {frozenset([mark]) for mark in ("last_row_norms", "last_column_norms", "anchor")}


@of_this_age
def test_offloaded_state_stays_off_the_card_and_no_fused_update_is_lost(trainer):
    trainer.switch("enable")
    found = trainer.report(MEMORY)
    assert found["uploaded"]["with the plugin"] == 0 and found["uploaded"]["without"] >= 2 * 4 * 256**2
    assert found["wrong weights"]["True"] == 0 < found["wrong weights"]["False"]


@pytest.mark.parametrize("toolkit", ["ctk", pytest.param("qt", marks=of_this_age)])
def test_its_window_shows_checks_loads_and_saves_our_settings(trainer, toolkit):
    trainer.switch("enable")
    last_used = {"__version": VERSION, "optimizer": {"optimizer": "SOAP", "shampoo_beta": 0.5}}
    (trainer.root / "training_presets/#.json").write_text(json.dumps(last_used))
    (concepts := trainer.root / "training_concepts/concepts.json").parent.mkdir(exist_ok=True)
    concepts.write_text("[]")
    with virtual_screen():
        log = trainer.python(WINDOW, toolkit, trainer.folder)
    assert "stepforge:" not in log and "Traceback" not in log
    saved = quietly(load_preset, trainer.folder / "saved.json")
    assert (saved.optimizer, saved.offload_budget_mb, saved.beta1) == ("ADAMW", 64, 0.8)
    assert (saved.settings()["compile"], saved.stochastic_rounding) == ("auto", False)
    remembered = json.loads((trainer.folder / "saved.json").read_text())["optimizer_defaults"]
    assert (remembered["SOAP"]["shampoo_beta"], remembered["ADAMW"]["use_stepforge"]) == (0.5, "on")
    assert (remembered["ADAMW_ADV"]["beta2_min"], remembered["ADAMW_ADV"]["master_weights"]) == (0.8, "24bit")
    assert not remembered["ADAMW_ADV"]["offload_state"]


@pytest.mark.parametrize("toolkit", ["ctk", pytest.param("qt", marks=of_this_age)])
def test_its_main_window_checks_cures_and_reports_a_run(trainer, toolkit):
    trainer.switch("enable")
    block = {"optimizer": "ADAMW", "use_stepforge": "on", "diagnostics": True, "diagnostics_every": 2}
    job = trainer.job(toolkit, learning_rate=0.11, lora_alpha=0.5, epochs=5, optimizer=block)
    job |= dict(learning_rate_warmup_steps=0, continue_last_backup=False, clear_cache_before_training=False)
    files = {"presets/#": job, "concepts/concepts": job["concepts"], "samples/samples": []}
    for name, data in files.items():
        (path := trainer.root / f"training_{name}.json").parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(data))
    Path(job["cache_dir"]).mkdir(parents=True)
    with virtual_screen():
        assert "Until stepforge is upgraded" not in trainer.python(MAIN_WINDOW, toolkit, trainer.folder)


def test_diagnostics_name_its_loras_layers(trainer):
    trainer.switch("enable")
    log, _ = trainer.train("diagnosed", OptimizerConfig("ADAMW", diagnostics=True, diagnostics_every=2))
    assert log.index("Memory: ") < log.index("built by stepforge")
    history = read_history(trainer.folder / "diagnosed")
    assert history.steps == [1, 2, 4]
    assert len({layer.name for layer in history.layers if layer.is_adapter}) == len(history.layers)
