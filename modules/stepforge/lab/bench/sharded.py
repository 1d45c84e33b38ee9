"""State and traffic of a sharded step, counted on real processes over gloo."""

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stepforge.errors import ConfigError
from stepforge.factory.memory import state_bytes
from stepforge.lab.bench import cases
from stepforge.lab.bench.contenders import build_optimizer

_BLOCK = [(512, 512)] * 4 + [(2048, 512), (512, 2048)] + [(512,)] * 4
_SHAPES = _BLOCK * 12


def sharding(names: Sequence[str], device: torch.device, steps: int) -> list[dict[str, Any]]:
    """Rank 0's state and traffic in one step, for 12 bf16 transformer blocks of width 512 (120 tensors)."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise ConfigError("The sharding study needs torch.distributed with gloo, which this build of torch lacks.")
    rows = []
    for world in (2, 3):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_rank, (world, Path(folder)), world)  # type: ignore[attr-defined]
            rows += json.loads((Path(folder) / "rows.json").read_text())
    return rows


def _rank(rank: int, world: int, folder: Path) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, ones

    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), world)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    mesh, weights, rows = init_device_mesh("cpu", (world,)), sum(map(math.prod, _SHAPES)), []
    for case in ("adamw", "prodigy", "muon"):
        params = [
            torch.nn.Parameter(ones(shape, dtype=torch.bfloat16, device_mesh=mesh, placements=[Shard(0)]))
            for shape in _SHAPES
        ]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = build_optimizer(cases.OURS_EAGER, cases.CASES[case], params)
        optimizer.step()
        rows.append(
            {
                "ranks": world,
                "case": case,
                "state B/param": state_bytes(optimizer) / weights,
                "collectives": optimizer.traffic["collectives"],
                "bytes sent": optimizer.traffic["bytes"],
                "sent B/param": optimizer.traffic["bytes"] / weights,
            }
        )
    if rank == 0:
        (folder / "rows.json").write_text(json.dumps(rows))
    dist.destroy_process_group()
