"""keep_best in the real ai-toolkit, on the CPU. test_other_checkouts.py says which variables name it."""

import json
import os
import shutil
import sqlite3
import subprocess

import pytest
from other_trainers import HERE, AiToolkit
from safetensors import safe_open

from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Scores
from support import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get(AiToolkit.variable()), reason="no checkout")]
LEVELS = [0.125, 0.375, 0.625, 0.875]
BEST = dict(keep_best=True, keep_best_every=2)
DROPOUT = dict(network=dict(type="lora", linear=4, linear_alpha=4, dropout=0.2))


class Validating(AiToolkit):
    def prepare(self):
        """One image is trained on, and two are held out."""
        subprocess.run([self.python, HERE.parent / "onetrainer/inside.py", "model", self.folder], check=True)
        shutil.copytree(self.folder / "images", self.folder / "held_out")
        for path in (self.folder / "images").glob("[1-9].*"):
            path.unlink()

    def write(self, folder, *more, process=(), **train):
        items = [dict(image_path=str(self.folder / f"held_out/{n}.png"), prompt="a [trigger]") for n in (1, 2)]
        validation = dict(validation_items=items, resolution=64, validate_every_n_steps=0, validation_sigmas=LEVELS)
        path = super().write(folder, *more, **{"validation_config": validation, **train})
        job = json.loads(path.read_text())
        job["config"]["process"][0] |= dict(process, trigger_word="cat", logging=dict(log_every=1, use_ui_logger=True))
        path.write_text(json.dumps(job))
        return path


TRAINER = Validating


def scores_of(run):
    return Scores.read(run.folder / "tiny/best_tiny.scores.json")


def own_loss(trainer, run, model):
    """What ai-toolkit itself logs for a model that its own loader has read, after a step at a rate of nothing."""
    network = dict(type="lora", linear=4, linear_alpha=4, pretrained_lora_path=str(model))
    whole = dict(model=dict(name_or_path=str(model)), network=None, save=dict(save_format="diffusers"))
    process = whole if model.is_dir() else dict(network=network)
    again = trainer.train(run, "adamw", rate=0.0, steps=2, process=process)
    rows = sqlite3.connect(again.folder / "tiny/loss_log.db").execute("SELECT * FROM metrics WHERE key = 'val/loss'")
    return rows.fetchone()[2]


@pytest.mark.parametrize(
    ("name", "arguments", "job"),
    [
        ("adamw", {}, dict(process=DROPOUT, gradient_accumulation=2, ema_config=dict(use_ema=True, ema_decay=0.5))),
        ("automagic", {}, dict(train_text_encoder=True, gradient_accumulation_steps=2)),
        ("stepforge-lora-schedule-free", dict(warmup_steps=2), dict(process=DROPOUT)),
    ],
)
def test_training_and_its_files_are_the_same_also_after_a_resume(trainer, name, arguments, job):
    for steps in (4, 6):
        plain = trainer.train("plain", name, arguments, steps=steps, **job)
        kept = trainer.train("kept", name, arguments | BEST, steps=steps, **job)
        assert_same(kept.last, plain.last)
        assert kept.steps[0]["classes"] == plain.steps[0]["classes"]
        assert_same([*trainer.saved(kept).values()], [*trainer.saved(plain).values()])
        assert len({(run.folder / "tiny/optimizer.pt").read_bytes() for run in (kept, plain)}) == 1
    assert "no average" not in kept.log and "failed" not in kept.log
    expected = [0, 2, 3] if "gradient_accumulation_steps" in job else [0, 2, 4, 6]
    assert [each.step for each in scores_of(kept).scores] == expected


def test_patience_ends_a_run_whose_best_loads_and_beats_the_last(trainer):
    run = trainer.train("run", "adamw", BEST | dict(patience=2), rate=0.1, steps=60)
    scores, best = scores_of(run), run.folder / "tiny/best_tiny.safetensors"
    assert scores.ended == OUT_OF_PATIENCE and len(run.steps) == scores.best.step + 4 < 60
    assert scores.best.loss < scores.last.loss
    for file, score in ((best, scores.best), (best.with_name("tiny.safetensors"), scores.last)):
        assert json.loads(safe_open(file, "pt").metadata()["training_info"])["step"] == score.step
        assert own_loss(trainer, file.stem, file) == pytest.approx(score.loss, rel=1e-5)


def test_it_prunes_and_resumes_from_only_its_own_saves(trainer):
    process = dict(type="diffusion_trainer", save=dict(save_every=2, max_step_saves_to_keep=1))
    folder = trainer.train("run", "adamw", BEST, steps=2, process=process).folder / "tiny"
    os.utime(folder / "best_tiny.safetensors")  # it takes the newest
    run = trainer.train("run", "adamw", BEST, steps=6, process=process)
    assert f"RESUMING FROM {folder / 'tiny.safetensors'}" in run.log and "no average" not in run.log
    assert {each.stem for each in folder.glob("*.safetensors")} == {"best_tiny", "tiny_000000004", "tiny"}


def test_a_fine_tunes_best_is_a_folder_that_loads(trainer):
    run = trainer.train("run", "adamw", BEST, steps=2, process=dict(network=None, save=dict(save_format="diffusers")))
    loss = own_loss(trainer, "again", run.folder / "tiny/best_tiny")
    assert loss == pytest.approx(scores_of(run).best.loss, rel=1e-5)


def test_without_held_out_images_it_is_refused_before_the_model_loads(trainer):
    process = dict(model=dict(name_or_path="nowhere"))
    run = trainer.train("run", "adamw", BEST, validation_config=None, process=process, fails=True)
    assert "Error running job: keep_best needs held-out images" in run.log
