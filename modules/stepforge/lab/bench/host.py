"""Measures the host time of a step, which is what a card waits for. The tensors are in host memory."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from stepforge.config import OptimizerConfig
from stepforge.factory import create_optimizer
from stepforge.lab.bench import cases
from stepforge.lab.bench.idle_card import idle_card
from stepforge.lab.bench.race import WARM_UP_STEPS
from stepforge.lab.bench.targets import SpeedTarget

Params = list[torch.nn.Parameter]

_SWAPPED_SHARE = 8  # one weight in so many moves in each step
_LEAST_STEPS = 21  # each takes milliseconds, so few would be noisy


class HostTime(NamedTuple):
    ms: float
    torch_ms: float  # of the Python in its fused AdamW
    backend: str


def _drop_a_gradient(optimizer: Any, params: Params, step: int) -> None:
    params[step % len(params)].grad = None


def _move_weights(optimizer: Any, params: Params, step: int) -> None:
    for param in params[step % _SWAPPED_SHARE :: _SWAPPED_SHARE]:
        param.data = param.data.clone()


_BEFORE_STEPS: dict[str, Callable[[Any, Params, int], object]] = {
    "": lambda *_: None,
    "dropout": _drop_a_gradient,
    "swapping": _move_weights,
    "reading": lambda optimizer, *_: optimizer.state,
}


class _Run:
    def __init__(self, target: SpeedTarget, *, is_torchs: bool = False) -> None:
        shapes = cases.workloads()[target.workload]
        self._params = [torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)) for shape in shapes]
        self._target, self.seconds = target, list[float]()
        config = OptimizerConfig(target.entry, stochastic_rounding=True)
        with idle_card(wanted=target.on_idle_card):
            self.optimizer: Any = (
                torch.optim.AdamW(self._params, fused=True) if is_torchs else create_optimizer(self._params, config)
            )

    def take_step(self, step: int) -> None:
        """With new gradients and a new rate, as in training."""
        optimizer, target = self.optimizer, self._target
        for param in self._params:
            param.grad = torch.empty_like(param) if target.on_idle_card else torch.ones_like(param)
        if step:
            _BEFORE_STEPS[target.trainer_does](optimizer, self._params, step)
        group = optimizer.param_groups[0]
        group["lr"] *= 0.999
        start = time.perf_counter()
        if target.by_hooks:
            for place, param in enumerate(self._params):
                optimizer.step_parameter(param, group, place)
            optimizer.finish_step()
        else:
            optimizer.step()
        self.seconds.append(time.perf_counter() - start)

    @property
    def ms(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS + 1 :]) * 1e3


def host_times(targets: Mapping[str, SpeedTarget], steps: int) -> dict[str, HostTime]:
    """Each target's host time. The runs alternate, so that none finds its tensors in the CPU's cache."""
    torchs = _Run(SpeedTarget(0, workload="tiny-tensors"), is_torchs=True)
    runs = {row: _Run(target) for row, target in targets.items()}
    for step in range(WARM_UP_STEPS + 1 + max(steps, _LEAST_STEPS)):
        with patch.multiple(torch, _fused_adamw_=_nothing, _foreach_add_=_nothing):
            torchs.take_step(step)
        for run in runs.values():
            run.take_step(step)
    return {row: HostTime(run.ms, torchs.ms, run.optimizer.compile_backends["cpu"].name) for row, run in runs.items()}


def _nothing(*_: Any, **__: Any) -> None:
    pass
