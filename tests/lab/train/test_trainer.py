"""`stepforge train`, on models that the tests make."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from peft import PeftModel
from PIL import Image

from stepforge import load_checkpoint, registry
from stepforge.cli import main
from stepforge.lab.runs import RunFolder
from stepforge.lab.train import data
from stepforge.lab.train.session import Session, rate_factor
from stepforge.options.training import TrainSettings
from stepforge.presets import read_preset
from support import assert_same
from trainer_files import SAMPLES, sample

BRIEF = ["steps=6", "batch_size=4", "samples=2", "sample_steps=2", "compile=false"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def pretrained(tmp_path):
    blocks = dict(down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2, block_out_channels=(8, 8))
    unet = UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, dropout=0.1, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "base")
    (tmp_path / "photos" / "more").mkdir(parents=True)
    for name, mode in (("a.JPG", "RGB"), ("b.png", "RGBA"), ("more/c.png", "L"), ("d.png", "P"), ("e.png", "I;16")):
        Image.effect_noise((20, 12), 60).convert(mode).save(tmp_path / "photos" / name)
    (tmp_path / "photos" / "a.txt").write_text("a caption")
    return ["model=base", "data=photos"]


@pytest.mark.slow
def test_the_default_job_learns_and_writes_its_files_beside_earlier_runs(tmp_path):
    assert main(["train", "steps=60", "batch_size=16", "sample_steps=2"]) == 0
    first = tmp_path / "runs" / "run-001"
    before = (first / "checkpoint.pt").read_bytes()
    assert main(["train", *BRIEF]) == 0
    assert (first / "checkpoint.pt").read_bytes() == before
    assert {path.name for path in first.iterdir()} - {".lock"} == {
        "checkpoint.pt",
        "config.json",
        "loss.png",
        "model",
        "samples.png",
    }
    losses = load_checkpoint(first / "checkpoint.pt")["losses"]
    assert sum(losses[-10:]) < 0.7 * sum(losses[:10])
    config = json.loads((first / "config.json").read_text())
    assert (config["steps"], config["optimizer"]["compile"], config["optimizer"]["beta2"]) == (60, "auto", 0.99)
    assert DDPMPipeline.from_pretrained(first / "model").unet.config.sample_size == 8


@pytest.mark.slow
def test_a_lora_is_saved_so_that_peft_can_load_it(pretrained, tmp_path):
    assert main(["train", "lora-muon", *pretrained, *BRIEF, "lora_rank=2", "lora_alpha=8", "learning_rate=0.01"]) == 0
    session = Session(read_preset("runs/run-001/config.json"))
    session.load_state_dict(load_checkpoint("runs/run-001/checkpoint.pt"))
    assert all("lora_" in name for name in session.model.trained_weights())
    assert len(session.images.pixels) == 5
    unet, image = UNet2DModel.from_pretrained(tmp_path / "base" / "unet"), torch.ones(1, 3, 8, 8)
    untuned = unet(image, 5).sample
    PeftModel.from_pretrained(unet, "runs/run-001/lora")
    torch.testing.assert_close(unet.eval()(image, 5).sample, session.model.unet.eval()(image, 5).sample)
    assert not torch.allclose(unet(image, 5).sample, untuned, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        ["lora-prodigy", "lora_rank=2", "precision=bf16", "accumulation=2", "kourkoutas_beta=true"],
        ["lowest-memory", "accumulation=2", "learning_rate=1e-3"],
        ["lora-muon", "schedule=linear", "warmup_steps=4"],
    ],
)
def test_ctrl_c_saves_and_the_run_resumes_exactly(job, pretrained, monkeypatch, capsys, tmp_path):
    assert main(["train", *job, *pretrained, *BRIEF]) == 0
    real_draw = data.Images.draw

    def interrupted(self, seed, start, count):
        if start == 8:
            signal.raise_signal(signal.SIGINT)
        return real_draw(self, seed, start, count)

    with monkeypatch.context() as patch:
        patch.setattr(data.Images, "draw", interrupted)
        assert main(["train", *job, *pretrained, *BRIEF]) == 130
    assert "resume=" in capsys.readouterr().err
    monkeypatch.chdir("photos")
    assert main(["train", "resume=../runs/run-002"]) == 0
    assert_same(*(load_checkpoint(tmp_path / "runs" / run / "checkpoint.pt") for run in ("run-001", "run-002")))


DIES_WHILE_SAVING = """
import os, sys, torch
from stepforge.cli import main

def save(content, stream, real=torch.save):
    if len(content["losses"]) == 4:
        stream.write(b"PK half a file")
        stream.flush()
        os._exit(9)
    real(content, stream)

torch.save = save
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_kill_while_saving_leaves_the_last_checkpoint_good():
    done = subprocess.run(
        [sys.executable, "-c", DIES_WHILE_SAVING, "train", *BRIEF, "save_every=2"], capture_output=True
    )
    assert done.returncode == 9
    assert len(load_checkpoint("runs/run-001/checkpoint.pt")["losses"]) == 2
    assert main(["train", "resume=latest", "steps=7", "weight_decay=0.5"]) == 0
    saved = load_checkpoint("runs/run-001/checkpoint.pt")
    assert (len(saved["losses"]), saved["optimizer"]["param_groups"][0]["weight_decay"]) == (7, 0.5)
    assert not [name for name in os.listdir("runs/run-001") if name.endswith(".partial")]  # noqa: PTH208


