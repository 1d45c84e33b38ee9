"""Refuses another library's optimizer under an engine with which it would not give one process's result."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from stepforge.core.sharding.accelerate_offload import keep_under_offload
from stepforge.core.sharding.flattening import Engine, engine_of
from stepforge.core.sharding.replicas import refuse_own_hooks, replicating
from stepforge.errors import ConfigError
from stepforge.registry.entry import Entry


def guard_library(optimizer: Optimizer, entry: Entry, settings: Mapping[str, Any]) -> None:
    """Check it before its first step, since engines take over the parameters only after it has been built."""
    has_passed = False

    def check(stepping: Optimizer, *_: Any) -> None:
        nonlocal has_passed
        if not has_passed:
            params = [param for group in stepping.param_groups for param in group["params"]]
            refuse_own_hooks(params)
            if (engine := engine_of(params)) and (fault := _fault(entry, engine, settings)):
                own = "Switch use_library off" if entry.has_core_twin else "Choose an entry on stepforge's core"
                raise ConfigError(
                    f"{engine.value}, and {fault} is not known to work on that. {own} and train with FSDP2, or use DDP."
                )
            is_rounded = settings.get("stochastic_rounding") and any(each.element_size() == 2 for each in params)
            if is_rounded and replicating(params):
                raise ConfigError(
                    f"The library's {entry.name} rounds with each rank's own random numbers, so DDP's replicas would "
                    "drift apart. Switch use_library off."
                )
            has_passed = True

    optimizer.register_step_pre_hook(check)
    keep_under_offload(optimizer)


def _fault(entry: Entry, engine: Engine, settings: Mapping[str, Any]) -> str | None:
    under_zero = entry.sharding or entry.works_under_zero
    works = {
        Engine.ZERO_3: under_zero and not entry.counts_by_group,
        Engine.OLDER_FSDP: entry.sharding or settings.get("fsdp_in_use"),
        Engine.FSDP2: entry.sharding,
        Engine.DEEPSPEED_COPIES: not entry.schedule_free,
    }
    if not works.get(engine, under_zero):
        return f"the library's {entry.name}"
    is_flat = engine not in (Engine.FSDP2, Engine.DEEPSPEED_COPIES)
    return next((name for name in ("cautious", "adanorm") if is_flat and settings.get(name)), None)  # they take means
