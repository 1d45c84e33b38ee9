"""Measurements that are not a race on one workload. Each gives the rows of a table."""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from stepforge.core.fused import install_fused_back_pass
from stepforge.diagnostics.scores import BEST_IN_RUN, Scores, scores_path
from stepforge.lab.bench import cases, meters
from stepforge.lab.bench.accuracy import accuracy
from stepforge.lab.bench.contenders import Contender
from stepforge.lab.bench.diagnostics import diagnostics
from stepforge.lab.bench.race import race
from stepforge.lab.bench.sharded import sharding
from stepforge.notices import silenced
from stepforge.optimizers import AdamW_adv
from stepforge.presets import read_preset

Rows = list[dict[str, Any]]

_LORA_MODEL = "google/ddpm-cifar10-32"


def fused_back_pass(names: Sequence[str], device: torch.device, steps: int) -> Rows:
    """Peak memory of forward, backward and step, for 32 bf16 layers of 2048 x 2048."""
    rows = []
    for label, fused, factored in (
        ("step()", False, False),
        ("fused back pass", True, False),
        ("fused, factored", True, True),
    ):

        def train(fused: bool = fused, factored: bool = factored) -> None:
            layers = (torch.nn.Linear(2048, 2048, device=device, dtype=torch.bfloat16) for _ in range(32))
            model = torch.nn.Sequential(*layers)
            optimizer = AdamW_adv(model.parameters(), nnmf_factor=factored, compiled_optimizer=True)
            hooks = install_fused_back_pass(optimizer) if fused else None
            for _ in range(2):
                model(torch.ones(16, 2048, device=device, dtype=torch.bfloat16)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            if hooks:
                hooks.remove()

        train()  # compiles
        rows.append({"AdamW": label, "peak MB": meters.peak_bytes(train, device) / 2**20})
    return rows


def scaling(names: Sequence[str], device: torch.device, steps: int) -> Rows:
    """AdamW on 1,000 tensors of 16 x 1280, then on ten times as many, then on ones ten times the size."""
    sets: dict[str, cases.Shapes] = {
        "base": [(16, 1280)] * 1000,
        "10x tensors": [(16, 1280)] * 10_000,
        "10x size": [(160, 1280)] * 1000,
    }
    ours = [name for name in names if name in cases.OURS]
    results = [
        each
        for label, shapes in sets.items()
        for each in race(label, shapes, "adamw", ours, device, steps, memory=True)
    ]
    base = {each.contender: each.median_ms or 0 for each in results if each.workload == "base"}
    return [
        {
            "contender": each.contender,
            "tensors": each.workload,
            "ms": each.median_ms,
            "times the base": (each.median_ms or 0) / base[each.contender],
            "extra MB": each.extra_memory_mb,
        }
        for each in sorted(results, key=lambda each: each.contender)
    ]


def lora_training(names: Sequence[str], device: torch.device, steps: int) -> Rows:
    """Whole training steps of a rank-16 bf16 LoRA on google/ddpm-cifar10-32, at batch size 1."""
    from stepforge.lab.train import data, diffusion
    from stepforge.options.training import TrainSettings

    model = diffusion.build(TrainSettings(model=_LORA_MODEL, lora_rank=16, precision="bf16"), device)
    images = data.load_digits(model.side, model.channels)
    params = [param for param in model.unet.parameters() if param.requires_grad]
    left_out = (cases.COPY, cases.HEAVYBALL, cases.TRANSFORMERS, *cases.LIBRARIES)
    contenders = [Contender(name, cases.CASES["adamw"], params) for name in names if name not in left_out]
    times: dict[str, list[tuple[float, float]]] = {each.name: [] for each in contenders}

    def forward_and_backward() -> None:
        model.unet.zero_grad()
        model.loss(*images.draw(0, 0, 1), data.generator_for(0, "noise", 0)).backward()

    for _ in range(3 + steps):
        for each in contenders:
            times[each.name].append((meters.seconds(forward_and_backward, device), meters.seconds(each.step, device)))
    rows = []
    for name, pairs in times.items():
        whole, own = (statistics.median(map(part, pairs[3:])) * 1e3 for part in (sum, lambda pair: pair[1]))
        rows.append(
            {"contender": name, "whole step ms": whole, "optimizer ms": own, "optimizer's share %": 100 * own / whole}
        )
    return rows


def keep_best(names: Sequence[str], device: torch.device, steps: int) -> Rows:
    """What keep_best adds to the built-in trainer's default job at its default interval, in 100 times the steps."""
    from stepforge.lab.train.loop import train

    with tempfile.TemporaryDirectory() as folder, silenced():
        preset = read_preset("quickstart", ["keep_best=true", f"steps={100 * steps}", f"device={device}", "samples=0"])
        run = train(replace(preset, training={**preset.training, "output_dir": folder})).folder
        record = Scores.read(scores_path(run / BEST_IN_RUN))
    added = 100 * record.scoring_seconds / record.seconds
    return [{"steps": record.steps, "scores": len(record.scores), "training s": record.seconds, "added %": added}]


STUDIES: dict[str, Callable[[Sequence[str], torch.device, int], Rows]] = {
    "fused-back-pass": fused_back_pass,
    "scaling": scaling,
    "sharding": sharding,
    "lora-training": lora_training,
    "8bit-accuracy": accuracy,
    "diagnostics": diagnostics,
    "keep-best": keep_best,
}
