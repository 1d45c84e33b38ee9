"""Time, graph count and peak memory."""

import gc
import os
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def seconds(action: Callable[[], object], device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    action()
    _synchronize(device)
    return time.perf_counter() - start


def graphs_so_far() -> int:
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])


def launch_word(device: torch.device) -> str:
    """What `compiled_launches` counts there."""
    return "sweeps" if device.type == "cpu" else "launches"


def host_copies(action: Callable[[], object]) -> int:
    """How many tensors `action` copies from one place in host memory to another."""
    with _CopyCounter() as counter:
        action()
    return int(counter.count)


class _CopyCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func is torch.ops.aten.copy_.default and args[0].is_cpu and args[1].is_cpu
        return func(*args, **(kwargs or {}))


def peak_bytes(action: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator holds during `action`, above what it held before."""
    gc.collect()  # or an earlier optimizer, freed meanwhile, would be taken off the peak
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        action()
    assert profile.kineto_results is not None
    events = sorted(
        (each.start_ns(), each.nbytes()) for each in profile.kineto_results.events() if each.name() == "[memory]"
    )
    return max(accumulate((size for _, size in events), initial=0))


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
