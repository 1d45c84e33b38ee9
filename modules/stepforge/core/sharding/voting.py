"""Makes sure that either all ranks take a step, or none does."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from stepforge.core.sharding.stand_ins import Sharding
from stepforge.engine.shards import HOST, carrier
from stepforge.errors import NonFiniteGradientError, StepError

_FAILED, _BAD_GRADIENT = 1, 2


@contextmanager
def together(sharding: Sharding, device: torch.device, work: str = "") -> Iterator[None]:
    """If the block raises on one rank, it raises on all. Ranks that were given other `work` raise too.

    The ranks vote before each collective call and at the end, and one that has failed joins the next vote. Votes use
    torch.distributed's CPU back end if there is one. Without torch.distributed, the block runs as in one process.
    """
    collectives, mesh = sharding.collectives, sharding.mesh
    if collectives.before is not None or not (dist.is_available() and dist.is_initialized()):
        yield
        return
    groups = mesh.get_all_groups() if mesh is not None else [None]
    digest, settled = zlib.crc32(work.encode()), False
    ballots = [torch.zeros(3, dtype=torch.int64, device=carrier(group, HOST, device)) for group in groups]

    def vote(outcome: int = 0) -> None:
        nonlocal settled
        settled = True
        count = torch.tensor([outcome, digest, -digest], device="cpu")
        for group, ballot in zip(groups, ballots, strict=True):
            count = ballot.copy_(count)
            dist.all_reduce(count, dist.ReduceOp.MAX, group=group)
        worst, highest, lowest = count.tolist()
        if outcome:
            return
        if worst == _BAD_GRADIENT:
            raise NonFiniteGradientError("Another rank has a bad gradient. No step was taken.")
        if worst or highest != -lowest:
            cause = "It failed on another rank" if worst else "The ranks have gradients for different parameters"
            raise StepError(f"{cause}, so no rank took the step.")
        settled = False

    collectives.before = vote
    try:
        yield
        vote()
    except BaseException as error:
        if not settled:
            vote(_BAD_GRADIENT if isinstance(error, NonFiniteGradientError) else _FAILED)
        raise
    finally:
        collectives.before = None
