"""One case on one workload: the contenders take turns on the same weights."""

import gc
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stepforge.lab.bench import cases, meters
from stepforge.lab.bench.cases import CASES, Case, Shapes
from stepforge.lab.bench.contenders import Contender, Copy, Tensors

# Some rules do less in their first step, and a peer's second or third may compile again.
WARM_UP_STEPS = 3


@dataclass
class Result:
    """One contender's measurements for one case and workload."""

    workload: str
    case: str
    contender: str
    median_ms: float | None = None
    graphs: int | None = None
    cold_compile_s: float | None = None
    warm_compile_s: float | None = None
    state_bytes_per_parameter: float | None = None
    extra_memory_mb: float | None = None
    failure: str | None = None
    backend: str | None = None
    launches: int | None = None  # of generated kernels in one step; on a CPU, sweeps


def race(
    workload: str,
    shapes: Shapes,
    case_name: str,
    names: Sequence[str],
    device: torch.device,
    steps: int,
    *,
    memory: bool,
) -> list[Result]:
    """Time the named contenders, which take alternating steps on the same weights."""
    torch.compiler.reset()  # so that each case counts its own graphs
    gc.collect()
    case = CASES[case_name]
    tensors = Tensors(shapes, case, device)
    results = {name: Result(workload, case_name, name) for name in names if cases.enters(name, case)}
    racers: list[Any] = []
    for name, result in results.items():
        if name != cases.COPY:
            try:
                racers.append(_warmed_up(result, case, tensors, memory=memory))
            except Exception as error:
                if name in cases.OURS:
                    raise
                result.failure = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:160]
    if cases.COPY in results and racers:
        racers.append(Copy(tensors, racers[0].state_bytes))

    times: dict[str, list[float]] = {racer.name: [] for racer in racers}
    for _ in range(steps):
        for racer in racers:
            tensors.give_fresh_gradients()
            times[racer.name].append(meters.seconds(racer.step, device))
    for name, measured in times.items():
        results[name].median_ms = statistics.median(measured) * 1e3
    return list(results.values())


def _warmed_up(result: Result, case: Case, tensors: Tensors, *, memory: bool) -> Contender:
    graphs = meters.graphs_so_far()
    contender = Contender(result.contender, case, tensors.params)
    for _ in range(WARM_UP_STEPS):
        tensors.give_fresh_gradients()
        contender.step()
    if getattr(contender.optimizer, "compile_failures", None):
        result.failure = "it fell back to eager"
    result.backend = contender.backend
    result.graphs = contender.optimizer.compiled_graphs if result.backend else meters.graphs_so_far() - graphs
    if result.backend == "generated":
        tensors.give_fresh_gradients()
        result.launches = contender.count_launches()
    result.state_bytes_per_parameter = contender.state_bytes / tensors.count
    if memory:
        result.extra_memory_mb = _extra_bytes(contender, tensors) / 2**20
    return contender


def _extra_bytes(contender: Contender, tensors: Tensors) -> int:
    """A step's peak, plus the buffers that stepforge keeps between steps."""
    tensors.give_fresh_gradients()
    held = [param.grad for param in tensors.params]  # freeing these is not the step's doing
    peak = meters.peak_bytes(contender.step, tensors.device)
    del held
    return peak + int(getattr(contender.optimizer, "buffer_bytes", 0))
