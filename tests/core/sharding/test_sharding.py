"""Real processes on gloo over loopback, against one process. The checks are in sharded_worker.py."""

import subprocess
import sys

import pytest
import torch

import sharded_worker
from ranks import ENVIRONMENT, assert_checks_pass, needs_ranks
from stepforge import ConfigError, load_checkpoint
from stepforge.cli import main
from stepforge.lab.train.ranks import join_ranks
from support import gap

pytestmark = needs_ranks


def test_every_check_passes_on_two_three_and_four_ranks(tmp_path):
    for world in (2, 3, 4):
        assert_checks_pass(sharded_worker, world, tmp_path)
    with pytest.warns(UserWarning, match="single process"):
        for case in (*sharded_worker.RESUMED, *sharded_worker.COMPACT):
            sharded_worker.through_dcp(None, case, tmp_path, saving=False)


def test_several_cpu_processes_on_torch_2_6_are_refused_with_the_version_to_get(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    with pytest.raises(ConfigError, match=r"needs torch 2\.7, and this is torch 2\.6\.0"), join_ranks("cpu"):
        pass


@pytest.mark.skipif(not sharded_worker.FSDP_ON_CPU, reason="FSDP2 on a CPU needs torch 2.7")
def test_torchrun_trains_saves_and_resumes_as_one_process_that_accumulates(tmp_path, monkeypatch):
    def torchrun(*arguments):
        launch = ["--standalone", "--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2"]
        command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "stepforge", "train", *arguments]
        done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-3000:]
        assert done.stdout.count("Results are in") == 1

    monkeypatch.chdir(tmp_path)
    job = ["PRODIGY_ADV", "d0=1e-3", "eps=1e-4", "batch_size=2", "samples=1", "sample_steps=1", "no_schedule=true"]
    torchrun(*job, "steps=2")
    halfway = load_checkpoint("runs/run-001/checkpoint.pt")["weights"]
    torchrun("resume=latest", "steps=4")
    assert main(["train", *job, "steps=4", "accumulation=2"]) == 0
    ranks, alone = (load_checkpoint(f"runs/run-00{number}/checkpoint.pt") for number in (1, 2))
    assert gap(ranks["weights"].values(), alone["weights"].values(), halfway.values()) < 1e-3
    torch.testing.assert_close(ranks["losses"], alone["losses"], rtol=1e-4, atol=0)
    assert (tmp_path / "runs/run-001/samples.png").exists()
