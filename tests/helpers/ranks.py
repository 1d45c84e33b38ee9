"""Starts real processes that meet over gloo on this machine."""

import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta

import pytest
import torch.distributed as dist

ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
needs_ranks = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="FSDP2 is not offered on Windows")]


def run_ranks(worker, world, folder, timeout=600):
    """Run the module's file with a rank, the number of ranks and the folder. Returns the exit statuses."""
    command = [sys.executable, worker.__file__]
    ranks = [subprocess.Popen([*command, str(rank), str(world), folder], env=ENVIRONMENT) for rank in range(world)]
    try:
        return [process.wait(timeout=timeout) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def join(rank, world, folder, backend="gloo"):
    """As torchrun would, but through a file."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(world)))
    os.environ["LOCAL_WORLD_SIZE"] = str(world)
    sys.modules["tensorboard"] = None
    store = dist.FileStore(str(folder / f"store-{world}"), world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=120))


def report_checks(checks, rank, world, folder):
    """On each rank: call every function of the dict, and save what it raised."""
    failures = {}
    for name, check in checks.items():
        try:
            check()
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        (folder / f"checks-{world}-{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


def assert_checks_pass(worker, world, folder):
    """The worker module has `checks(world)`, and passes them to `report_checks`."""
    codes = run_ranks(worker, world, folder)
    for rank in range(world):
        results = json.loads((folder / f"checks-{world}-{rank}.json").read_text())
        failed = [f"{name}, on rank {rank} of {world}:\n{text}" for name, text in results.items() if text]
        assert not failed, "\n".join(failed)
        assert results.keys() == worker.checks(world).keys()
    assert not any(codes)
