"""How much memory weights, gradients and state take: counted, or worked out beforehand."""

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

Shapes = Mapping[str, Shape] | Sequence[Shape]  # names show Muon its hidden matrices, and PoLoRA its pairs
Types = torch.dtype | Mapping[str, torch.dtype]  # one for all, or by name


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
    offloaded: int = 0  # whatever is kept in RAM in place of the card
    buffers: int = 0  # the most that offloading keeps on the card
    average: int = 0  # a trainer's own EMA, if it is on the card
    best: int = 0  # the most RAM that `keep_best` takes

    @property
    def at_least(self) -> int:
        """What is known to be on the card."""
        return self.weights + self.gradients + (self.state or 0) + self.buffers + self.average

    @property
    def on_card(self) -> int | None:
        return None if self.state is None else self.at_least


def footprint(config: OptimizerConfig, trained: Shapes, dtype: Types, *, accumulates: bool = False) -> Footprint:
    """What the trained tensors keep from step to step. With a fused back pass, one gradient exists at a time."""
    settings, params = config.settings(), _empty(trained, dtype)
    tensors = params.values() if isinstance(params, dict) else params
    sizes = [param.nbytes for param in tensors]
    frees = settings.get("fused_back_pass") and not (settings.get("clip_grad_norm") or accumulates)
    weights, gradients = sum(sizes), max(sizes) if frees else sum(sizes)
    averaged = sum(param.numel() * max(param.itemsize, 4) for param in tensors) if settings["keep_best_decay"] else 0
    best = averaged + weights if settings["keep_best"] else 0  # the training weights are set aside while it scores
    state = _planned_bytes(config, params)
    if state is None:
        return Footprint(weights, gradients, None, best=best)
    offloaded = 0
    if settings["offload_state"]:
        offloaded = state
    elif settings.get("is_paged"):  # as on a card that is nearly full
        offloaded = _planned_bytes(config, params, least=LEAST_PAGED) or 0
    elif settings["ema_decay"] and settings["ema_offload"]:
        offloaded = state - (_planned_bytes(replace(config, ema_decay=0.0), params) or 0)
    buffers = min(int(settings["offload_budget_mb"] * 2**20), 2 * offloaded)
    return Footprint(weights, gradients, state - offloaded, offloaded, buffers, best=best)


def _empty(shapes: Shapes, dtype: Types) -> dict[str, Tensor] | list[Tensor]:
    def empty(shape: Shape, name: str = "") -> Tensor:
        own = dtype[name] if isinstance(dtype, Mapping) else dtype
        return torch.nn.Parameter(torch.empty(shape, dtype=own, device="meta"))

    if isinstance(shapes, Mapping):
        return {name: empty(shape, name) for name, shape in shapes.items()}
    return [empty(shape) for shape in shapes]


def _planned_bytes(config: OptimizerConfig, params: dict[str, Tensor] | list[Tensor], least: int = 0) -> int | None:
    """The bytes of state of the tensors with at least `least` weights, from a real optimizer on the meta device."""
    resolution = config.resolution()
    settings = resolution.config_settings
    if not resolution.entry.on_core:
        return None
    config = replace(config, diagnostics=False)  # or it would join the diagnostics of a run that is starting
    with silenced():
        optimizer = innermost(
            create_optimizer(params, config if isinstance(params, dict) else _without_patterns(config))
        )
    assert isinstance(optimizer, CoreOptimizer)
    keeps_wide = any(map(settings.get, ("trac", "master_weights", "kahan_sum")))
    role_of = optimizer.role_of if resolution.entry.takes_pairs else lambda _: ""  # else a shape has one role
    total = 0
    for group in optimizer.param_groups:
        kinds = [(param.shape, param.dtype, role_of(param)) for param in group["params"]]
        counts = Counter(kinds)
        for (shape, dtype, role), param in dict(zip(kinds, group["params"], strict=True)).items():
            slow = 4 if keeps_wide and dtype in DROPPED_BITS else dtype.itemsize
            copies = settings["lookahead"] * slow + settings["trac"] * 2 * max(dtype.itemsize, 4)
            if param.numel() >= least:
                total += counts[shape, dtype, role] * (optimizer.planned_state_bytes(param) + copies * param.numel())
    return total


def _without_patterns(config: OptimizerConfig) -> OptimizerConfig:
    return replace(config, muon_hidden_layers=None) if config.muon_hidden_layers else config
