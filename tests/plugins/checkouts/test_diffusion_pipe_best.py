"""keep_best in the real diffusion-pipe, on the CPU. `pipe_on_images` says what is stood in for."""

import os

import pytest
import tomlkit
import torch
from other_trainers import DiffusionPipe
from PIL import Image
from pipe_on_images import SIDE, Entry, encoded, noised, transformer
from safetensors.torch import load_file

from stepforge.best.keeper import LEVELS
from stepforge.diagnostics.scores import FINISHED, OUT_OF_PATIENCE, Scores
from stepforge.plugins.diffusion_pipe.plugin import SEED_VARIABLE
from support import assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get(DiffusionPipe.variable()), reason="no checkout of diffusion-pipe is named"),
]
BEST = dict(keep_best=True, keep_best_every=2)
LORA = dict(type="lora", rank=4, dropout=0.1)
HELD_OUT = 3


class OnImages(DiffusionPipe):
    def prepare(self):
        generator = torch.Generator().manual_seed(0)
        for name, count, repeats in ("data", 4, 4), ("held", HELD_OUT, 2):
            (images := self.folder / name).mkdir()
            for index in range(count):
                pixels = torch.randint(256, (SIDE, SIDE, 3), generator=generator, dtype=torch.uint8)
                Image.fromarray(pixels.numpy()).resize((32, 32), Image.NEAREST).save(images / f"{index}.png")
                (images / f"{index}.txt").write_text("noise")
            dataset = dict(resolutions=[32], directory=[dict(path=str(images), num_repeats=repeats)])
            (self.folder / f"{name}.toml").write_text(tomlkit.dumps(dataset))

    def train(self, run, optimizer, arguments=None, *, ranks=1, evals=("held",), **job):
        evals = [dict(name=name, config=str(self.folder / f"{name}.toml")) for name in evals]
        usual = dict(eval_datasets=evals, eval_before_first_step=False, micro_batch_size_per_gpu=1, map_num_proc=1)
        environment = {"RANKS": str(ranks), SEED_VARIABLE: "1"}
        return super().train(run, optimizer, arguments, environment=environment, **usual | dict(rate=0.01) | job)


TRAINER = OnImages


def output_of(run):
    (folder,) = run.folder.glob("output/*")
    return folder


def scores_of(run):
    return Scores.read(output_of(run) / "best.scores.json")


def model_in(run, name):
    return load_file(output_of(run) / name / "model.safetensors")


@pytest.mark.parametrize(
    "optimizer, arguments, job",
    [
        ("adamw", {}, dict(adapter=LORA, eval_every_n_steps=3, uncond_fraction=0.5)),
        ("stepforge-lora-plus-ema", {}, dict(adapter=LORA, activation_checkpointing=True)),
        ("stepforge-adamw", dict(gradient_release=True), dict(ranks=3, pipeline_stages=3, partition_method="uniform")),
        ("adamw", {}, dict(ranks=2, adapter=LORA)),
    ],
    ids=["its-own", "ours-with-an-ema", "gradient-release-in-stages", "two-copies"],
)
def test_the_training_is_as_without_it(trainer, optimizer, arguments, job):
    plain = trainer.train("plain", optimizer, arguments, **job)
    kept = trainer.train("kept", optimizer, arguments | BEST, **job)
    for name in ("step3", "step6"):
        assert_same(model_in(kept, name), model_in(plain, name))
    scores = scores_of(kept)
    assert [(each.step, len(each.losses)) for each in scores.scores] == [(step, HELD_OUT) for step in (0, 2, 4, 6)]
    assert (scores.ended, scores.planned, scores.last.step) == (FINISHED, 6, 6)
    assert scores.best.loss < scores.scores[0].loss
    assert model_in(kept, "best").keys() == model_in(plain, "step6").keys()