def trained_weights(*overrides):
    session = Session(read_preset("quickstart", [*BRIEF, "eps=1", *overrides]))
    for _ in range(3):
        session.step()
    return torch.cat([weight.flatten() for weight in session.model.trained_weights().values()])


@pytest.mark.slow
def test_the_fused_back_pass_trains_the_same_weights_and_clipping_acts():
    plain = trained_weights("max_grad_norm=0", "accumulation=2")
    torch.testing.assert_close(trained_weights("fused_back_pass=true", "accumulation=2"), plain, rtol=0, atol=1e-7)
    assert (trained_weights("max_grad_norm=0.01", "accumulation=2") - plain).abs().max() > 1e-4


def test_schedules():
    factors = {
        name: [rate_factor(TrainSettings(steps=6, warmup_steps=2, schedule=name), step) for step in range(6)]
        for name in ("constant", "linear", "cosine")
    }
    assert factors["constant"] == [0.5, 1, 1, 1, 1, 1]
    assert factors["linear"] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors["cosine"] == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


def test_each_epoch_shows_each_image_once():
    images = data.Images(torch.zeros(5, 1, 1, 1, dtype=torch.uint8), torch.arange(5))
    order = torch.cat([images.draw(0, start, 3)[1] for start in range(0, 15, 3)]).view(3, 5)
    assert order.sort().values.tolist() == [[0, 1, 2, 3, 4]] * 3
    assert len(order.unique(dim=0)) > 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data=nowhere"], "no folder"),
        (["data=base"], "no images"),
        (["data=broken"], "x.png is not a readable image"),
        (["model=photos"], "could not be loaded"),
        (["lora_rank=2", "lora_targets=to_x"], "'to_x'"),
        (["resolution=7"], "multiple of 2"),
        (["device=quantum"], "'quantum' cannot be used"),
        (["fused_back_pass=true", "max_grad_norm=1"], "Switch one off"),
    ],
)
def test_a_job_that_cannot_run_says_why_and_leaves_no_folder(overrides, message, pretrained, capsys, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "x.png").write_text("not an image")
    assert main(["train", *BRIEF, *overrides]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("job", [["SCHEDULE_FREE_ADAMW"], ["profile-lion", "lookahead=true", "lookahead_k=2"]])
def test_a_librarys_or_a_wrapped_optimizer_resumes_exactly(job, tmp_path):
    job = ["train", *job, *BRIEF, "no_schedule=true"]
    assert main([*job, "steps=3"]) == main(["train", "resume=latest", "steps=6"]) == main(job) == 0
    assert_same(*(load_checkpoint(f"runs/run-00{number}/checkpoint.pt")["weights"] for number in (1, 2)))


@pytest.mark.slow
def test_another_trainers_file_trains_and_no_schedule_holds_the_rate(tmp_path):
    arguments = 'optimizer_args = ["relative_step=False"]'
    (tmp_path / "kohya.toml").write_text(f'optimizer_type = "Adafactor"\nlearning_rate = 0.003\n{arguments}')
    session = Session(read_preset("kohya.toml", [*BRIEF, "no_schedule=true"]))
    for _ in range(3):
        session.step()
    assert (type(session.optimizer).__name__, session.optimizer.param_groups[0]["lr"]) == ("Adafactor", 0.003)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_from_each_trainer_trains_with_its_optimizer(name, pretrained, tmp_path, capsys):
    expected = SAMPLES[name]
    if not registry.get(expected.optimizer).is_available:
        pytest.skip("its library is not installed")
    assert main(["train", str(sample(name, tmp_path)), *pretrained, *BRIEF, "steps=2", "samples=0"]) == 0
    assert f"for {expected.trainer}." in capsys.readouterr().err
    config = read_preset(RunFolder(tmp_path / "runs" / "run-001").config).optimizer
    assert config.optimizer == expected.optimizer
    assert {key: config.settings()[key] for key in expected.settings} == expected.settings


@pytest.mark.slow
def test_compare_gives_each_preset_the_same_run(tmp_path, capsys):
    names = ["ADAMW+lr=1e-3", "ADAMW_ADV+lr=1e-3+beta2=0.999+weight_decay=0.01", "lowest-memory+lr=0"]
    assert main(["compare", *names, "steps=4", "batch_size=256", "compile=false", "--seeds", "2"]) == 0
    trials = json.loads((tmp_path / "runs/run-001/compare.json").read_text())
    losses = [trial["held_out_losses"] for trial in trials]
    assert losses[0] == losses[1] != losses[3] == losses[4]
    assert losses[0][-1] < losses[2][-1] == losses[2][0]
    assert [round(trial["state_bytes_per_weight"]) for trial in trials[:3]] == [8, 8, 0]
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[2:]] == names
    assert Image.open(tmp_path / "runs/run-001/compare.png").width > 500
    assert main(["compare", "ADAMW+steps=3", "LION"]) == 2
    assert "steps is 3 in ADAMW+steps=3 and 2400 in LION" in capsys.readouterr().err
