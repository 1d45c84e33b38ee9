"""An export names a trainer's own class only if that does the run no harm, and loses nobody else's edit."""

import json
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from stepforge import ConfigError, OptimizerConfig, load_preset, registry, save_preset
from stepforge.cli import main
from stepforge.presets import checking, read_preset, write_back
from stepforge.presets.export import export
from support import quietly
from trainer_files import easy, kohya, onetrainer, pipe, sample, settings_in, simple, toolkit, written

RATE = {"learning_rate": 1e-4}
# Each trains 16-bit weights, and keeps their small updates.
KEEPERS = {
    "simpletuner": simple("adamw_bf16", **RATE),
    "simpletuner-sgd": simple("optimi-sgd", **RATE),
    "simpletuner-unknown": simple("optimi-stableadamw", **RATE),
    "diffusion-pipe": pipe("adamw_optimi"),
    "sd-scripts": kohya("Adafactor", ["relative_step=False"], fused_backward_pass=True, full_bf16=True, **RATE),
    "easy": easy("optimizer_type = 'Came'", "[general_args.args]\nfull_bf16 = true"),
    "ai-toolkit": toolkit({"network": None}, optimizer="adafactor", dtype="bf16", lr=1e-4),
    "onetrainer": onetrainer(lora_weight_dtype="BFLOAT_16", optimizer={"optimizer": "ADAFACTOR"}),
}


@pytest.mark.parametrize("trainer", KEEPERS)
def test_no_entry_starts_to_round_small_updates_away(trainer, tmp_path):
    for entry in registry.entries():
        before = (path := written(KEEPERS[trainer], tmp_path)).read_text()
        try:
            quietly(export, OptimizerConfig(entry.name), path)
        except ConfigError as error:
            assert path.read_text() == before
            assert "small updates" in str(error) or "OneTrainer has no" in str(error), entry.name
            assert not entry.on_core or trainer == "onetrainer", entry.name
            continue
        keeps = any(map(settings_in(path).get, ("stochastic_rounding", "kahan_sum", "master_weights")))
        assert keeps or "optimi-sgd" in path.read_text(), entry.name


@pytest.mark.parametrize(
    ("content", "config", "name"),
    [
        (KEEPERS["simpletuner"], OptimizerConfig("ADAMW"), "optimi-adamw"),
        (KEEPERS["simpletuner"], OptimizerConfig("ADAMW_8BIT"), "stepforge-adamw_8bit"),
        (KEEPERS["simpletuner"], OptimizerConfig("ADAMW_8BIT", stochastic_rounding=False), "bnb-adamw8bit"),
        (KEEPERS["simpletuner"], OptimizerConfig("ADAMW", stochastic_rounding=True), "stepforge-adamw"),
        (simple("torch-adamw"), OptimizerConfig("ADAMW_BF16"), "adamw_bf16"),
        (simple("torch-adamw"), OptimizerConfig("ADAMW_8BIT"), "bnb-adamw8bit"),
        (simple("torch-adamw", fsdp_enable=True), OptimizerConfig("ADAMW_8BIT"), "stepforge-adamw_8bit"),
        (simple("torch-adamw"), OptimizerConfig("SCHEDULE_FREE_ADAMW"), "stepforge-schedule_free_adamw"),
        (simple("torch-adamw"), OptimizerConfig("MUON_ADV", MuonWithAuxAdam=False), "stepforge-muon_adv"),
        (simple("torch-adamw"), OptimizerConfig("PRODIGY_PLUS_SCHEDULE_FREE"), "prodigy"),
        (
            simple("torch-adamw", model_type="lora"),
            OptimizerConfig("PRODIGY_PLUS_SCHEDULE_FREE"),
            "stepforge-prodigy_plus_schedule_free",
        ),
        (KEEPERS["diffusion-pipe"], OptimizerConfig("ADAMW_8BIT"), "stepforge-adamw_8bit"),
        (KEEPERS["diffusion-pipe"], OptimizerConfig("ADAMW_8BIT", weight_decay=0), "AdamW8bitKahan"),
        (pipe("AdamW8bitKahan"), OptimizerConfig("ADAMW_8BIT", weight_decay=0.1), "stepforge-adamw_8bit"),
        (pipe("adamw"), OptimizerConfig("SCHEDULE_FREE_ADAMW"), "stepforge-schedule_free_adamw"),
        (toolkit(), OptimizerConfig("ADAMW", state_precision="int8_sr"), "stepforge-adamw"),
        (toolkit(), OptimizerConfig("ADAFACTOR", stochastic_rounding=False), "stepforge-adafactor"),
        (kohya("Lion", network_dim=4), OptimizerConfig("SCHEDULE_FREE_ADAMW"), "schedulefree.AdamWScheduleFree"),
        (
            kohya("Lion", pretrained_model_name_or_path="a"),
            OptimizerConfig("SCHEDULE_FREE_ADAMW"),
            "stepforge.Optimizer",
        ),
        ("python sdxl_train.py --learning_rate 1e-5", OptimizerConfig("SCHEDULE_FREE_ADAMW"), "stepforge.Optimizer"),
        (easy("optimizer_type = 'Lion'"), OptimizerConfig("CAME"), "stepforge.CAME"),
    ],
)
def test_the_class_that_an_export_names(content, config, name, tmp_path):
    quietly(export, config, path := written(content, tmp_path))
    assert name in path.read_text().replace('"', " ").replace("'", " ").split()


