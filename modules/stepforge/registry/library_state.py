"""Guards another library's `load_state_dict`."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepforge.errors import StateError


def keep_saved_dtypes(optimizer: Optimizer, keys: tuple[str, ...]) -> None:
    """Have these keys of state keep their saved types, where `load_state_dict` would cast them to the weights'."""
    kept: list[tuple[Tensor, str, Tensor]] = []

    def remember(loading: Optimizer, saved: dict[str, Any]) -> None:
        kept.clear()
        # Torch refuses groups that do not match, and says why.
        for group, saved_group in zip(loading.param_groups, saved["param_groups"], strict=False):
            for param, index in zip(group["params"], saved_group["params"], strict=False):
                state = saved["state"].get(index, {})
                kept.extend((param, key, state[key]) for key in keys if isinstance(state.get(key), Tensor))

    def restore(loaded: Optimizer) -> None:
        while kept:
            param, key, values = kept.pop()
            if loaded.state[param][key].dtype != values.dtype:
                loaded.state[param][key] = values.to(loaded.state[param][key].device, copy=True)

    optimizer.register_load_state_dict_pre_hook(remember)
    optimizer.register_load_state_dict_post_hook(restore)


def refuse_core_checkpoints(optimizer: Optimizer, entry: str) -> None:
    """Have `load_state_dict` refuse our core's state, which a library would accept and then ignore or fail on.

    The method is replaced, because bitsandbytes runs no load hooks.
    """
    held: Callable[[], Any] = weakref.ref(optimizer)
    load = type(optimizer).load_state_dict

    def load_state_dict(state_dict: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        if any("stepforge_format" in group for group in state_dict.get("param_groups", ())):
            raise StateError(f"The checkpoint was saved by our core, so {entry} continues it with use_library off.")
        load(held(), state_dict, *arguments, **keywords)

    vars(optimizer)["load_state_dict"] = load_state_dict
