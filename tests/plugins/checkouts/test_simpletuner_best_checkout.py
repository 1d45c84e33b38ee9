"""keep_best in the real SimpleTuner, on the CPU. STEPFORGE_SIMPLETUNER names the checkout, as for its other tests."""

import json
import os
import re

import pytest
import torch
from other_trainers import SimpleTuner
from PIL import Image
from safetensors.torch import load_file

from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Scores
from support import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get(SimpleTuner.variable()), reason="no checkout")]
ON = {"keep_best": "true", "keep_best_every": 2}
LORA = "pytorch_lora_weights.safetensors"
NOISY = dict(caption_dropout_probability=0.5, gradient_accumulation_steps=2, use_ema=True, input_perturbation=0.1)


class WithHeldOut(SimpleTuner):
    def prepare(self):
        (self.folder / "held").mkdir()
        for number, colour in enumerate(("red", "navy")):
            Image.new("RGB", (64, 64), colour).save(self.folder / f"held/{number}.png")
            (self.folder / f"held/{number}.txt").write_text(f"{colour}\nplain")
        preset = dict(target_module=["Attention"])
        lokr = dict(algo="lokr", multiplier=1.0, linear_dim=4, linear_alpha=1, factor=4, apply_preset=preset)
        (self.folder / "lycoris.json").write_text(json.dumps(lokr))
        super().prepare()

    def write(self, folder, *arguments, held_out=True, **more):
        path = super().write(folder, *arguments, lycoris_config=str(self.folder / "lycoris.json"), **more)
        images, texts = json.loads((folder / "data.json").read_text())
        held = dict(id="held", dataset_type="eval", instance_data_dir=str(self.folder / "held"), repeats=0)
        held = images | held | dict(cache_dir_vae=str(self.folder / "held-latents"), disabled=not held_out)
        (folder / "data.json").write_text(json.dumps([images, texts, held]))
        return path


TRAINER = WithHeldOut


def record_of(run):
    return Scores.read(run.folder / "output/best.scores.json")


def tensors_in(folder):
    files = sorted(path for path in folder.rglob("*.safetensors") if "best" not in path.relative_to(folder).parts)
    return [tensor for path in files for _, tensor in sorted(load_file(path).items())]


@pytest.mark.parametrize(
    ("optimizer", "arguments", "job", "files"),
    [
        ("torch-adamw", {"eps": 0.001}, NOISY | dict(lora_dropout=0.2, eval_steps_interval=3), [LORA]),
        ("stepforge-adamw", {"ema_decay": 0.9}, {}, [LORA]),
        ("prodigy", {}, dict(lora_type="lycoris"), ["lycoris_config.json", LORA]),
        ("torch-adamw", {}, dict(model_type="full", use_ema=True), ["unet"]),
    ],
)
def test_it_changes_no_bit_of_a_run_or_its_resumption(trainer, optimizer, arguments, job, files):
    for steps in (3, 6):
        plain = trainer.train("plain", optimizer, arguments, steps=steps, **job)
        kept = trainer.train("kept", optimizer, ON | arguments, steps=steps, **job)
        assert "keep_best failed" not in kept.log and kept.is_ours == plain.is_ours
        assert_same(kept.last, plain.last)
        assert_same(tensors_in(kept.folder / "output"), tensors_in(plain.folder / "output"))
    record, output = record_of(kept), kept.folder / "output"
    assert [score.step for score in record.scores] == [0, 2, 3, 4, 6] and "has no average" not in kept.log
    assert (record.last.step, len(record.last.losses)) == (6, 2)
    assert sorted(path.name for path in (output / "best").iterdir()) == files
    assert "stepforge-best.pt" in (output / "checkpoint-6/checkpoint_manifest.json").read_text()


def test_the_saved_files_load_and_have_the_recorded_losses(trainer):
    """A run that starts from a file scores it first. Dropped captions and perturbed inputs must not count."""
    first = trainer.train("first", "stepforge-adamw", ON | {"ema_decay": 0.9}, rate=0.02, checkpoints_total_limit=1)
    record = record_of(first)
    assert record.best.losses != record.last.losses
    for name, score in (("best", record.best), ("", record.last)):
        start = dict(
            init_lora=str(first.folder / "output" / name / LORA), init_lora_step=0, resume_from_checkpoint=None
        )
        again = trainer.train(f"from-{name}", "torch-adamw", ON, steps=1, **start, **NOISY)
        torch.testing.assert_close(record_of(again).scores[0].losses, score.losses, rtol=1e-6, atol=0)


def test_patience_ends_the_run_with_its_usual_files(trainer):
    run = trainer.train("run", "torch-adamw", ON | {"keep_best_every": 1, "patience": 2}, rate=1.0, steps=40)
    record = record_of(run)
    assert (record.ended, record.planned) == (OUT_OF_PATIENCE, 40) and len(run.steps) == record.best.step + 2
    saved = torch.cat([each.flatten() for each in trainer.saved(run).values()])
    assert torch.equal(saved.sort().values, torch.cat([each.flatten() for each in run.last]).sort().values)


def test_without_held_out_images_it_is_refused_with_an_entry_that_works(trainer):
    run = trainer.train("run", "torch-adamw", ON, held_out=False, fails=True)
    assert not run.steps and "Load VAE" not in run.log
    entry = json.loads(re.search(r"in that file: (\{.*?\})", run.log)[1])
    entry |= {"instance_data_dir": str(trainer.folder / "held")}
    path = trainer.runs / "data.json"
    path.write_text(json.dumps([*json.loads((run.folder / "data.json").read_text()), entry]))
    assert (
        len(record_of(trainer.train("cured", "torch-adamw", ON, steps=2, data_backend_config=str(path))).best.losses)
        == 2
    )
