"""The settings of `keep_best` sit among the optimizer's arguments, and leave the optimizer as it is."""

import difflib
import json
import re

import pytest

from stepforge import OptimizerConfig, StepforgeWarning
from stepforge.cli import main
from stepforge.presets import read_preset
from stepforge.presets.export import export
from support import quietly
from trainer_files import SAMPLES, easy, gui, kohya, pipe, sample, settings_in, simple, toolkit, written

ALL_FOUR = {"keep_best": True, "keep_best_every": 25, "keep_best_decay": 0.0, "patience": 3}
WORDS = [f"{name}={value}" for name, value in ALL_FOUR.items()]
TRAINERS = ("sd-scripts", "ai-toolkit", "simpletuner", "diffusion-pipe")
VALIDATING = [name for name, each in SAMPLES.items() if each.trainer not in ("OneTrainer", "musubi-tuner")]
# The lines that the switch adds to each sample, or changes there.
SWITCHED_ON = {
    "sd-scripts.toml": ['"keep_best=True",'],
    "gui.json": [
        r'"additional_parameters": "--log_prefix=keep-me --optimizer_args \"d_coef=0.5\" \"betas=0.9,0.98\" '
        r'\"keep_best=True\"",'
    ],
    "easy.toml": ['keep_best = "True"'],
    "run.sh": ['--optimizer_args "betas=(0.95, 0.98)" "keep_best=True" \\'],
    "run.ps1": ["--use_8bit_adam `", '--optimizer_args "keep_best=True"'],
    "ai-toolkit.yaml": ["optimizer_params:", "keep_best: true"],
    "simpletuner.json": ['"--optimizer_config": "weight_decay=1e-3,keep_best=True",'],
    "simpletuner-exported.json": ['"--optimizer_config": "weight_decay=0.05,keep_best=True"'],
    "diffusion-pipe.toml": ["keep_best = true"],
}
# A config on an optimizer that stepforge lacks, and how it holds the switch.
UNKNOWN = [
    (kohya("my.Optimizer", ["mine=(1,2)"]), '"keep_best=True"'),
    (gui(optimizer="my.Optimizer", additional_parameters="--optimizer_args mine=1"), r"mine=1 \"keep_best=True\""),
    (easy('optimizer_type = "Compass"\n'), 'keep_best = "True"'),
    (toolkit(optimizer="prodigy8bit", optimizer_params={"mine": 1}), '"keep_best": true'),
    (simple("adamw_schedulefree", optimizer_config="mine=1"), "mine=1,keep_best=True"),
    (pipe("genericoptim"), "keep_best = true"),
]


def into(path, *words):
    return main(["export", "--into", str(path), *words])


def best_in(path):
    return {name: value for name, value in settings_in(path).items() if name in ALL_FOUR}


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("name", VALIDATING)
def test_the_switch_writes_one_key_and_leaves_the_optimizer(name, is_attached, attach, tmp_path, capsys):
    for trainer in TRAINERS * is_attached:
        attach(trainer)
    before = quietly(read_preset, path := sample(name, tmp_path)).origin
    assert into(path, "keep_best=true") == 0
    assert ("stepforge attach" in capsys.readouterr().err) != is_attached
    lines = difflib.ndiff(SAMPLES[name].text.splitlines(), path.read_text().splitlines())
    assert [line[1:].strip() for line in lines if line.startswith("+")] == SWITCHED_ON[name]
    after = quietly(read_preset, path).origin
    assert after.settings == {**before.settings, "keep_best": True} and after.faults == before.faults
    assert after.runner.startswith(before.runner) and (after.runner == before.runner) == is_attached

    assert into(path, "keep_best=false") == 0
    assert "keep_best" not in path.read_text() and settings_in(path) == before.settings


