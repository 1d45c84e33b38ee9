"""How far 8-bit state leads the weights from where fp64 would take them, beside bitsandbytes."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from itertools import product
from typing import Any

import torch
from torch import Tensor

from stepforge.optimizers import AdamW, AdEMAMix, Lion
from stepforge.utils.packages import is_installed

RULES: dict[str, tuple[type[Any], dict[str, Any]]] = {
    "AdamW": (AdamW, {"betas": (0.9, 0.999), "eps": 1e-8}),
    "Lion": (Lion, {"betas": (0.9, 0.99)}),
    "AdEMAMix": (AdEMAMix, {"betas": (0.9, 0.999, 0.9999), "alpha": 5.0, "eps": 1e-8}),
}
SIGNALS = {"noise": 0.0, "weak": 0.1, "strong": 1.0}  # beside noise of size 1
# Each turns an even draw from 0 to 1 into the size of a weight's gradients.
SCALES: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": torch.ones_like,
    "2 decades": lambda draw: 1e-2**draw,
    "4 decades": lambda draw: 1e-4**draw,
    "6 decades": lambda draw: 1e-6**draw,
    "few tiny": lambda draw: 1e-6 ** (1 - 32 * draw).clamp(min=0),
    "few huge": lambda draw: 1e3 ** (1 - 32 * draw).clamp(min=0) / 1e3,
    "half idle": lambda draw: draw.round(),
}
STREAMS = list(product(SCALES, SIGNALS))

_WEIGHTS = 4096  # in each stream, which is 16 blocks
_STEPS = 6000
_SEEDS = 3


def gradients(seed: int, steps: int) -> Iterator[Tensor]:
    """Each weight's own scale x (its own signal + fresh noise), one stream a row. Drawn on the CPU for any device."""
    generator, shape = torch.Generator().manual_seed(seed), (len(STREAMS), _WEIGHTS)
    scale = torch.stack([SCALES[name](torch.rand(_WEIGHTS, generator=generator)) for name, _ in STREAMS])
    signal = torch.tensor([[SIGNALS[name]] for _, name in STREAMS]) * torch.randn(shape, generator=generator)
    for _ in range(steps):
        yield torch.randn(shape, generator=generator).add_(signal).mul_(scale)


def strays(rule: str, seed: int, steps: int, device: torch.device) -> dict[str, Tensor]:
    """For each stream, the distance from the fp64 run's weights over the distance that those moved."""
    own, arguments = RULES[rule]
    arguments = {**arguments, "lr": 1e-3, "weight_decay": 0.0}

    def weights(dtype: torch.dtype = torch.float32) -> list[Tensor]:
        return [torch.nn.Parameter(torch.zeros(len(STREAMS), _WEIGHTS, dtype=dtype, device=device))]

    optimizers = {
        "fp64": own(weights(torch.float64), **arguments),
        "stepforge": own(weights(), **arguments, state_precision="int8_sr", compiled_optimizer=True),
    }
    if is_installed("bitsandbytes"):
        optimizers["bitsandbytes"] = getattr(import_module("bitsandbytes.optim"), f"{rule}8bit")(weights(), **arguments)
    params = {name: optimizer.param_groups[0]["params"][0] for name, optimizer in optimizers.items()}
    for grad in gradients(seed, steps):
        for name, optimizer in optimizers.items():
            params[name].grad = grad.to(params[name], copy=True)
            optimizer.step()
    exact = params.pop("fp64").detach()
    return {name: (param.detach() - exact).norm(dim=1) / exact.norm(dim=1) for name, param in params.items()}


def accuracy(names: Sequence[str], device: torch.device, steps: int) -> list[dict[str, Any]]:
    """8-bit state's distance from an fp64 run after 6,000 steps, over the distance moved. The mean of three seeds."""
    rows = []
    for rule in RULES:
        runs = [strays(rule, seed, _STEPS, device) for seed in range(_SEEDS)]
        found = {name: torch.stack([run[name] for run in runs], 1) for name in runs[0]}
        for place, (scales, signal) in enumerate(STREAMS):
            row: dict[str, Any] = {"rule": rule, "scales": scales, "signal": signal}
            row |= {name: each[place].mean().item() for name, each in found.items()}
            if "bitsandbytes" in found:
                row["worst seed's ratio"] = (found["stepforge"] / found["bitsandbytes"])[place].max().item()
            rows.append(row)
    return rows
