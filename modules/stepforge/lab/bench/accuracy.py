"""How far 8-bit state leads the weights from where fp64 would take them, beside bitsandbytes."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.factory.memory import state_bytes
from stepforge.notices import note
from stepforge.optimizers import AdamW, AdEMAMix, Lion
from stepforge.utils.commands import pip_command
from stepforge.utils.packages import is_installed

OURS, PEER = "stepforge", "bitsandbytes"

RULES: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "AdamW": (AdamW, {"betas": (0.9, 0.999), "eps": 1e-8}),
    "Lion": (Lion, {"betas": (0.9, 0.99)}),
    "AdEMAMix": (
        lambda *given, **named: AdEMAMix(*given, **named, decoupled_decay=True),
        {"betas": (0.9, 0.999, 0.9999), "alpha": 5.0, "eps": 1e-8},
    ),
}
_SIGNALS = {"none": 0.0, "weak": 0.1, "strong": 1.0}  # beside noise of size 1
# Each turns an even draw from 0 to 1 into the size of a weight's gradients.
_SIZES: dict[str, Callable[[Tensor], Tensor]] = {
    "equal": torch.ones_like,
    "2 decades": lambda draw: 1e-2**draw,
    "4 decades": lambda draw: 1e-4**draw,
    "6 decades": lambda draw: 1e-6**draw,
    "few tiny": lambda draw: 1e-6 ** (1 - 32 * draw).clamp(min=0),
    "few huge": lambda draw: 1e3 ** (1 - 32 * draw).clamp(min=0) / 1e3,
    "half zero": torch.round,
}
# Each gives a factor for the gradients, from the step, the share of the run that is over, and the weights' places.
_COURSES: dict[str, Callable[[int, float, Tensor], Tensor | float]] = {
    "shrinking": lambda step, done, places: 1e-3**done,
    "bursts": lambda step, done, places: 100 if step % 500 == 499 else 1,
    "sparse": lambda step, done, places: (places + step) % 50 == 0,
    "half stop": lambda step, done, places: 1 if done < 0.05 else places % 2,
}

_WEIGHTS = 4096  # in each job, which is 16 blocks
_STEPS = 6000
_SEEDS = 3


class Job(NamedTuple):
    """A stream of gradients. Each weight's are its own size x (its own signal + fresh noise)."""

    sizes: str
    signal: str
    course: str = "steady"


JOBS = [Job(*pair) for pair in product(_SIZES, _SIGNALS)] + [Job("2 decades", "weak", name) for name in _COURSES]


class Accuracy(NamedTuple):
    errors: Tensor  # for each job, the distance from the fp64 run's weights over the distance that those moved
    bytes_a_weight: float


def gradients(jobs: Sequence[Job], seed: int, steps: int) -> Iterator[Tensor]:
    """One job a row. They are drawn on the CPU, so every device gets the same."""
    generator, shape, places = torch.Generator().manual_seed(seed), (len(jobs), _WEIGHTS), torch.arange(_WEIGHTS)
    size = torch.stack([_SIZES[job.sizes](torch.rand(_WEIGHTS, generator=generator)) for job in jobs])
    signal = torch.tensor([[_SIGNALS[job.signal]] for job in jobs]) * torch.randn(shape, generator=generator)
    for step in range(steps):
        grad = torch.randn(shape, generator=generator).add_(signal).mul_(size)
        for row, job in enumerate(jobs):
            if job.course in _COURSES:
                grad[row] *= _COURSES[job.course](step, step / steps, places)
        yield grad


def compare(rule: str, jobs: Sequence[Job], seed: int, steps: int, device: torch.device) -> dict[str, Accuracy]:
    """Ours, and bitsandbytes' if that is installed. No block spans two jobs, so they share one tensor."""
    own, arguments = RULES[rule]

    def built(cls: Callable[..., Any], dtype: torch.dtype, **more: Any) -> Any:
        weights = torch.nn.Parameter(torch.zeros(len(jobs), _WEIGHTS, dtype=dtype, device=device))
        return cls([weights], lr=1e-3, weight_decay=0.0, **arguments, **more)

    optimizers = {
        "fp64": built(own, torch.float64),
        OURS: built(own, torch.float32, state_precision="int8_sr", compiled_optimizer=True),
    }
    if is_installed(PEER):
        optimizers[PEER] = built(getattr(import_module(f"{PEER}.optim"), f"{rule}8bit"), torch.float32)
    params = {name: optimizer.param_groups[0]["params"][0] for name, optimizer in optimizers.items()}
    for grad in gradients(jobs, seed, steps):
        for name, optimizer in optimizers.items():
            params[name].grad = grad.to(params[name], copy=True)
            optimizer.step()
    exact = params.pop("fp64").detach().cpu()
    return {
        name: Accuracy(
            (param.detach().cpu() - exact).norm(dim=1) / exact.norm(dim=1),
            state_bytes(optimizers[name]) / param.numel(),
        )
        for name, param in params.items()
    }


def accuracy(names: Sequence[str], device: torch.device, steps: int) -> list[dict[str, Any]]:
    """8-bit state's distance from an fp64 run after 6,000 steps, in % of the distance moved. Means of three seeds."""
    if not is_installed(PEER):
        note(f"Left out, as not installed: {PEER}. It comes with: {pip_command(PEER)}")
    rows = []
    for rule in RULES:
        runs = [compare(rule, JOBS, seed, _STEPS, device) for seed in range(_SEEDS)]
        errors = {name: torch.stack([run[name].errors for run in runs], 1) for name in runs[0]}
        for place, job in enumerate(JOBS):
            row: dict[str, Any] = {"rule": rule, **job._asdict()}
            row |= {f"{name} %": 100 * each[place].mean().item() for name, each in errors.items()}
            if PEER in errors:
                row["worst seed's ratio"] = (errors[OURS][place] / errors[PEER][place]).max().item()
            rows.append(row | {f"{name} bytes": each.bytes_a_weight for name, each in runs[0].items()})
    return rows
