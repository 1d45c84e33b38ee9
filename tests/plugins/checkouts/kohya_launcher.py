"""Runs in the trainer's environment: `kohya_launcher.py TRAINER CHECKOUT`, with one job on each line of its input.

Importing torch and diffusers takes longer than a run, so that happens once and each job is a fork. Neither stepforge
nor the trainer is imported before the fork. The job's exit code is the answer.
"""

import json
import multiprocessing
import os
import runpy
import socket
import sys
from pathlib import Path

import kohya_models
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TRAINER, CHECKOUT = sys.argv[1], Path(sys.argv[2])


def scalars(folder):
    found = {}
    for path in folder.rglob("events.out.*"):
        events = EventAccumulator(str(path)).Reload()
        found |= {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return found


def work(rank, environment, script, arguments, attach, folder):
    os.environ |= environment and environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    arguments = [each.replace("{rank}", str(rank)) for each in arguments]
    with Path(folder, "log.txt").open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if attach:
        import stepforge_hook

        stepforge_hook.attach(attach)
    sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "src")]
    name = TRAINER.replace("-", "_")
    getattr(kohya_models, f"shrink_{name}")()
    if script == "models":
        torch.manual_seed(0)
        getattr(kohya_models, f"write_{name}")(Path.cwd())
    else:
        sys.argv = [str(CHECKOUT / script), *arguments]
        runpy.run_path(sys.argv[0], run_name="__main__")
        Path(folder, "scalars.json").write_text(json.dumps(scalars(Path(folder))))


def environment_for(ranks):
    """What torchrun would set for all ranks."""
    if ranks == 1:
        return {}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, ACCELERATE_USE_CPU="true", **sizes)


if __name__ == "__main__":
    sys.dont_write_bytecode = True  # the checkout stays as it is
    for line in sys.stdin:
        job, fork = json.loads(line), multiprocessing.get_context("fork").Process
        environment = environment_for(ranks := job.pop("ranks", 1))
        processes = [fork(target=work, args=(rank, environment), kwargs=job) for rank in range(ranks)]
        for each in processes:
            each.start()
        for each in processes:
            each.join()
        print(max(abs(each.exitcode) for each in processes), flush=True)
