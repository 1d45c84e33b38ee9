"""What diagnostics cost."""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from stepforge.lab.bench import cases, meters
from stepforge.lab.bench.contenders import Contender, Tensors
from stepforge.notices import silenced
from stepforge.options.defaults import DIAGNOSTICS_DEFAULTS

_LORA, _DORA = "sdxl-lora-r16", "sdxl-lora-r16 as a DoRA"
_ROWS = (
    *((_LORA, case, cases.OURS_COMPILED) for case in ("adamw", "prodigy", "adafactor", "int8", "step-parameter")),
    (_DORA, "adamw", cases.OURS_COMPILED),
    ("sd15-down-full", "adamw", cases.OURS_COMPILED),
    ("tiny-tensors", "adamw", cases.OURS_COMPILED),
    (_LORA, "adamw", cases.OURS_EAGER),
)
_INTERVAL = 3


class _Lora(nn.Module):
    """With kohya's attributes, so that each record measures its change to the weight under it."""

    def __init__(self, down: nn.Parameter, up: nn.Parameter, base: nn.Module, is_dora: bool) -> None:
        super().__init__()
        self.lora_down, self.lora_up = nn.ParameterDict({"weight": down}), nn.ParameterDict({"weight": up})
        self.scale, self.org_forward = 1.0, base.forward
        if is_dora:
            self.dora_scale = nn.Parameter(up.new_ones(len(up), 1), requires_grad=False)


def _as_loras(params: Sequence[nn.Parameter], is_dora: bool) -> nn.Module:
    """Layers of one shape share their base weight, which is read only once."""
    pairs = [(params[down], params[up]) for down, up in cases.lora_pairs([param.shape for param in params])]
    base = cache(partial(nn.Linear, bias=False, device=params[0].device, dtype=params[0].dtype))
    return nn.ModuleList(_Lora(a, b, base(a.shape[1], len(b)), is_dora) for a, b in pairs)


def diagnostics(names: Sequence[str], device: torch.device, steps: int) -> list[dict[str, Any]]:
    """Steps with diagnostics, against those without. The last column spreads a record over the default interval."""
    rows = []
    for workload, case, name in _ROWS:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, silenced():
            off, between, recorded = _times(workload, cases.CASES[case], name, folder, device, steps)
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


def _times(workload: str, case: cases.Case, name: str, folder: str, device: torch.device, records: int) -> list[float]:
    """Of two optimizers that take turns on the same weights. Not every record is judged, so theirs is a mean."""
    shapes = _LORA if workload == _DORA else workload
    tensors = Tensors(cases.workloads()[shapes], case, device)
    _model = _as_loras(tensors.params, workload == _DORA) if shapes == _LORA else None  # the map needs it alive
    on = {"diagnostics": True, "diagnostics_every": _INTERVAL, "diagnostics_dir": folder}
    plain = Contender(name, case, tensors.params)
    watched = Contender(name, replace(case, arguments={**case.arguments, **on}), tensors.params)
    off, between, recorded = list[float](), list[float](), list[float]()
    for step in range(1, _INTERVAL * (records + 1) + 1):
        for contender, kept in ((plain, off), (watched, between if step % _INTERVAL else recorded)):
            tensors.give_fresh_gradients()
            seconds = meters.seconds(contender.step, device)
            if step > _INTERVAL:
                kept.append(seconds)
    return [statistics.median(off), statistics.median(between), statistics.mean(recorded)]
