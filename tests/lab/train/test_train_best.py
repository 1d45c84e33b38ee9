"""`stepforge train keep_best=true`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline
from PIL import Image

from stepforge import load_checkpoint
from stepforge.cli import main
from stepforge.diagnostics.scores import Scores
from stepforge.lab.train import data
from stepforge.lab.train.session import Session
from stepforge.presets import read_preset
from support import assert_same

JOB = ["data=photos", "resolution=4", "batch_size=4", "samples=0", "compile=false", "schedule=constant"]
JOB += ["warmup_steps=0", "keep_best=true", "keep_best_every=2"]
RUN = Path("runs/run-001")


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 4, 4, 3), np.uint8)):
        Image.fromarray(pixels).save(f"photos/{number:02}.png")


def losses_in(run):
    return [each.losses for each in Scores.read(Path(run, "best.scores.json")).scores]


def test_it_trains_on_the_sweeps_share_as_if_unscored_and_resumes(capsys):
    assert main(["train", *JOB, "steps=8"]) == 0
    assert "holds out 2 of the 20 images" in capsys.readouterr().err
    plain = Session(read_preset(RUN / "config.json", ["keep_best=false", "keep_best_every=null"]))
    plain.images, _ = plain.images.split(data.HELD_OUT_SHARE)
    assert [plain.step() for _ in range(8)] == load_checkpoint(RUN / "checkpoint.pt")["losses"]
    assert_same(load_checkpoint(RUN / "checkpoint.pt")["weights"], plain.model.trained_weights())
    assert DDPMPipeline.from_pretrained(RUN / "best").unet.config.sample_size == 4 and (RUN / "model").is_dir()
    assert main(["train", *JOB, "steps=4"]) == main(["train", "resume=latest", "steps=8"]) == 0
    assert losses_in("runs/run-002") == losses_in(RUN)
    assert main(["report", str(RUN)]) == 0 and (RUN / "report.html").is_file()


def test_patience_ends_the_run_with_its_model_and_a_resume_does_not_go_on():
    assert main(["train", *JOB, "steps=400", "lr=0.01", "keep_best_decay=0", "patience=1"]) == 0
    steps = len(load_checkpoint(RUN / "checkpoint.pt")["losses"])
    assert steps < 400 and (RUN / "model").is_dir() and Scores.read(RUN / "best.scores.json").ended == "patience"
    assert main(["train", "resume=latest"]) == 0
    assert len(load_checkpoint(RUN / "checkpoint.pt")["losses"]) == steps and not list(RUN.glob("*.bak"))


def test_it_cannot_begin_on_images_that_the_run_has_seen(capsys):
    assert main(["train", *JOB[:-2], "steps=1"]) == 0
    assert main(["train", "resume=latest", "steps=2", "keep_best=true"]) == 2
    assert "start a new run" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32" or torch.__version__ < "2.7", reason="needs FSDP2 on a CPU")
def test_two_ranks_keep_the_best_of_one_process_that_accumulates():
    launch = "--standalone --local-addr=127.0.0.1 --rdzv-endpoint=127.0.0.1:0 --nproc-per-node=2"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), "-m", "stepforge", "train", *JOB]
    command += ["steps=6", "device=cpu"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1", **loopback}, check=True, timeout=600)
    assert main(["train", *JOB, "steps=6", "accumulation=2", "device=cpu"]) == 0
    np.testing.assert_allclose(losses_in(RUN), losses_in("runs/run-002"), rtol=1e-4)
    models = [DDPMPipeline.from_pretrained(run / "best").unet for run in (RUN, Path("runs/run-002"))]
    outputs = [model(torch.ones(1, 3, 4, 4), 500).sample for model in models]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-3)
