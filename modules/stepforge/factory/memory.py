"""How much memory weights, gradients and state take: counted, or worked out beforehand."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from stepforge.config import OptimizerConfig
from stepforge.engine.plans import LEAST_PAGED
from stepforge.factory import create_optimizer
from stepforge.notices import silenced
from stepforge.optimizers import CoreOptimizer
from stepforge.stages.slots import Shape
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.wrappers import Wrapper, innermost

Shapes = Mapping[str, Shape] | Sequence[Shape]  # names let Muon find its hidden matrices


def state_bytes(optimizer: Optimizer) -> int:
    held: list[Any] = list(optimizer.state.values())
    while isinstance(optimizer, Wrapper):
        held += optimizer.own.values()
        optimizer = optimizer.optimizer
    storages = [leaf.untyped_storage() for leaf in tree_leaves(held) if isinstance(leaf, Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@dataclass(frozen=True)
class Footprint:
    """The memory that a run keeps, in bytes. `state` is None for another library's optimizer."""

    weights: int
    gradients: int
    state: int | None  # on the card
    offloaded: int = 0  # state in host memory
    buffers: int = 0  # the most that offloading keeps on the card

    @property
    def on_card(self) -> int | None:
        return None if self.state is None else self.weights + self.gradients + self.state + self.buffers


def footprint(
    config: OptimizerConfig, trained: Shapes, dtype: torch.dtype, *, frozen_bytes: int = 0, accumulates: bool = False
) -> Footprint:
    """What a run keeps from step to step. With a fused back pass, one gradient exists at a time."""
    settings = config.settings()
    sizes = [
        math.prod(shape) * dtype.itemsize for shape in (trained.values() if isinstance(trained, Mapping) else trained)
    ]
    frees = settings.get("fused_back_pass") and not (settings.get("clip_grad_norm") or accumulates)
    weights, gradients = frozen_bytes + sum(sizes), max(sizes) if frees else sum(sizes)
    state = _planned_bytes(config, trained, dtype)
    if state is None:
        return Footprint(weights, gradients, None)
    offloaded = 0
    if settings["offload_state"]:
        offloaded = state
    elif settings.get("is_paged"):  # as on a card that is nearly full
        offloaded = _planned_bytes(config, trained, dtype, least=LEAST_PAGED) or 0
    elif settings["ema_decay"] and settings["ema_offload"]:
        offloaded = state - (_planned_bytes(replace(config, ema_decay=0.0), trained, dtype) or 0)
    buffers = min(int(settings["offload_budget_mb"] * 2**20), 2 * offloaded)
    return Footprint(weights, gradients, state - offloaded, offloaded, buffers)


def estimate_state_bytes(config: OptimizerConfig, shapes: Mapping[Shape, int], dtype: torch.dtype) -> int | None:
    """The bytes of state for the given number of tensors of each shape, or None for another library's entry.

    Muon is taken to train every matrix.
    """
    return _planned_bytes(config, list(Counter(shapes).elements()), dtype)


def _planned_bytes(config: OptimizerConfig, shapes: Shapes, dtype: torch.dtype, least: int = 0) -> int | None:
    """The bytes of state of the tensors with at least `least` weights, from a real optimizer on the meta device."""
    resolution = config.resolution()
    settings = resolution.config_settings
    if not resolution.entry.on_core:
        return None

    def empty(shape: Shape) -> Tensor:
        return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))

    named = isinstance(shapes, Mapping)
    params = (
        {name: empty(shape) for name, shape in shapes.items()} if isinstance(shapes, Mapping) else map(empty, shapes)
    )
    with silenced():
        optimizer = innermost(create_optimizer(params, config if named else _without_patterns(config)))
    assert isinstance(optimizer, CoreOptimizer)
    is_short = dtype in DROPPED_BITS
    slow = 4 if is_short and any(map(settings.get, ("trac", "master_weights", "kahan_sum"))) else dtype.itemsize
    copies = settings["lookahead"] * slow + settings["trac"] * 2 * max(dtype.itemsize, 4)
    total = 0
    for group in optimizer.param_groups:
        counts, examples = Counter(p.shape for p in group["params"]), {p.shape: p for p in group["params"]}
        for shape, param in examples.items():
            if param.numel() >= least:
                total += counts[shape] * (optimizer.planned_state_bytes(param) + copies * param.numel())
    return total


def _without_patterns(config: OptimizerConfig) -> OptimizerConfig:
    return replace(config, muon_hidden_layers=None) if config.muon_hidden_layers else config
