"""Time, state and traffic of a sharded step, on real CPU processes over gloo."""

import json
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from stepforge.core.sharding import own_part
from stepforge.errors import ConfigError
from stepforge.lab.bench import cases, meters
from stepforge.lab.bench.contenders import Contender, Tensors
from stepforge.lab.bench.race import WARM_UP_STEPS
from stepforge.notices import silenced

_CPU = torch.device("cpu")
_BLOCKS: cases.Shapes = [*[(512, 512)] * 4, (2048, 512), (512, 2048), *[(512,)] * 4] * 12  # of a transformer
_CASES = ("adamw", "adamw-8bit", "prodigy", "adafactor", "prodigy-plus", "factored", "muon")


def sharding(names: Sequence[str], device: torch.device, steps: int) -> list[dict[str, Any]]:
    """Rank 0's step on two CPU ranks. AdamW's targets are 1.1 times torch's fused one, and 2 collective calls."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise ConfigError("The sharding study needs torch.distributed with gloo, which this build of torch lacks.")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder), steps), 2)  # type: ignore[attr-defined]
        rows: list[dict[str, Any]] = json.loads((Path(folder) / "rows.json").read_text())
    return rows


def _rank(rank: int, folder: Path, steps: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh, lora = init_device_mesh("cpu", (2,)), "sdxl-lora-r16"
    jobs = [*(("blocks", _BLOCKS, case) for case in _CASES), (lora, cases.workloads()[lora], "adamw")]
    with silenced():
        rows = [{"workload": name, "case": case, **_race(shapes, case, mesh, steps)} for name, shapes, case in jobs]
    if rank == 0:
        (folder / "rows.json").write_text(json.dumps(rows))
    dist.destroy_process_group()


def _race(shapes: cases.Shapes, case_name: str, mesh: Any, steps: int) -> dict[str, Any]:
    from torch.distributed.tensor import Shard

    case, weights = cases.CASES[case_name], sum(map(math.prod, shapes))
    tensors = Tensors(shapes, case, _CPU, lambda whole: own_part(whole, mesh, [Shard(0)]))
    ours, peer = (Contender(name, case, tensors.params) for name in (cases.OURS_COMPILED, cases.TORCH_FUSED))
    times: dict[Contender, list[float]] = {ours: [], peer: []}
    for _ in range(WARM_UP_STEPS + steps):
        before = ours.optimizer.traffic
        for contender, measured in times.items():
            tensors.give_fresh_gradients()
            dist.barrier()
            measured.append(meters.seconds(contender.step, _CPU))
    traffic = {key: value - before[key] for key, value in ours.optimizer.traffic.items()}
    ms, peer_ms = (1e3 * statistics.median(each[WARM_UP_STEPS:]) for each in times.values())
    return {
        "ms": ms,
        "time / torch fused": ms / peer_ms,
        "state B/param": ours.state_bytes / weights,
        "collectives": traffic["collectives"],
        "bytes sent": traffic["bytes"],
        "sent B/param": traffic["bytes"] / weights,
    }
