"""Refuses another library's optimizer under an engine with which it would not give one process's result."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from stepforge.core.sharding.accelerate_offload import keep_under_offload
from stepforge.core.sharding.flattening import Engine, engine_of
from stepforge.core.sharding.replicas import refuse_own_hooks
from stepforge.errors import ConfigError
from stepforge.registry.entry import Entry

_PER_TENSOR = ("cautious", "adanorm")  # switches that bring in a mean or a norm of the tensor


def guard_library(optimizer: Optimizer, entry: Entry) -> None:
    """Check it before its first step, since engines take over the parameters only after it has been built."""
    has_passed = False

    def check(stepping: Optimizer, *_: Any) -> None:
        nonlocal has_passed
        if not has_passed:
            params = [param for group in stepping.param_groups for param in group["params"]]
            refuse_own_hooks(params)
            if (engine := engine_of(params)) and (fault := _fault(entry, engine, stepping.param_groups)):
                own = "Switch use_library off" if entry.has_core_twin else "Choose an entry on stepforge's core"
                raise ConfigError(
                    f"{engine.value}, and {fault} is not known to work on that. {own} and train with FSDP2, or use DDP."
                )
            has_passed = True

    optimizer.register_step_pre_hook(check)
    keep_under_offload(optimizer)


def _fault(entry: Entry, engine: Engine, groups: Sequence[dict[str, Any]]) -> str | None:
    is_on: Callable[[str], bool] = lambda name: any(group.get(name) for group in groups)  # noqa: E731
    if engine is Engine.DEEPSPEED_COPIES:
        return f"the library's {entry.name}" if entry.schedule_free else None
    if engine is Engine.OLDER_FSDP and is_on("fsdp_in_use"):
        return None
    if not (entry.sharding if engine is Engine.FSDP2 else entry.flattening):
        return f"the library's {entry.name}"
    return None if engine is Engine.FSDP2 else next(filter(is_on, _PER_TENSOR), None)