def test_the_best_is_the_average_of_every_stage_and_has_the_recorded_loss(trainer):
    job = dict(ranks=2, pipeline_stages=2, save_every_n_steps=1, steps=4, rate=0.1)
    run = trainer.train("run", "adamw", BEST, **job)
    best, average = scores_of(run).best, transformer().state_dict()
    for step in range(1, best.step + 1):
        weights = model_in(run, f"step{step}")
        average = {name: each.lerp(weights[name], 9 / (10 + step)) for name, each in average.items()}
    assert best.is_average
    torch.testing.assert_close(model_in(run, "best"), average)

    (model := transformer()).load_state_dict(average)
    files = [line.split()[0] for line in scores_of(run).held_out.splitlines()]
    pixels = [torch.frombuffer(bytearray(Image.open(file).tobytes()), dtype=torch.uint8) for file in files]
    latents = encoded(torch.stack(pixels).view(-1, 32, 32, 3).permute(0, 3, 1, 2) / 255)["latents"]
    layers, losses = torch.nn.Sequential(Entry(), *model.blocks), []
    torch.manual_seed(0)
    for level in LEVELS:
        for features, (target, _) in torch.utils.data.DataLoader(
            latents[:, None], batch_size=None, collate_fn=lambda each, level=level: noised(each, level)
        ):
            losses.append((layers(features) - target).square().mean().item())
    assert best.losses == pytest.approx(torch.tensor(losses).view(len(LEVELS), -1).mean(0).tolist(), rel=1e-4)


def test_the_best_lora_loads_with_the_trainers_loader(trainer):
    first = trainer.train("first", "adamw", BEST, adapter=LORA)
    adapter = LORA | dict(init_from_existing=str(output_of(first) / "best"))
    second = trainer.train("second", "adamw", BEST, adapter=adapter, steps=1)
    assert scores_of(second).scores[0].losses == scores_of(first).best.losses


def test_a_users_save_quit_file_still_gets_the_last_weights_scored(trainer):
    (output_of(trainer.train("run", "adamw", BEST, steps=2)) / "save_quit").touch()
    scores = scores_of(run := trainer.train("run", "adamw", BEST))
    assert "Manually quitting" in run.log and (scores.ended, scores.last.step) == (FINISHED, 3)


def test_a_resumed_run_has_the_average_of_each_stage_and_trains_as_without_it(trainer):
    job = dict(ranks=2, pipeline_stages=2, adapter=LORA)
    for steps in (3, 6):
        plain = trainer.train("plain", "adamw", steps=steps, **job)
        kept = trainer.train("kept", "adamw", BEST, steps=steps, **job)
    assert_same(model_in(kept, "step6"), model_in(plain, "step6"))
    assert [each.step for each in scores_of(kept).scores] == [0, 2, 3, 4, 6] and "The best so far" in kept.log
    averages = [torch.load(path)["average"] for path in output_of(kept).glob("global_step6/stepforge-best*.pt")]
    assert [(each["first_step"], each["latest_step"]) for each in averages] == [(0, 6)] * 2


def test_patience_ends_every_rank_with_the_usual_files_even_one_that_trains_nothing(trainer, tmp_path):
    (preset := tmp_path / "mine.json").write_text(
        '{"stepforge_format": 1, "optimizer": {"optimizer": "ADAMW", "keep_best": true, "patience": 2}}'
    )
    job = dict(ranks=2, pipeline_stages=2, partition_method="manual", partition_split=[1], save_every_n_steps=500)
    run = trainer.train("run", "stepforge", dict(preset=str(preset), keep_best_every=1), steps=40, rate=1.0, **job)
    scores = scores_of(run)
    assert scores.ended == OUT_OF_PATIENCE and scores.steps < 40 and "TRAINING COMPLETE" in run.log
    assert min(scores.scores[1:], key=lambda each: each.loss).step == scores.steps - 2
    assert model_in(run, f"step{scores.steps}") and (output_of(run) / "latest").read_text().endswith(str(scores.steps))


def test_it_finishes_with_the_last_epoch_and_leaves_out_images_that_are_trained_on(trainer):
    job = dict(epochs=1, save_every_n_epochs=1, checkpoint_every_n_epochs=1, steps=99, evals=("data", "held"))
    run = trainer.train("run", "adamw", dict(keep_best=True), **job)
    scores = scores_of(run)
    assert (scores.ended, scores.planned, scores.last.step, len(scores.last.losses)) == (FINISHED, 8, 8, HELD_OUT)
    assert "does not score" in run.log


@pytest.mark.parametrize("evals, words", [((), "has no eval_datasets"), (("data",), "trains on all")])
def test_a_run_without_held_out_images_is_refused(trainer, evals, words):
    run = trainer.train("run", "adamw", BEST, evals=evals, fails=True)
    assert not run.steps and words in run.log and "eval_datasets = [{name" in run.log
    assert ("caching" in run.log) == bool(evals)
