"""Finds the B matrices of LoRAs, whose rate LoRA+ multiplies."""

import math
import re
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.base import Tracker
from stepforge.core.trackers.siblings import Siblings
from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.batch import Batch, Member
from stepforge.engine.numbers import to_device
from stepforge.notices import note, warn
from stepforge.stages.additions import IS_LORA_B
from stepforge.stages.tags import tags_of

# As PEFT, kohya's scripts, OneTrainer, LyCORIS and diffusers name them.
_B_NAME = re.compile(r"(^|[._])lora([._]embedding|_linear_layer|_layer)?[._](b|up)($|\.)", re.IGNORECASE)


class LoraMatrices(Tracker):
    """Supplies 1 for each B matrix and 0 for any other tensor. It goes by name, by tag, or else by shape."""

    supplies = IS_LORA_B

    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings
        self._listed: list[Member] = []
        self._count = 0
        self._found: set[int] = set()
        self._flags: WeakKeyDictionary[Batch, Tensor] = WeakKeyDictionary()

    def supply(self, groups: Groups, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        members = groups.index.members
        if members is not self._listed or len(members) != self._count:
            self._listed, self._count = members, len(members)
            self._look(groups)
        if batch not in self._flags:
            flags = [float(id(member.owner) in self._found) for member in batch.members]
            with lasting_tensors():
                values = torch.tensor(flags, dtype=torch.float32, device="cpu")
                self._flags[batch] = to_device(values, batch.device).view(-1, 1, 1)
        return self._flags[batch]

    def _look(self, groups: Groups) -> None:
        by_name = {id(param) for group in groups for param, name in _named(group) if _B_NAME.search(name)}
        by_tag = {id(param) for group in groups for param in group["params"] if tags_of(param).is_lora_b}
        unnamed = [[param for param, name in _named(group) if not (name or by_tag)] for group in groups]
        by_shape = {id(param) for params in unnamed for param in _second_of_pairs(params)}
        self._found = by_name | by_tag | by_shape
        self._flags.clear()
        if not self._found and not (self._siblings.has_joined and not any(unnamed)):  # or a sibling may have them
            warn(
                "loraplus_ratio has no effect, because no parameter is a LoRA's B matrix. Those are known by a name "
                "with lora_B or lora_up, or without names by following their A matrix in a group."
            )
        elif by_shape:
            note(f"Some parameters have no names, so LoRA+ has picked {len(by_shape)} B matrices by shape and order.")


def _named(group: Group) -> list[tuple[Tensor, str]]:
    return list(zip(group["params"], group.get("param_names") or [""] * len(group["params"]), strict=True))


def _second_of_pairs(params: Sequence[Tensor]) -> list[Tensor]:
    """Each [outputs, rank] that follows a [rank, inputs]. Biases and magnitudes between them do not count."""
    found: list[Tensor] = []
    down = None
    for param in (each for each in params if each.dim() > 1):
        rank = math.prod(param.shape[1:])
        if down is not None and len(down) == rank and rank < max(len(param), math.prod(down.shape[1:])):
            found.append(param)
            down = None
        else:
            down = param
    return found
