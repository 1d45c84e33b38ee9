"""Results as rows and as a chart."""

import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from stepforge.lab.bench import cases
from stepforge.lab.bench.meters import launch_word
from stepforge.lab.bench.race import Result
from stepforge.lab.bench.scoring import Score
from stepforge.utils.files import atomic_writer
from stepforge.utils.packages import is_installed
from stepforge.utils.tables import cell


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
        vectors = torch.backends.cpu.get_cpu_capability()
        hardware = f"{name or platform.processor()}, {torch.get_num_threads()} threads, {vectors}"
    peer = f"; adv_optm {metadata.version('adv_optm')}" if is_installed("adv_optm") else ""
    return f"{hardware}; torch {torch.__version__}{peer}; Python {platform.python_version()} on {platform.system()}"


def race_rows(results: Sequence[Result], device: torch.device) -> list[dict[str, Any]]:
    """One race's results, with each one's time over torch fused's, and its speed over adv_optm's faster mode."""
    fused = next((each.median_ms for each in results if each.contender == cases.TORCH_FUSED), None)
    peers = [
        each.median_ms for each in results if each.contender in (cases.ADV_COMPILED, cases.ADV_EAGER) and each.median_ms
    ]
    return [
        {
            "contender": each.contender,
            "back end": each.backend,
            "ms": each.median_ms,
            "time / torch fused": each.median_ms / fused if fused and each.median_ms else None,
            "x adv_optm": min(peers) / each.median_ms if peers and each.median_ms else None,
            "graphs": each.graphs,
            launch_word(device): each.launches,
            "cold compile s": each.cold_compile_s,
            "warm compile s": each.warm_compile_s,
            "state B/param": each.state_bytes_per_parameter,
            "extra MB": each.extra_memory_mb,
            "failure": each.failure,
        }
        for each in results
    ]


def target_rows(scores: Sequence[Score]) -> list[dict[str, Any]]:
    return [
        {
            "row": each.row,
            "measured": each.measured,
            "at most": each.at_most,
            "unit": each.unit,
            "verdict": each.verdict,
            "ms": each.ms,
            "peer ms": each.peer_ms,
            "copy ms": each.copy_ms,
            "back end": each.backend,
            "why": each.why,
        }
        for each in scores
    ]


def save_chart(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    timed = [each for each in results if each.median_ms]
    workloads, case_names = (list(dict.fromkeys(getattr(each, key) for each in timed)) for key in ("workload", "case"))
    palette: tuple[str, ...] = ("#08519c", "#17becf", "#6baed6", "#d94801", "#fdae6b", "#31a354", "#756bb1", "#e377c2")
    palette += ("#8c564b", "#bcbd22", "#a50f15", "#006d2c", "#636363", "#969696")
    colours = dict(zip(cases.CONTENDERS, palette, strict=True))
    figure = Figure(figsize=(4.5 * len(workloads) + 2, 1.8 + 0.75 * len(case_names)), layout="constrained")
    bars = {}
    for axes, workload in zip(
        figure.subplots(1, len(workloads), squeeze=False, sharey=True)[0], workloads, strict=True
    ):
        for row, case in enumerate(case_names):
            group = [each for each in timed if (each.workload, each.case) == (workload, case)]
            for place, each in enumerate(group):
                height = 0.84 / len(group)
                middle = row - 0.42 + (place + 0.5) * height
                bars[each.contender] = axes.barh(middle, each.median_ms, height, color=colours[each.contender])
                axes.bar_label(bars[each.contender], [cell(each.median_ms)], fontsize=7, padding=2)
        axes.set(title=workload, xlabel="ms a step (log scale; shorter is better)", xscale="log")
        axes.tick_params(axis="x", which="minor", labelbottom=False)  # they would run into each other
        axes.set_yticks(range(len(case_names)), case_names)
        axes.set_ylim(len(case_names) - 0.5, -0.5)
        axes.margins(x=0.15)
    figure.legend(list(bars.values()), list(bars), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title, fontsize=9)
    with atomic_writer(path) as stream:
        figure.savefig(stream, format="png", dpi=100)
