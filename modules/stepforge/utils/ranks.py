"""Whether there are several processes, and work that one of them does for all."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from stepforge.errors import StepforgeError

Result = TypeVar("Result")


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_first_process() -> bool:
    """Whether this process speaks for the run. Launchers tell a rank its number before it joins the others."""
    return dist.get_rank() == 0 if has_ranks() else os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def by_leader(work: Callable[[], Result], rank: int) -> Result:
    """Only rank 0 does the work. Every rank gets its result or its error, so that none is left waiting."""
    box: list[Any] = [None]
    if rank == 0:
        try:
            box[0] = work()
        except (StepforgeError, OSError) as error:
            box[0] = error
    dist.broadcast_object_list(box)
    if isinstance(box[0], Exception):
        raise box[0]
    result: Result = box[0]
    return result
