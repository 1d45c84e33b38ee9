"""How much memory an optimizer's state takes: counted, or worked out beforehand."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from stepforge.config import OptimizerConfig
from stepforge.optimizers import CoreOptimizer
from stepforge.stages.slots import Shape
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.wrappers import Wrapper


def state_bytes(optimizer: Optimizer) -> int:
    held: list[Any] = list(optimizer.state.values())
    while isinstance(optimizer, Wrapper):
        held += optimizer.own.values()
        optimizer = optimizer.optimizer
    storages = [leaf.untyped_storage() for leaf in tree_leaves(held) if isinstance(leaf, Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def estimate_state_bytes(config: OptimizerConfig, shapes: Mapping[Shape, int], dtype: torch.dtype) -> int | None:
    """For so many tensors of each shape, with every matrix counted as hidden. None for another library's entry."""
    settings = config.settings()
    if not config.entry.builder(settings).on_core:
        return None
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    optimizer = config.entry.build([{"params": params}], settings)
    assert isinstance(optimizer, CoreOptimizer)
    is_short = dtype in DROPPED_BITS
    slow = 4 if is_short and any(map(settings.get, ("trac", "master_weights", "kahan_sum"))) else dtype.itemsize
    copies = settings["lookahead"] * slow + settings["trac"] * 2 * max(dtype.itemsize, 4)
    return sum(
        count * (optimizer.planned_state_bytes(param) + copies * param.numel())
        for param, count in zip(params, shapes.values(), strict=True)
    )
