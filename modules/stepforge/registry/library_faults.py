"""Checks of another library's optimizer, for faults that show only once it has been built."""

from collections.abc import Callable, Mapping
from typing import Any

from stepforge.notices import warn

# Takes the optimizer and its changed arguments, and returns the reason why it would not do as asked, if there is one.
BuildCheck = Callable[[Any, Mapping[str, Any]], str | None]

ONLY_FOR_8_BITS = ("min_8bit_size", "block_wise")


def bitsandbytes_bits(optimizer: Any, changed: Mapping[str, Any]) -> str | None:
    """State has 8 or 32 bits, and the settings for 8 bits do nothing with 32."""
    bits = optimizer.args.optim_bits
    if bits not in (8, 32):
        return f"optim_bits must be 8 or 32, not {bits}."
    for name in ONLY_FOR_8_BITS:
        if bits == 32 and name in changed:
            return f"{name} does nothing while optim_bits is 32. Remove it."
    return None


def bitsandbytes_trust_ratio(optimizer: Any, changed: Mapping[str, Any]) -> str | None:
    """Block-wise 8-bit state, which is the only kind since 0.50, has no kernel for LAMB or LARS."""
    held = optimizer.args
    if held.max_unorm != changed.get("max_unorm", held.max_unorm):
        return f"the installed release replaces max_unorm by {held.max_unorm}. Remove it, or upgrade bitsandbytes."
    in_8_bits = {held.optim_bits == 8 and param.numel() >= held.min_8bit_size for param in _params_of(optimizer)}
    if optimizer.optimizer_name == "lars" and hasattr(held, "block_wise") and False in in_8_bits:
        return "before 0.50 it has no kernel for tensors with 32-bit state. Upgrade bitsandbytes, and use LARS."
    if getattr(held, "block_wise", True) and True in in_8_bits:
        fault = (
            "with block-wise 8-bit state it cannot step on a GPU, and on a CPU it leaves out the limit on each "
            f"layer's update. Use {optimizer.optimizer_name.upper()} with optim_bits at 32."
        )
        if not all(param.is_cpu for param in _params_of(optimizer)):
            return fault
        warn(f"{type(optimizer).__name__}: {fault}")  # a saved run of this kind must still continue
    return None


def dadaptation_ranks(optimizer: Any, changed: Mapping[str, Any]) -> str | None:
    """D-Adaptation's `fsdp_in_use` needs a process group and a GPU."""
    import torch

    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if "fsdp_in_use" in changed and not (has_ranks and torch.cuda.is_available()):
        return "fsdp_in_use sums on a GPU, over the ranks of torch.distributed. Set those up first, or switch it off."
    return None


def torch_leaves(optimizer: Any, changed: Mapping[str, Any]) -> str | None:
    """torch's `differentiable` cannot update a leaf tensor in place."""
    if "differentiable" in changed and any(param.is_leaf and param.requires_grad for param in _params_of(optimizer)):
        return "differentiable cannot step a model's own parameters, which are leaves of the graph. Switch it off."
    return None


def _params_of(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]