@pytest.mark.parametrize("name", VALIDATING)
def test_they_are_shown_and_outlast_presets_and_other_optimizers(name, tmp_path, capsys):
    assert into(path := sample(name, tmp_path), *WORDS) == 0
    assert main(["show", str(path)]) == 0
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("* patience = 3"))
    assert "the file: " in row
    for words in (["PRODIGY_ADV"], ["d_coef=2"], ["optimizer=LION"], ["lora-adamw"]):
        assert into(path, *words) == 0
        assert best_in(path) == ALL_FOUR


@pytest.mark.parametrize(("content", "switch"), UNKNOWN)
def test_they_go_beside_an_unknown_optimizer_and_outlast_it(content, switch, tmp_path, capsys):
    before = (path := written(content, tmp_path)).read_text()
    assert into(path, "keep_best=maybe") == into(path, "keep_best=true", "weight_decay=0") == 2
    assert path.read_text() == before
    assert into(path, "keep_best=true") == 0 and "stepforge attach" in capsys.readouterr().err
    assert switch in path.read_text()
    assert into(path, *WORDS) == into(path, "ADAMW_ADV") == 0
    assert best_in(path) == ALL_FOUR and not re.search("removed:.*keep_best", capsys.readouterr().err)


def test_a_rate_that_the_trainer_sets_itself_is_not_written(tmp_path):
    assert into(path := written(toolkit(optimizer="prodigy"), tmp_path), "keep_best=true") == 0
    assert json.loads(path.read_text()) == toolkit(optimizer="prodigy", optimizer_params={"keep_best": True})


def test_a_files_own_win_over_its_presets_and_those_outlast_the_preset(tmp_path):
    (preset := tmp_path / "mine.json").write_text(json.dumps({"optimizer": {"optimizer": "ADAMW_ADV", **ALL_FOUR}}))
    path = written(pipe("stepforge", f"lr = 1e-4\npreset = '{preset}'"), tmp_path)
    assert best_in(path) == ALL_FOUR
    assert into(path, "keep_best_every=none", "patience=0") == 0
    assert best_in(path) == (edited := {**ALL_FOUR, "keep_best_every": None, "patience": 0})
    quietly(export, OptimizerConfig("LION_ADV"), path)
    assert best_in(path) == edited and "preset" not in path.read_text()


@pytest.mark.parametrize(
    "content",
    [
        kohya("AdamW", ["keep_best='False'"]),
        toolkit(optimizer_params={"keep_best": "off"}),
        simple("optimi-lion", optimizer_config="keep_best=no"),
        pipe("adamw", "keep_best = 'false'"),
    ],
)
def test_a_text_for_off_is_off(content, read):
    assert read(content).settings()["keep_best"] is False


def test_kohyas_scripts_never_see_how_they_are_spelled_and_a_slip_gets_a_hint(tmp_path):
    path = written(kohya("AdamW", ["keep_best=true", "patients=3"]), tmp_path)
    with pytest.warns(StepforgeWarning, match="Did you mean 'patience'"):
        reading = read_preset(path).origin
    assert reading.settings["keep_best"] and not reading.faults


def test_simpletuner_may_have_spaces_around_them(read):
    config = read(simple("optimi-lion", optimizer_config="weight_decay=0.1, keep_best = true, patience=2"))
    assert (config.keep_best, config.patience) == (True, 2)


@pytest.mark.parametrize("name", [name for name, each in SAMPLES.items() if each.trainer == "musubi-tuner"])
def test_musubi_tuner_is_refused_with_the_reason(name, tmp_path, capsys):
    before = (path := sample(name, tmp_path)).read_bytes()
    assert into(path, "keep_best=true") == 2
    assert "musubi-tuner has no validation" in capsys.readouterr().err and path.read_bytes() == before


def test_a_musubi_config_that_has_the_switch_is_faulted_and_can_lose_it(tmp_path):
    path = written(kohya("AdamW", ["keep_best=True"], dit="a"), tmp_path)
    assert "no validation" in quietly(read_preset, path).origin.faults[0]
    assert into(path, "keep_best=false") == 0 and not read_preset(path).origin.faults
