"""Keeps the types of another library's state through `load_state_dict`, where torch casts it to the weights'."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def keep_saved_dtypes(optimizer: Optimizer, keys: tuple[str, ...]) -> None:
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
