"""Finds out whether an engine has put copies of its own, or flat pieces, in place of the optimizer's parameters."""

import sys
from collections.abc import Iterable, Sequence
from enum import Enum
from traceback import walk_stack
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from stepforge.core.sharding.dtensors import is_dtensor
from stepforge.errors import ConfigError
from stepforge.utils.models import instances_of, models_of
from stepforge.utils.ranks import has_ranks


class Engine(Enum):
    """Each value says what the engine does, as the start of a refusal."""

    FSDP2 = "FSDP2 splits each weight among the ranks"
    OLDER_FSDP = "The older FSDP gives the optimizer flat pieces of the weights"
    ZERO = "DeepSpeed's ZeRO gives the optimizer a flat copy of the weights"
    ZERO_3 = "DeepSpeed's ZeRO 3 gives the optimizer flat copies of the weights, one at a time"
    DEEPSPEED_COPIES = "DeepSpeed gives the optimizer fp32 copies of the weights"
    UNKNOWN = "The trainer has put a flat copy in place of the optimizer's weights"


class Flattening(NamedTuple):
    """What an engine has done to the parameters."""

    engine: Engine
    group: Any = None  # the ranks that hold the other parts, if they step at the same time
    is_partial: bool = False  # other parts are stepped elsewhere
    is_mixed: bool = False  # not all weights are split among those ranks, so a sum over them would count some twice


def find_flattening(params: Sequence[Tensor]) -> Flattening | None:
    """DeepSpeed is found only in a call that it has made."""
    return _by_deepspeed() or _by_older_fsdp(params)


def engine_of(params: Sequence[Tensor]) -> Engine | None:
    """The engine that has sharded, flattened or copied these parameters, if any."""
    if flattening := find_flattening(params):
        return flattening.engine
    return Engine.FSDP2 if any(map(is_dtensor, params)) else None


def is_flattened(param: Tensor) -> bool:
    """Whether the older FSDP or ZeRO manages this parameter of a model."""
    return not vars(param).keys().isdisjoint(("_fsdp_flattened", "_hp_mapping", "ds_id"))


def is_inside_zero(optimizer: object) -> bool:
    """Whether ZeRO has taken over this optimizer, whose groups then hold none of the model's parameters."""
    zero = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "ZeROOptimizer", None)
    return zero is not None and any(vars(each).get("optimizer") is optimizer for each in instances_of(zero))


def refuse_left_behind(params: Sequence[Tensor]) -> None:
    """Raise `ConfigError` in a step if the older FSDP has replaced these parameters, which leaves no mark on them."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or any(param.grad is not None or type(param) is not nn.Parameter for param in params):
        return
    wrappers = instances_of(fsdp.FullyShardedDataParallel) if dist.is_initialized() else []
    if not all(each._use_orig_params for each in wrappers) and not models_of(params):
        raise ConfigError(
            "The older FSDP has replaced this optimizer's parameters in the model, so they would never get a gradient. "
            "Build the optimizer after the model is wrapped, or set use_orig_params=True."
        )


def flat_copy(edits: Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]) -> Flattening | None:
    """Look among groups' earlier and present parameters for one vector that has replaced a model's weights."""
    ranks = dist.get_world_size() if has_ranks() else 1
    for earlier, present in edits:
        if len(present) != 1 or present[0].dim() != 1 or is_dtensor(present[0]):
            continue
        (flat,), size = present, sum(map(Tensor.numel, earlier))
        were_replaced = all(isinstance(each, nn.Parameter) and each is not flat for each in earlier)
        if were_replaced and 0 < size <= len(flat) * ranks and (earlier[1:] or earlier[0].dim() > 1):
            return Flattening(Engine.UNKNOWN, is_partial=len(flat) < size)
    return None


def _by_deepspeed() -> Flattening | None:
    for frame, _ in walk_stack(sys._getframe()) if "deepspeed" in sys.modules else ():
        if frame.f_globals.get("__name__", "").startswith("deepspeed.runtime."):
            caller = frame.f_locals.get("self")
            names = [kind.__name__ for kind in type(caller).__mro__]
            if "DeepSpeedZeroOptimizer_Stage3" in names:
                return Flattening(Engine.ZERO_3, is_partial=True)
            if "ZeROOptimizer" in names:
                return Flattening(Engine.ZERO, caller.dp_process_group or dist.group.WORLD, is_partial=True)  # type: ignore[union-attr]
            if "DeepSpeedOptimizer" in names:
                return Flattening(Engine.DEEPSPEED_COPIES)
    return None


def _by_older_fsdp(params: Sequence[Tensor]) -> Flattening | None:
    flattened = {id(param) for param in params if vars(param).get("_fsdp_flattened")}
    if not flattened:
        return None
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    holders = [
        each for each in instances_of(FullyShardedDataParallel) if not flattened.isdisjoint(map(id, each.parameters()))
    ]
    groups = [each.process_group for each in holders if each.sharding_strategy is not ShardingStrategy.NO_SHARD]
    if not groups:
        return Flattening(Engine.OLDER_FSDP, is_partial=not holders)
    is_ignored = any(param.requires_grad and id(param) not in flattened for param in params)
    return Flattening(Engine.OLDER_FSDP, groups[0], is_partial=True, is_mixed=is_ignored or len(groups) < len(holders))
