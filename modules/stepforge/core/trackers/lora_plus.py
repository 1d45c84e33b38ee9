"""Finds the B matrices of LoRAs, whose rate LoRA+ multiplies."""

import math
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from stepforge.core.groups import Groups
from stepforge.core.param_index import names_in
from stepforge.core.trackers.base import Tracker
from stepforge.core.trackers.siblings import Siblings
from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.batch import Batch, Member
from stepforge.engine.numbers import to_device
from stepforge.model_map import ModelMap, Role, map_of
from stepforge.notices import note, warn
from stepforge.stages.additions import IS_LORA_B
from stepforge.utils.models import models_of

_with_lora: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class LoraMatrices(Tracker):
    """Supplies 1 for each B matrix and 0 for any other tensor. As in LyCORIS, no factor of a LoHa or LoKr is one."""

    supplies = IS_LORA_B

    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings
        self._listed: list[Member] = []
        self._found: set[int] = set()
        self._flags: WeakKeyDictionary[Batch, Tensor] = WeakKeyDictionary()

    def supply(self, groups: Groups, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        members = groups.index.members
        if members is not self._listed:
            self._listed = members
            self._look(groups)
        if batch not in self._flags:
            flags = [float(id(member.owner) in self._found) for member in batch.members]
            with lasting_tensors():
                values = torch.tensor(flags, dtype=torch.float32, device="cpu")
                self._flags[batch] = to_device(values, batch.device).view(-1, 1, 1)
        return self._flags[batch]

    def _look(self, groups: Groups) -> None:
        params = [param for group in groups for param in group["params"]]
        names = names_in(groups)
        model = ModelMap(params, names, {})  # where names settle it, the search for modules is saved
        if not (all(map(model.name_of, params)) and any(map(model.is_up, params))):
            model = map_of(params, names)
        self._found = {id(param) for param in params if model.is_up(param) or groups.tags_of(param).is_lora_b}
        # A tensor that has a module has a name, so shapes never make a LoRA of a model's own layers.
        is_tagged = any(groups.tags_of(param).is_lora_b for param in params)
        bare = [[p for p in group["params"] if not (is_tagged or model.name_of(p))] for group in groups]
        if by_shape := {id(param) for each in bare for param in _second_of_pairs(each)}:
            self._found |= by_shape
            note(f"Some parameters have no names, so LoRA+ has picked {len(by_shape)} B matrices by shape and order.")
        self._flags.clear()
        if self._found or any(model.role_of(param) is Role.DOWN for param in params) or _is_beside_lora(params):
            return
        # Siblings that are in no module cannot see each other's names.
        if not self._siblings.has_joined or any(bare) or any(map(model.place_of, params)):
            warn(
                "loraplus_ratio has no effect, because only a LoRA or DoRA has B matrices, and this model has none. "
                "In a LoRA of your own making, name the matrices lora_A and lora_B."
            )


def _is_beside_lora(params: Sequence[Tensor]) -> bool:
    """Whether their model has B matrices, which another optimizer then trains."""
    return any(_has_lora(model) for model in models_of(params))


def _has_lora(model: nn.Module) -> bool:
    if model not in _with_lora:  # a trainer may have an optimizer for each tensor
        params = [param for param in nn.Module.parameters(model) if param.requires_grad]
        _with_lora[model] = any(map(map_of(params).is_up, params))
    return _with_lora[model]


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
