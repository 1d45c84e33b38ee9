"""What diagnostics cost."""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from stepforge.lab.bench import cases, meters
from stepforge.lab.bench.contenders import Contender, Tensors
from stepforge.notices import silenced
from stepforge.options.defaults import DIAGNOSTICS_DEFAULTS

_LORA = "sdxl-lora-r16"
_ROWS = (
    *((_LORA, case, cases.OURS_COMPILED) for case in ("adamw", "prodigy", "adafactor", "int8", "step-parameter")),
    ("sd15-down-full", "adamw", cases.OURS_COMPILED),
    ("tiny-tensors", "adamw", cases.OURS_COMPILED),
    (_LORA, "adamw", cases.OURS_EAGER),
)
_INTERVAL = 3


def diagnostics(names: Sequence[str], device: torch.device, steps: int) -> list[dict[str, Any]]:
    """Steps with diagnostics, against those without. The last column spreads a record over the default interval."""
    rows = []
    for workload, case, name in _ROWS:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, silenced():
            off, between, recorded = _times(cases.workloads()[workload], cases.CASES[case], name, folder, device, steps)
        rows.append(
            {
                "workload": workload,
                "case": case,
                "contender": name,
                "off ms": off * 1e3,
                "between records": between / off,
                "a recorded step": recorded / off,
                "added %": 100 * (recorded - between) / off / DIAGNOSTICS_DEFAULTS["diagnostics_every"],
            }
        )
    return rows


def _times(
    shapes: cases.Shapes, case: cases.Case, name: str, folder: str, device: torch.device, records: int
) -> list[float]:
    """Medians, of two optimizers that take turns on the same weights."""
    tensors = Tensors(shapes, case, device)
    on = {"diagnostics": True, "diagnostics_every": _INTERVAL, "diagnostics_dir": folder}
    plain = Contender(name, case, tensors.params)
    watched = Contender(name, replace(case, arguments={**case.arguments, **on}), tensors.params)
    off, between, recorded = times = list[float](), list[float](), list[float]()
    for step in range(1, _INTERVAL * (records + 1) + 1):
        for contender, kept in ((plain, off), (watched, between if step % _INTERVAL else recorded)):
            tensors.give_fresh_gradients()
            seconds = meters.seconds(contender.step, device)
            if step > _INTERVAL:
                kept.append(seconds)
    return list(map(statistics.median, times))
