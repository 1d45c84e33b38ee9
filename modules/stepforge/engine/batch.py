"""Parameters that take their step together, and their stacked state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.examples import Runner
from stepforge.engine.kernel import working_dtype
from stepforge.engine.numbers import to_device
from stepforge.engine.recipe import Recipe
from stepforge.engine.shards import Shard
from stepforge.engine.state import conformed, install
from stepforge.errors import StateError
from stepforge.storage.noise import moved_on, parameter_key

State = dict[str, Any]


@dataclass(frozen=True)
class Member:
    """A parameter, with its place among all of the optimizer's and its name for messages.

    `param` is the plain tensor that is stepped. It is `owner` itself, unless that is a DTensor.
    """

    param: Tensor
    owner: Tensor
    shard: Shard | None
    index: int
    label: str


@dataclass(frozen=True)
class Placement:
    """Where and how a batch runs."""

    device: torch.device  # does the arithmetic
    home: torch.device  # keeps the state
    runners: tuple[Runner | None, ...]  # one a pass; None is eager
    batch_elements: int
    piece_elements: int


class Batch:
    """Parameters of one recipe on one device.

    Each state key is one stack, and `optimizer.state` holds its rows. The rows are the truth: the batch keeps only
    their addresses, so a host that moves or replaces them frees the memory, and the next step stacks them again.
    """

    def __init__(self, members: Sequence[Member], recipe: Recipe, placement: Placement, seed: int) -> None:
        self.members, self.recipe, self.placement = members, recipe, placement
        self.params = [member.param for member in members]
        count, device = len(members), placement.device
        keys = [parameter_key(seed, member.index) for member in members]
        self.index = to_device(torch.tensor([member.index for member in members], device="cpu"), device)
        self.constants = {
            "key": to_device(torch.tensor(keys, dtype=torch.int32, device="cpu"), device).view(count, 1, 1),
            **{part.key: torch.zeros(count, 1, 1, dtype=part.dtype, device=device) for part in recipe.scratch},
        }
        self.shard = members[0].shard
        if self.shard is not None:  # noise follows an element's place in the whole tensor
            self.whole_key = self.constants["key"]
            self.constants["key"] = moved_on(self.whole_key, self.shard.start)
        if placement.runners[0] is not None:
            self.constants["whole_grad_sq"] = torch.zeros(count, 1, 1, dtype=working_dtype(recipe.dtype), device=device)
        self._geometry = [
            (key, (count, *each.matrix), (math.prod(each.matrix), each.matrix[1], 1))
            for key, each in recipe.stored.items()
        ]
        self._addresses: list[tuple[str, torch.dtype, list[int]]] = []

    def is_current(self, states: Sequence[State]) -> bool:
        """Whether the state is still where `adopt` left it."""
        try:
            for key, dtype, addresses in self._addresses:
                if states[0][key].dtype is not dtype:
                    return False
                if list(map(Tensor.data_ptr, map(itemgetter(key), states))) != addresses:
                    return False
        except (KeyError, TypeError, AttributeError):
            return False
        return bool(self._addresses)

    def adopt(self, states: Sequence[State]) -> None:
        """Create, convert, move and stack the members' state as needed."""
        fitted = []
        for member, state in zip(self.members, states, strict=True):
            try:
                fitted.append(conformed(member.param, state, self.recipe, self.placement.home))
            except StateError as error:
                raise StateError(f"The state of {member.label} does not fit: {error}.") from None
        if len(states) > 1:
            for key in self.recipe.stored:
                for tensors, row in zip(fitted, torch.stack([each[key] for each in fitted]).unbind(), strict=True):
                    tensors[key] = row.data  # not a view, which would keep the stack alive after a host's move
        for state, tensors in zip(states, fitted, strict=True):
            install(state, tensors)
        self._addresses = [
            (key, each.part.dtype, [tensors[key].data_ptr() for tensors in fitted])
            for key, each in self.recipe.stored.items()
        ]

    def stacks(self, first: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each key's stack as kernels see it, from the first member's state."""
        return {key: first[key].as_strided(size, strides) for key, size, strides in self._geometry}


def unstack(state: State) -> None:
    """Give a parameter that has left its batch its own memory, so that it does not hold the whole stack."""
    for key, value in state.items():
        if isinstance(value, Tensor) and value.untyped_storage().nbytes() > value.nbytes:
            state[key] = value.clone()
