"""keep_best in a stand-in for ai-toolkit. checkouts/test_ai_toolkit_best.py runs the real one."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from miniature_ai_toolkit import starter
from stepforge import ConfigError
from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Scores
from support import make_params

BEST = dict(keep_best=True, keep_best_every=2)
EMA = dict(ema_config=dict(use_ema=True))


@pytest.fixture
def toolkit(attached, monkeypatch, tmp_path):
    return starter(attached, monkeypatch, tmp_path)


def ran(process):
    process.run()
    return Path(process.save_root)


def held_out_losses(weight):
    """The four levels have a mean of a half."""
    return pytest.approx([0.5 * (float(weight) - image) ** 2 for image in (0.3, 0.5)], abs=1e-7)


@pytest.mark.parametrize("train", [{}, EMA, dict(optimizer="stepforge-schedule_free_adamw")])
def test_the_best_and_the_last_are_scored_as_saved_and_all_else_stays(toolkit, train):
    plain, kept = toolkit.process({}, "plain", **train), toolkit.process(BEST, **train)
    folder = ran(kept)
    for file in ran(plain).iterdir():
        assert (folder / file.name).read_bytes() == file.read_bytes()
    assert type(kept.optimizer) is type(plain.optimizer) and not kept.additional_logs
    scores = Scores.read(folder / "best_job.scores.json")
    for name, score in (("best_job", scores.best), ("job", scores.last)):
        saved = load_file(folder / f"{name}.safetensors")
        assert saved["step"] == score.step and held_out_losses(saved["weight"]) == score.losses
    assert 0 < scores.best.step < scores.planned == 30


def test_a_trained_text_encoder_encodes_the_prompts_anew(toolkit):
    folder = ran(toolkit.process(BEST, train_text_encoder=True))
    weight = load_file(folder / "best_job.safetensors")["weight"]
    assert held_out_losses(2 * weight) == Scores.read(folder / "best_job.scores.json").best.losses


@pytest.mark.parametrize("every", [1, 2])
def test_patience_leaves_the_loop_for_the_usual_save(toolkit, every):
    folder = ran(toolkit.process(BEST | dict(patience=2), gradient_accumulation_steps=every))
    scores = Scores.read(folder / "best_job.scores.json")
    assert scores.ended == OUT_OF_PATIENCE
    assert load_file(folder / "job.safetensors")["step"] == (scores.best.step + 4) * every < 30


@pytest.mark.parametrize(("name", "best"), [("job", "best_job"), ("b", "_best_b"), ("step", "best_step")])
def test_a_stopped_run_resumes_from_its_own_save_with_the_average_and_the_best(toolkit, name, best, capsys):
    stopped = toolkit.process(BEST, name=name)
    stopped.dies_at = 20
    with pytest.raises(KeyboardInterrupt):
        stopped.run()
    assert [Path(each).name for each in stopped.saves()] == [f"{name}_16.safetensors"]
    before = Scores.read(record := Path(stopped.save_root, f"{best}.scores.json"))
    ran(toolkit.process(BEST, name=name))
    after = Scores.read(record)
    assert after.best == before.best and [each.step for each in after.scores] == [*range(0, 31, 2)]
    assert "has no average" not in capsys.readouterr().err


def test_a_model_that_is_saved_in_two_files_gets_a_folder(toolkit):
    folder = ran(toolkit.process(BEST, top=dict(is_multistage=True))) / "best_job"
    assert {each.name for each in folder.iterdir()} == {"best_job_high.safetensors", "best_job_low.safetensors"}


@pytest.mark.parametrize(("arguments", "is_on"), [({}, True), ({"keep_best": False}, False)])
def test_a_preset_switches_it_on_unless_the_job_says_otherwise(toolkit, arguments, is_on, tmp_path):
    (preset := tmp_path / "mine.json").write_text(
        json.dumps({"stepforge_format": 1, "optimizer": {"optimizer": "ADAMW", **BEST}})
    )
    folder = ran(toolkit.process({"preset": str(preset), **arguments}, optimizer="stepforge"))
    assert (folder / "best_job.safetensors").exists() == is_on


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (dict(validation_config=None), '"validation_items": '),
        (dict(validation_config=dict(validation_items=[dict(image_path="gone.png")])), "finds none.*gone.png"),
        (dict(merge_network_on_save=True), "resets the network"),
        (dict(gpus=2), "only on one GPU"),
        (dict(arguments=dict(keep_best=True, patience=-1)), "patience"),
    ],
)
def test_a_run_that_cannot_keep_its_best_is_refused_before_it_loads_a_model(toolkit, keys, cause):
    process = toolkit.process(**{"arguments": BEST, **keys})
    process.accelerator.num_processes = keys.get("gpus", 1)
    with pytest.raises(ConfigError, match=cause):
        process.run()
    assert not hasattr(process, "sd")


def test_a_process_without_validation_is_refused(toolkit):
    assert toolkit.get_optimizer(make_params(), "adamw", 0.1, {"keep_best": False})
    with pytest.raises(ConfigError, match="has no validation"):
        toolkit.get_optimizer(make_params(), "adamw", 0.1, BEST)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("def validate", "def later"), "Update ai-toolkit"),
        (("range(first, train.steps)", "range(first, train.steps, 1)"), "does not know the training loop"),
        (("setup_ema", "start_average"), "This run is refused, because keep_best"),
    ],
)
def test_another_version_is_refused_only_with_keep_best(edit, cause, attached, monkeypatch, tmp_path):
    toolkit = starter(attached, monkeypatch, tmp_path, edit)
    with pytest.raises(ConfigError, match=cause):
        toolkit.process(BEST).run()
    assert (ran(toolkit.process({})) / "job.safetensors").exists()
