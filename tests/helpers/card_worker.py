"""Shards and replicas on one card: two ranks over gloo, or one over NCCL, which allows no more on a card."""

import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh

import replica_worker
import sharded_worker as shards
from ranks import join, report_checks
from stepforge import StepforgeWarning
from support import step_each

CASES = ["ADAMW", "ADAMW-additions", "PRODIGY_ADV", "MUON_ADV", "POLORA", "LION_ADV-extras", *shards.COMPACT[:5]]


def checks(world, folder=None, mesh=None):
    same = partial(shards.as_one_process, mesh, compiles="auto")
    named = {case: partial(same, case) for case in CASES}
    for case in ("ADAMW_8BIT", "ADAFACTOR-scaled"):
        named[f"hooks {case}"] = partial(same, case, take_step=step_each)
        named[f"offloaded {case}"] = partial(same, case, offload_state=True)
        named[f"bf16 {case}"] = partial(same, case, torch.bfloat16)
        named[f"resumed {case}"] = partial(shards.resumes_bit_for_bit, mesh, case, folder)
    named["together"] = partial(shards.exchanges_sums_together, mesh)
    named["missing gradients"] = partial(shards.follows_missing_gradients, mesh)
    replicas = replica_worker.checks(2) if world > 1 else {}
    return named | {f"DDP {name}": replicas[name] for name in replicas if "kohya" not in name}


if __name__ == "__main__":
    warnings.simplefilter("error", StepforgeWarning)
    rank, world, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    torch.cuda.set_device(0)
    torch.zeros(1, device="cuda")  # or the mesh would give each rank a card of its own
    join(rank, world, folder, "gloo" if world > 1 else "nccl")
    replica_worker.Model.device = "cuda"
    report_checks(checks(world, folder, init_device_mesh("cuda", (world,))), rank, world, folder)
