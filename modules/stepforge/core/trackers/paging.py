"""Decides when `is_paged` moves state off the card."""

from collections.abc import Mapping
from typing import Any

import torch

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.base import Tracker
from stepforge.engine.plans import LEAST_PAGED
from stepforge.notices import note

_FREE_SHARE = 0.25  # of the card


def card_memory(device: torch.device) -> tuple[int, int] | None:
    """Free and total bytes, where the device tells them. What torch has cached, or has needed before, is not free."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return free - max(0, torch.cuda.max_memory_allocated(device) - torch.cuda.memory_reserved(device)), total


class Paging(Tracker):
    """Moves the state of large tensors to host memory for good, once it would leave under a quarter of the card free.

    bitsandbytes has the driver page state out only when the card is full. We can move it only in a step, so we leave
    room for a larger batch, or for sampling.
    """

    def __init__(self) -> None:
        self._has_room: bool | None = None  # None until the first step, so that a checkpoint loads into host memory

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        return {"card_has_room": True} if self._has_room else {}

    def begin_step(self, groups: Groups) -> None:
        paged = [group for group in groups if group.get("is_paged") and not group.get("offload_state")]
        if not paged or self._has_room is False:
            return
        # Shards are always paged out: ranks must form the same batches, and their free memory differs.
        has_room = groups.sharding.group is None and all(
            (memory := card_memory(card)) is not None and memory[0] - needed >= _FREE_SHARE * memory[1]
            for card, needed in self._still_needed(groups, paged).items()
        )
        if has_room != self._has_room:
            if self._has_room:
                note("The card is nearly full, so is_paged now keeps the state of large tensors in RAM.")
            self._has_room = has_room
            groups.forget_plans()

    def _still_needed(self, groups: Groups, paged: list[Group]) -> dict[torch.device, int]:
        """For each card, the bytes of state that large tensors will bring to it."""
        states, needed = groups.state_in_step, dict[torch.device, int]()
        for param in (param for group in paged for param in group["params"] if param.numel() >= LEAST_PAGED):
            if not param.is_cpu:
                step = states.get(param, {}).get("step")
                is_there = getattr(step, "device", None) == param.device or not param.requires_grad
                size = 0 if is_there else groups.recipe_of(groups.index.member_of(param)).state_bytes
                needed[param.device] = needed.get(param.device, 0) + size
        return needed
