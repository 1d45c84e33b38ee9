"""OneTrainer's config file: reading it, and exporting to it."""

import json
import logging

import pytest

from stepforge import OptimizerConfig, StepforgeWarning, export_onetrainer, load_preset, registry
from stepforge.cli import main
from stepforge.trainer_files.onetrainer.keys import BLANKS, STOCK, can_take_over
from support import quietly
from trainer_files import filled


def test_the_registry_has_onetrainers_43_entries_and_the_two_that_it_removed():
    assert len(set(STOCK)) == 43
    assert {*STOCK, "LION_PRODIGY_ADV", "SIMPLIFIED_AdEMAMix"} <= set(registry.names())


def test_filler_is_no_choice_and_one_note_lists_what_does_not_apply(read, caplog):
    with caplog.at_level(logging.INFO, "stepforge"):
        settings = read(
            filled("ADAMW_ADV", d_coef=2, fused=True, beta3=0.5, cautious_mask=True, compiled_optimizer=True)
        ).settings()
    assert (settings["use_bias_correction"], settings["beta1"], settings["beta2"]) == (True, 0, 0.99)
    assert settings["cautious_mask"] and settings["compile"]
    assert [record.message for record in caplog.records] == [
        "These are set, but do not apply to ADAMW_ADV: beta3, d_coef, fused."
    ]
    assert read(filled("SIGNSGD_ADV")).settings()["auto_kappa_p"]
    assert read(filled("AdEMAMix")).settings()["decoupled_decay"]
    assert read(filled("CAME", use_cautious=True, cautious_mask=False)).cautious_mask
    assert not read({"optimizer": {"optimizer": "ADAMW_ADV", "use_bias_correction": False}}).use_bias_correction


@pytest.mark.parametrize("auxiliary", [None, {}, {"beta2": 0.5}, {**BLANKS, "use_bias_correction": True, "beta2": 0.5}])
def test_the_auxiliary_block_in_any_state(auxiliary, read):
    config = read(filled("MUON_ADV", MuonWithAuxAdam=True, muon_adam_config=auxiliary))
    settings = config.resolved().muon_adam_config
    assert settings == {
        **OptimizerConfig("MUON_ADV").resolved().muon_adam_config,
        **({"beta2": 0.5} if auxiliary else {}),
    }


def test_the_schedules_warm_up_reaches_those_that_onetrainer_gives_it_to(read):
    schedule = {"learning_rate_warmup_steps": 200.0, "gradient_accumulation_steps": 4}
    assert read({**filled("ADOPT_ADV", kourkoutas_beta=True), **schedule}).k_warmup_steps == 50
    assert read({**filled("ADOPT_ADV", kourkoutas_beta=True, k_warmup_steps=7), **schedule}).k_warmup_steps == 7
    assert read({**filled("SCHEDULE_FREE_ADAMW"), **schedule}).extra["warmup_steps"] == 200


def test_an_export_keeps_a_onetrainer_files_other_keys(tmp_path):
    before = {
        **filled("ADAMW", fused=True),
        "concepts": [{"path": "é"}],
        "optimizer_defaults": {"LION": {"beta1": 0.5}},
    }
    (path := tmp_path / "config.json").write_text(json.dumps(before))
    with pytest.warns(StepforgeWarning, match="left out: compile"):
        export_onetrainer(OptimizerConfig("ADAMW", compile=True, stochastic_rounding=True, beta2=0.9), path)
    after = json.loads(path.read_bytes().decode("ascii"))
    assert (after["concepts"], after["optimizer_defaults"]["LION"], after["__version"]) == (
        before["concepts"],
        {"beta1": 0.5},
        10,
    )
    for block in (after["optimizer"], after["optimizer_defaults"]["ADAMW"]):
        assert (block["beta2"], block["fused"], block.get("compile", False)) == (0.9, False, False)
    with pytest.warns(StepforgeWarning, match="attach onetrainer.*SOAP"):
        export_onetrainer(OptimizerConfig("SOAP"), path)


def test_a_file_with_the_switch_on_is_read_and_edited_as_our_core_runs_it(tmp_path):
    path, block = tmp_path / "config.json", {**BLANKS, "optimizer": "ADAM_8BIT", "use_stepforge": "on"}
    path.write_text(json.dumps({"__version": 11, "optimizer": block}))
    settings = load_preset(path).settings()
    assert [settings[key] for key in ("compile", "state_precision", "use_library")] == ["auto", "fp32", False]
    export_onetrainer(OptimizerConfig("ADAM_8BIT", compile=False, master_weights="24bit", fused_back_pass=True), path)
    data = json.loads(path.read_text())
    for each in (data["optimizer"], data["optimizer_defaults"]["ADAM_8BIT"]):
        assert (each["stepforge_compile"], each["master_weights"], each["fused_back_pass"]) == (False, "24bit", True)
    quietly(export_onetrainer, OptimizerConfig("LION"), path)
    assert json.loads(path.read_text())["optimizer"]["use_stepforge"] == "default"
    quietly(export_onetrainer, OptimizerConfig("ADAM_8BIT"), path)
    assert load_preset(path).master_weights == "24bit"


def test_a_file_of_the_onetrainer_with_adv_optm_2_5_keeps_its_words(tmp_path, caplog):
    path = tmp_path / "config.json"
    block = {
        **BLANKS,
        "__version": 1,
        "orthogonal_gradient": "disabled",
        "centered_wd": 0.0,
        "centered_wd_mode": "full",
    }
    path.write_text(json.dumps({"__version": 11, "optimizer": {**block, "optimizer": "ADAMW"}}))
    assert load_preset(path).optimizer == "ADAMW" and "do not apply" not in caplog.text
    for mode, word in ((True, "flattened"), ("iterative", "iterative")):
        quietly(export_onetrainer, OptimizerConfig("ADAMW_ADV", orthogonal_gradient=mode), path)
        assert json.loads(path.read_text())["optimizer"]["orthogonal_gradient"] == word


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("name", [entry.name for entry in registry.entries() if can_take_over(entry)])
def test_asking_for_diagnostics_has_stepforge_run_the_optimizer(name, is_flat, tmp_path, capsys):
    block = name if is_flat else {**BLANKS, "optimizer": name}
    (path := tmp_path / "config.json").write_text(json.dumps({"training_method": "LORA", "optimizer": block}))
    assert main(["show", str(path), "diagnostics=true", "--save", str(path)]) == 0
    assert "use_stepforge is now on" in capsys.readouterr().err
    config = quietly(load_preset, path)
    assert [config.settings()[key] for key in ("diagnostics", "compile", "stochastic_rounding")] == [True, "auto", True]


def test_diagnostics_do_not_overrule_a_switch_that_is_off(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(
        json.dumps({"optimizer": {"optimizer": "LION", "use_stepforge": "off"}})
    )
    assert main(["show", str(path), "diagnostics=true", "--save", str(path)]) == 0
    assert "left out: diagnostics" in capsys.readouterr().err
