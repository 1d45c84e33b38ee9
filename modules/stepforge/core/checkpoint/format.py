"""The checkpoint format: torch's state dict, with labels in each group.

Labels live in the groups because trainers that re-map a checkpoint keep only groups and per-parameter state.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.base_rate import BASE_RATE
from stepforge.interop.bitsandbytes import NO_WARM_UPS
from stepforge.options.defaults import ADDITION_DEFAULTS, DIAGNOSTICS_DEFAULTS
from stepforge.registry.declaration import Declaration

LABELS = ("stepforge_format", "stepforge_algorithm", "stepforge_shapes", "stepforge_keys")
# torch.distributed.checkpoint refuses a folder that lacks any key of `state_dict()`, so a new key would make earlier
# folders unloadable. Newer options are therefore saved only when they are on, trackers put their remarks in a label,
# and the base rate is saved under this name unless the trainer uses it.
SAVED_BASE_RATE = "base_lr"
_NEVER_SAVED = ("params", "compile_backend", "ema_offload", "is_paged", *DIAGNOSTICS_DEFAULTS)
_NEWER_SWITCHES = "polar_express scaled_wd spectral_scaling k_gradual_warmup adam_k_gradual_warmup factor_matrices_only"
SAVED_WHEN_ON = {**ADDITION_DEFAULTS, **dict.fromkeys(_NEWER_SWITCHES.split(), False), **NO_WARM_UPS}
# How a run is executed belongs to the machine that it runs on, so a checkpoint does not bring these along.
LOCAL = (
    "compiled_optimizer",
    "compile_backend",
    "offload_state",
    "ema_offload",
    "is_paged",
    "offload_budget_mb",
    "fused_back_pass",
    "on_nonfinite",
    *DIAGNOSTICS_DEFAULTS,
)
EIGHT_BIT_FORMAT = 3  # a release that reads only the earlier ones would not see this state, and start afresh


def is_saved(key: Any, value: Any) -> bool:
    """Whether a checkpoint holds this entry of a group."""
    return key not in _NEVER_SAVED and not (key in SAVED_WHEN_ON and value == SAVED_WHEN_ON[key])


def is_setting(declaration: Declaration, key: str) -> bool:
    """Whether the user chooses this key's value. A schedule sets the rate, and keys such as d are progress."""
    return key != "lr" and declaration.has_setting(key)


def is_numerical(declaration: Declaration, key: str) -> bool:
    """Whether this key is a setting that changes the weights."""
    return is_setting(declaration, key) and key not in (*LOCAL, "k_logging")


def shape_text(param: Tensor) -> str:
    return str(tuple(param.shape))


def restore_base_rate(groups: Groups, saved: Group) -> None:
    """Give a saved group's base rate the key that it has in the optimizer."""
    if BASE_RATE in groups.extra_keys and BASE_RATE not in saved and SAVED_BASE_RATE in saved:
        saved[BASE_RATE] = saved.pop(SAVED_BASE_RATE)


def size_mismatch(saved: Iterable[Group], own: Iterable[Group]) -> str | None:
    """The end of an error message if the groups' sizes differ, and otherwise None."""
    saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved, own))
    if saved_sizes == sizes:
        return None
    return (
        f"groups hold {saved_sizes} parameters, and this optimizer's hold {sizes}. A run must keep its trained layers, "
        "its wd_ban_list and Muon's split."
    )


def differences(declaration: Declaration, before: Group, after: Group) -> set[str]:
    """A line such as "eps 1e-08 -> 1e-06" for each setting that has different values in the two groups."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return plain(value.tolist()) if hasattr(value, "tolist") else value

    keys = [key for key in before.keys() & after.keys() if is_setting(declaration, key) and key != "use_muon"]
    return {f"{key} {before[key]!r} -> {after[key]!r}" for key in keys if plain(before[key]) != plain(after[key])}