@pytest.mark.parametrize(("name", "rate"), [("adamw8", 1e-6), ("automagic2", 1e-4)])
def test_an_optimizer_that_cannot_be_read_leaves_its_decay_and_a_rate_that_means_the_same(name, rate, tmp_path):
    path = written(toolkit(optimizer=name, lr=1e-6, optimizer_params={"weight_decay": 0.1, "betas": [0, 0]}), tmp_path)
    assert "removed: betas." in " ".join(quietly(export, OptimizerConfig("ADAMW"), path))
    assert (load_preset(path).weight_decay, load_preset(path).learning_rate) == (0.1, rate)


def test_no_optimizer_is_written_where_deepspeed_builds_its_own(tmp_path):
    path = written(simple("adamw_bf16", deepspeed_config="zero.json"), tmp_path)
    with pytest.raises(ConfigError, match="takes the optimizer from deepspeed_config"):
        export(OptimizerConfig("ADAMW"), path)


def test_fp32_weights_can_have_any_optimizer(tmp_path):
    export(OptimizerConfig("RADAM"), path := written(kohya("stepforge.AdamW", **RATE), tmp_path))
    assert load_preset(path).optimizer == "RADAM"


def edited(path, *overrides):
    return read_preset(path, overrides)


@pytest.fixture(params=["musubi.toml", "onetrainer-short.json", "preset.json"])
def shared(request, tmp_path):
    if request.param != "preset.json":
        return sample(request.param, tmp_path)
    save_preset(OptimizerConfig("ADAMW", learning_rate=1e-4), tmp_path / request.param)
    return tmp_path / request.param


def test_two_that_have_read_a_file_both_get_their_edits_in(shared):
    first, second = edited(shared, "lr=0.003"), edited(shared, "weight_decay=0.07")
    write_back(first, shared)
    write_back(second, shared)
    assert (load_preset(shared).learning_rate, load_preset(shared).weight_decay) == (0.003, 0.07)


def test_an_edit_does_not_undo_a_change_of_optimizer(shared):
    stale = edited(shared, "weight_decay=0.07")
    quietly(write_back, replace(edited(shared), optimizer=OptimizerConfig("LION")), shared)
    with pytest.raises(ConfigError, match="has become LION"):
        write_back(stale, shared)


def test_threads_that_write_at_once_lose_nothing(shared):
    edits = {"learning_rate": 0.003, "weight_decay": 0.07, "eps": 0.5, "beta1": 0.25}
    presets = [edited(shared, f"{key}={value}") for key, value in edits.items()]
    threads = [threading.Thread(target=write_back, args=(preset, shared)) for preset in presets]
    for action in (threading.Thread.start, threading.Thread.join):
        [*map(action, threads)]
    assert {key: settings_in(shared)[key] for key in edits} == edits


@pytest.mark.slow
def test_commands_that_write_at_once_lose_nothing(tmp_path):
    filler = "".join(f"k{number} = 1\n" for number in range(3000))
    path = written(f'optimizer_type = "AdamW"\nlearning_rate = 1e-4\n{filler}', tmp_path)
    edits = {"learning_rate": 0.003, "weight_decay": 0.07, "eps": 0.5}
    commands = [[sys.executable, "-m", "stepforge", "export", f"{k}={v}", "--into", path] for k, v in edits.items()]
    assert [run.wait() for run in [*map(subprocess.Popen, commands)]] == [0, 0, 0]
    assert {key: settings_in(path)[key] for key in edits} == edits and len([*tmp_path.iterdir()]) == 4


@pytest.mark.parametrize(
    "command", ["export {} --into FILE", "export ADAMW_8BIT {} --into FILE", "show FILE {} --save FILE"]
)
@pytest.mark.parametrize(
    ("overrides", "rounds"), [("diagnostics=true", True), ("diagnostics=true stochastic_rounding=false", False)]
)
def test_a_move_to_our_class_rounds_to_nearest_only_on_request(command, overrides, rounds, tmp_path, capsys):
    path = written(kohya("AdamW8bit", full_bf16=True, learning_rate=1e-4), tmp_path)
    assert main([str(path) if word == "FILE" else word for word in command.format(overrides).split()]) == 0
    assert "stepforge.AdamW8bit" in path.read_text() and settings_in(path)["stochastic_rounding"] is rounds
    assert ("stochastic_rounding is now on" in capsys.readouterr().err) is rounds


@pytest.mark.parametrize(("network", "status"), [({}, 2), ({"network_module": "networks.lora_flux"}, 0)])
def test_a_flux_fine_tune_has_16_bit_weights_without_full_bf16(network, status, tmp_path, capsys):
    keys = dict(ae="ae.sft", mixed_precision="bf16", fused_backward_pass=True, learning_rate=1e-5, **network)
    path = written(kohya("Adafactor", ["relative_step=False"], **keys), tmp_path)
    assert main(["export", "DADAPT_ADAM", "--into", str(path)]) == status
    assert ("trains 16-bit weights" in capsys.readouterr().err) is bool(status)


def test_a_switch_keeps_rounding_that_the_file_has_switched_off(tmp_path):
    path = written(kohya("stepforge.AdamW", ["stochastic_rounding=False"], learning_rate=1e-4), tmp_path)
    assert main(["export", "optimizer=PRODIGY_ADV", "--into", str(path)]) == 0
    assert "Prodigy_adv" in path.read_text() and settings_in(path)["stochastic_rounding"] is False


def test_what_another_program_saves_meanwhile_stays(tmp_path, monkeypatch):
    path, theirs, check_edit = written(kohya("AdamW"), tmp_path), json.dumps(kohya("Lion")), checking.check_edit

    def slowly(*args, **kwargs):
        path.write_text(theirs)
        return check_edit(*args, **kwargs)

    monkeypatch.setattr("stepforge.presets.export.check_edit", slowly)
    with pytest.raises(ConfigError, match="another program has just saved it"):
        export(OptimizerConfig("ADAMW", eps=0.5), path)
    assert path.read_text() == theirs
