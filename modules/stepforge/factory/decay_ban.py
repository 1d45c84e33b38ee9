"""Exempts parameters from weight decay."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stepforge.errors import ConfigError, Problem
from stepforge.factory.parameters import Inventory
from stepforge.notices import note, warn

_DECAYS = ("adam_weight_decay", "weight_decay", "weight_decay_1d", "centered_wd")


def split_off_banned(inventory: Inventory, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Move the parameters that `wd_ban_list` matches out of each group, into a copy of it without decay."""
    if any(getattr(param, "_is_flat_param", False) for param in inventory.params):
        message = "The older FSDP has joined the layers into flat parameters, in which wd_ban_list finds no names."
        raise ConfigError(Problem("wd_ban_list", message, "Set FSDP's use_orig_params=True, or empty the list."))
    if not inventory.is_named:
        warn("wd_ban_list matches names, and these parameters have none, so all of them decay. Pass the module.")
        return inventory.groups
    parts = [part for part in settings["wd_ban_list"] if part]

    def is_banned(param: Tensor) -> bool:
        names = [*inventory.names[id(param)], *(type(owner).__name__ for owner in inventory.owners[id(param)])]
        return any(part in name for part in parts for name in names)

    no_decay = {name: 0.0 for name in _DECAYS if name in settings}
    groups = []
    for group in inventory.groups:
        for banned in (False, True):
            if params := [param for param in group["params"] if is_banned(param) == banned]:
                groups.append({**group, "params": params, **(no_decay if banned else {})})
    unseen = "" if any(inventory.owners.values()) else " Class names are matched only when the module is passed."
    note(f"wd_ban_list exempts {sum(map(is_banned, inventory.params))} of {len(inventory.params)} tensors.{unseen}")
    return groups
