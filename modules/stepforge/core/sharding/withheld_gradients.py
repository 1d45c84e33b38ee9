"""Refuses FSDP2's own way to accumulate while hooks count the passes, since no hook fires in a pass without a sync."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from stepforge.core.sharding.dtensors import is_dtensor
from stepforge.errors import ConfigError
from stepforge.utils.models import instances_of

_SWITCHES = ("set_requires_gradient_sync", "set_requires_all_reduce")


def refuse_unsynced_passes(params: Iterable[Tensor]) -> ExitStack:
    """Make the modules that hold these parameters refuse to switch their sync off, until the result is closed."""
    undo, ids = ExitStack(), {id(param) for param in params if is_dtensor(param)}
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in instances_of(fsdp.FSDPModule) if ids and fsdp else ():
        if not ids.isdisjoint(map(id, module.parameters())):
            for name in _SWITCHES:
                vars(module)[name] = partial(_only_on, getattr(module, name))
                undo.callback(vars(module).pop, name, None)
    return undo


def _only_on(switch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if not all([*args, *(value for name, value in kwargs.items() if name != "recurse")]):
        raise ConfigError(
            "The fused back pass cannot count a backward pass in which FSDP2 does not sync the gradients. Leave out "
            "accumulation_steps, and it will step in each pass that syncs."
        )
    switch(*args, **kwargs)
