"""Parameters that take their step together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.engine.freed import require_storage
from stepforge.engine.numbers import to_device
from stepforge.engine.plans import Placement, ShapeKey
from stepforge.engine.recipe import Recipe
from stepforge.engine.shards import Shard
from stepforge.engine.state import conformed, fits, install, replacements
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


class BatchItem(NamedTuple):
    """A member, and how it takes its step."""

    member: Member
    kind: tuple[int, ShapeKey]  # its group's place and its shape key; those of one kind share their numbers
    recipe: Recipe
    placement: Placement
    seed: int


class Batch:
    """Members with the same keys of state, on one device. `skips` has a count for each of the optimizer's parameters.

    Only `optimizer.state` holds the state, and a batch keeps just a description of it. So a host that moves or
    replaces state frees the memory, and the next step notices.
    """

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        self.items, self.skips = items, skips
        self.members = [item.member for item in items]
        self.params = [member.param for member in self.members]
        self.kinds = {item.kind: item for item in items}
        self.device, self.keys = items[0].placement.device, tuple(items[0].recipe.stored)
        self.index = to_device(torch.tensor([member.index for member in self.members], device="cpu"), self.device)
        keys = [parameter_key(item.seed, item.member.index) for item in items]
        self.noise_keys = to_device(torch.tensor(keys, dtype=torch.int32, device="cpu"), self.device).view(-1, 1, 1)
        self._footprint: list[tuple[Any, ...]] = []

    def follow(self, states: Sequence[State]) -> int:
        """Make the state ready. Gives the count of `replacements` for which that holds."""
        if not self.is_current(states):
            self.adopt(states)
        return replacements()

    def is_current(self, states: Sequence[State]) -> bool:
        """Whether the state is still as `adopt` left it."""
        try:
            return bool(self._footprint) and all(map(eq, self._footprint_of(states), self._footprint))
        except (KeyError, AttributeError, RuntimeError):
            return False

    @torch.no_grad()
    def adopt(self, states: Sequence[State]) -> None:
        """Create, convert and move the members' state as needed."""
        self._footprint = []
        for item, state in zip(self.items, states, strict=True):
            require_storage(item.member.label, {"weight": item.member.param, **state})
            try:
                if not fits(state, item.recipe, item.placement.homes):
                    install(state, conformed(item.member.param, state, item.recipe, item.placement.homes))
            except StateError as error:
                raise StateError(f"The state of {item.member.label} does not fit: {error}.") from None
        self._adopted(states)
        self._footprint = list(self._footprint_of(states))

    def _adopted(self, states: Sequence[State]) -> None:
        pass

    def _footprint_of(self, states: Sequence[State]) -> Iterator[tuple[Any, ...]]:
        """One at a time: thousands of live tuples a step would keep Python's garbage collector busy."""
        return (
            ((held := state[key]).data_ptr(), held.nbytes, held.dtype, held.is_contiguous())
            for state in states
            for key in self.keys
        )


class StackedBatch(Batch):
    """Members of one shape and recipe, which are stacked for the length of their step."""

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self.recipe, self.placement, self.shard = items[0].recipe, items[0].placement, items[0].member.shard
        self.whole_keys = self.noise_keys
        if self.shard is not None:  # noise follows an element's place in the whole tensor
            self.noise_keys = moved_on(self.whole_keys, self.shard.start)

    def is_current(self, states: Sequence[State]) -> bool:
        """State that a host has moved in inference mode may come back to its address, and torch cannot write to it."""
        return super().is_current(states) and not any(each[key].is_inference() for each in states for key in self.keys)
