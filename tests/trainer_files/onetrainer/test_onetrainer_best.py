"""The settings of keep_best in OneTrainer's files, and what `check` says of their concepts."""

import json

import pytest

from stepforge import OptimizerConfig, export_onetrainer, load_preset
from stepforge.cli import main
from stepforge.preflight import check
from stepforge.trainer_files.documents import read_document
from stepforge.utils.commands import own_command
from support import quietly
from trainer_files import filled


@pytest.mark.parametrize("name", ["ADAMW", "ADAMW_ADV", "MUON", "SGD", "SOAP"])
@pytest.mark.parametrize("is_whole", [False, True])
def test_an_export_writes_both_blocks_and_changes_nothing_else(name, is_whole, tmp_path, attach, capsys):
    attach("onetrainer", takes_all=False)
    data = filled(name) if is_whole else {"__version": 11, "epochs": 1, "optimizer": {"optimizer": name}}
    (path := tmp_path / "config.json").write_text(json.dumps(data))
    before = quietly(load_preset, path).settings()
    for value in (True, False):
        assert quietly(main, ["export", "--into", str(path), f"keep_best={value}", "keep_best_every=0.25"]) == 0
        written, wanted = json.loads(path.read_text()), {"keep_best": value, "keep_best_every": 0.25}
        assert written["optimizer"] == data["optimizer"] | wanted
        assert wanted.items() <= written["optimizer_defaults"][name].items()
        assert quietly(load_preset, path).settings() == before | wanted


def test_it_survives_a_switch_and_show_says_that_it_needs_the_plugin(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(filled("ADAMW", keep_best=True, patience=3)))
    quietly(export_onetrainer, OptimizerConfig("LION"), path)
    block = json.loads(path.read_text())["optimizer"]
    assert (block["keep_best"], block["patience"]) == (True, 3) and not {"use_stepforge", "keep_best_decay"} & {*block}
    assert quietly(main, ["show", str(path)]) == 0
    assert f"keep_best needs `{own_command('attach', 'onetrainer')}`" in " ".join(capsys.readouterr().out.split())


HELD = {"type": "VALIDATION", "path": "images/held"}


@pytest.mark.parametrize(
    ("concepts", "words"),
    [
        ([], "there is no validation concept"),
        ([HELD | {"enabled": False}], "switched off"),
        ([HELD | {"path": ""}], "does not exist"),
        ([HELD | {"path": "images/held/.."}], "also trains on"),
        ([HELD, {"path": "images", "include_subdirectories": True}], "also trains on"),
        ([HELD], None),
        ([HELD, HELD | {"path": "images"}], None),
        ([HELD | {"path": "someone/a-data-set"}], None),
        ([{"__version": 1, "validation_concept": True, "path": "images/held"}], None),
        (["damaged"], None),
    ],
)
@pytest.mark.parametrize("is_on", [True, False])
def test_check_finds_a_run_with_nothing_to_score(concepts, words, is_on, tmp_path):
    (tmp_path / "images/held").mkdir(parents=True)
    (tmp_path / "concepts.json").write_text(json.dumps([{"path": "images"}, *concepts]))
    data = dict(training_method="LORA", concept_file_name="concepts.json", offline_mode=True, base_model_name="./model")
    (path := tmp_path / "job.json").write_text(json.dumps(data | {"optimizer": {"keep_best": is_on}}))
    found = [each for each in quietly(check, read_document(path), None).findings if each.setting == "keep_best"]
    assert [words in each.message for each in found] == [True] * bool(words and is_on)
