"""Reading and exporting go by what is attached in this environment."""

import json

import pytest

from stepforge import ConfigError, OptimizerConfig
from stepforge.cli import main
from stepforge.presets import read_preset
from stepforge.presets.export import export
from support import quietly
from trainer_files import kohya, onetrainer, pipe, settings_in, simple, toolkit, written

PLAIN_RATE = ["relative_step=False", "scale_parameter=False"]
TAKEN = {
    "onetrainer": onetrainer(optimizer={"optimizer": "ADAMW"}),
    "sd-scripts": kohya("Adafactor", PLAIN_RATE, learning_rate=1e-4),
    "musubi-tuner": kohya("AdamW8bit", [], dit="a", learning_rate=1e-4),
    "ai-toolkit": toolkit(optimizer="prodigy", lr=1),
    "simpletuner": simple("optimi-lion", learning_rate=1e-4),
    "diffusion-pipe": pipe("adamw"),
}
each_trainer = pytest.mark.parametrize("trainer", TAKEN)


@each_trainer
def test_show_gives_what_will_run(trainer, attach, tmp_path, capsys):
    path = written(TAKEN[trainer], tmp_path)
    for other in TAKEN:
        attach(other, takes_all=other != trainer)
    assert main(["show", str(path)]) == 0 and "runs its own" in capsys.readouterr().out
    assert settings_in(path)["stochastic_rounding"] is False
    attach(trainer)
    assert main(["show", str(path)]) == 0 and "on stepforge's core" in capsys.readouterr().out
    assert (settings_in(path)["stochastic_rounding"], settings_in(path)["compile"]) == (True, "auto")


@each_trainer
@pytest.mark.parametrize(
    "edit", ["offload_state=true", "diagnostics=true", "compile=false", "stochastic_rounding=false"]
)
def test_an_edit_acts_and_changes_nothing_else_that_runs(trainer, edit, attach, tmp_path, capsys):
    attach(trainer)
    before, (key, value) = settings_in(path := written(TAKEN[trainer], tmp_path)), edit.split("=")
    assert main(["export", edit, "--into", str(path)]) == 0
    assert settings_in(path) == {**before, key: value == "true"} != before
    said = capsys.readouterr().err
    assert "no place" not in said and "stepforge attach" not in said and "enable" not in said


@pytest.mark.parametrize(
    ("trainer", "content", "why"),
    [
        ("sd-scripts", kohya("Adafactor"), "relative step"),
        ("sd-scripts", kohya("Adafactor", ["relative_step=False,"]), "relative step"),
        ("sd-scripts", kohya("AdamW8bit", ["percentile_clipping=5"]), "Only its library"),
        ("sd-scripts", kohya("Lion", ["decoupled_weight_decay=True"]), "it would differ"),
        ("sd-scripts", kohya("AdamW8bit", [], deepspeed=True), "flatten the weights"),
        ("simpletuner", simple("bnb-adamw8bit", fsdp_enable=True, fsdp_version=1), "flatten the weights"),
        ("ai-toolkit", toolkit(optimizer="prodigy", lr=1e-4), "At this rate"),
        ("simpletuner", simple("optimi-lion", optimizer_release_gradients=True), "optimizer_release_gradients"),
    ],
)
def test_what_is_left_to_the_trainer_reads_as_the_trainers(trainer, content, why, attach, tmp_path):
    unattached = settings_in(path := written(content, tmp_path))
    attach(trainer)
    assert settings_in(path) == unattached and why in quietly(read_preset, path).origin.runner


def test_a_taken_over_class_serves_where_it_keeps_small_updates_or_fuses(attach, tmp_path):
    attach("simpletuner"), attach("sd-scripts")
    export(OptimizerConfig("ADAMW_8BIT"), path := written(simple("adamw_bf16"), tmp_path))
    assert json.loads(path.read_text())["optimizer"] == "bnb-adamw8bit"
    export(OptimizerConfig("ADAMW", fused_back_pass=True), path := written(kohya("AdamW"), tmp_path))
    assert json.loads(path.read_text()) == kohya("AdamW", fused_backward_pass=True)
    assert not read_preset(path).origin.faults


def test_use_library_escapes_a_takeover(attach, tmp_path):
    attach("sd-scripts"), attach("onetrainer")
    config = OptimizerConfig("ADAMW_8BIT", use_library=True)
    quietly(export, config, path := written(kohya("AdamW8bit"), tmp_path))
    assert read_preset(path).origin.runner == "sd-scripts runs its own bitsandbytes.optim.AdamW8bit."
    quietly(export, config, path := written(onetrainer(optimizer={"optimizer": "ADAMW_8BIT"}), tmp_path))
    assert json.loads(path.read_text())["optimizer"]["use_stepforge"] == "off"


def test_an_attached_onetrainer_gets_our_build_for_what_its_own_lacks(attach, tmp_path):
    bf16 = onetrainer(lora_weight_dtype="BFLOAT_16", optimizer={"optimizer": "ADAFACTOR"})
    with pytest.raises(ConfigError, match="-m stepforge attach onetrainer` first"):
        export(OptimizerConfig("ADAMW_8BIT"), written(bf16, tmp_path))
    attach("onetrainer", takes_all=False)
    for content, config, key in (
        (bf16, OptimizerConfig("ADAMW_8BIT"), "stochastic_rounding"),
        (TAKEN["onetrainer"], OptimizerConfig("ADAMW", offload_state=True), "offload_state"),
    ):
        assert "use_stepforge is now on" in " ".join(quietly(export, config, path := written(content, tmp_path)))
        assert settings_in(path)[key] is True
    export(OptimizerConfig("ADAMW_8BIT"), path := written(TAKEN["onetrainer"], tmp_path))
    assert "use_stepforge" not in path.read_text()


@pytest.mark.parametrize("name", ["ADAMW", "ADAMW_ADV"])
def test_a_switch_that_is_off_wins_over_all(name, attach, tmp_path):
    attach("onetrainer")
    block = {"optimizer": name, "use_stepforge": "off", "offload_state": True}
    preset = read_preset(written(onetrainer(optimizer=block), tmp_path))
    assert not preset.optimizer.settings()["offload_state"] and "runs its own" in preset.origin.runner
