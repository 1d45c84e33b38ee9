"""Batches: the sets of parameters that are stepped together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import eq, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.engine.backends.generated.built import is_dense
from stepforge.engine.freed import require_storage
from stepforge.engine.numbers import to_device
from stepforge.engine.plans import DTYPES, Placement, ShapeKey
from stepforge.engine.recipe import Recipe
from stepforge.engine.shard_kernels import ShardKernel
from stepforge.engine.shards import Shard
from stepforge.engine.state import conformed, fits, install
from stepforge.errors import StateError, StepError
from stepforge.stages.tags import Tags
from stepforge.storage.noise import parameter_key

State = dict[str, Any]
PartnerOf = Callable[[Tensor], Tensor | None]
Rows = Mapping[str, Sequence[Tensor]]  # for each key, one tensor for each member of a batch


@dataclass(frozen=True)
class Member:
    """A parameter, with its index in the optimizer and its label for messages.

    `param` is the plain tensor that is stepped. It is `owner` itself, or the local rows if `owner` is a DTensor.
    """

    param: Tensor
    owner: Tensor
    shard: Shard | None
    index: int
    label: str


class BatchItem(NamedTuple):
    """A member, with the recipe and placement of its step."""

    member: Member
    kind: tuple[int, ShapeKey]  # its group's index and its shape key; items of one kind share their numbers
    recipe: Recipe
    placement: Placement
    seed: int
    is_idle: bool = False  # a LoRA's factor that is not due, and is only read for its partner's step

    @property
    def noise_key(self) -> int:
        """Noise depends on an element's index in the whole tensor."""
        shard = None if self.recipe.is_gathered else self.member.shard
        return parameter_key(self.seed, self.member.index, shard.start if shard else 0)


class Batch:
    """Members on one device whose state has the same keys. `skips` counts skipped steps for the whole optimizer.

    A batch describes the state but holds no reference to it. A trainer that moves or replaces state therefore frees the
    memory, and the next step notices the change.
    """

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        self.items, self.skips = items, skips
        self.members = [item.member for item in items]
        self.params = [member.param for member in self.members]
        self.due_params = self.params  # a new list whenever other members are due
        self.is_idle = items[0].is_idle
        first = items[0].recipe.passes[0][0]
        self.sums = first.sums if isinstance(first, ShardKernel) else ()  # what the ranks add up before its step
        self.exchange: Any = None  # where they did so last, if this batch came first
        self.cohort: Cohort | None = None  # if its members are stepped in pairs
        self.kinds = {item.kind: item for item in items}
        self.device, self.keys = items[0].placement.device, tuple(items[0].recipe.stored)
        self.index = to_device(torch.tensor([member.index for member in self.members], device="cpu"), self.device)
        keys = [item.noise_key for item in items]
        self.noise_keys = to_device(torch.tensor(keys, dtype=torch.int32, device="cpu"), self.device).view(-1, 1, 1)

    def follow(self, state: Mapping[Tensor, State]) -> Any:
        """Check the members' tensors and prepare their state for a step.

        Returns an object to keep alive until the batch has run, or None if a member now needs another batch.
        """
        raise NotImplementedError

    def rows_of(self, table: Tensor) -> Tensor:
        """The members' rows of a table with one row for each parameter. A single row is a view, to save a launch."""
        if len(self.members) == 1:
            return table.narrow(0, self.members[0].index, 1)
        return table.index_select(0, self.index)


class StackedBatch(Batch):
    """Members of one shape and recipe, which are copied into one stack for their step."""

    def __init__(self, items: Sequence[BatchItem], skips: Tensor) -> None:
        super().__init__(items, skips)
        self.recipe, self.placement, self.shard = items[0].recipe, items[0].placement, items[0].member.shard
        self._footprint: list[tuple[Any, ...]] = []

    def follow(self, state: Mapping[Tensor, State]) -> list[State]:
        states = [state[param] for param in self.params]
        if not self._is_current(states):
            self._footprint = []
            for item, own in zip(self.items, states, strict=True):
                make_ready(item, own)
            self._footprint = list(self._footprint_of(states))
        return states

    def _is_current(self, states: Sequence[State]) -> bool:
        try:
            return bool(self._footprint) and all(map(eq, self._footprint_of(states), self._footprint))
        except (KeyError, AttributeError, RuntimeError):
            return False

    def _footprint_of(self, states: Sequence[State]) -> Iterator[tuple[Any, ...]]:
        """The address and kind of each state tensor, lazily, as thousands of live tuples would trigger collections.

        The inference flag is included because state that was moved in inference mode can return to its old address, and
        torch cannot write to it.
        """
        return (
            ((held := state[key]).data_ptr(), held.nbytes, held.dtype, held.is_contiguous(), held.is_inference())
            for state in states
            for key in self.keys
        )


class Cohort:
    """Batches that hold both factors of some LoRAs of one rank. Its rows are their members, in order."""

    def __init__(self, batches: Sequence[Batch], partner_of: PartnerOf) -> None:
        self.device = next((each.device for each in batches if each.device.type != "cpu"), batches[0].device)
        self.sizes = [len(batch.params) for batch in batches]
        params = [param for batch in batches for param in batch.params]
        rows = {id(param): row for row, param in enumerate(params)}
        partners = [rows[id(partner_of(param))] for param in params]
        self._partners = to_device(torch.tensor(partners, device="cpu"), self.device)

    def partners(self, stack: Tensor) -> Tensor:
        return stack.index_select(0, self._partners)


def are_same(tensors: Sequence[object], others: Sequence[object]) -> bool:
    """Whether two sequences hold the same objects in the same order."""
    return len(tensors) == len(others) and all(map(is_, tensors, others))


@torch.no_grad()
def make_ready(item: BatchItem, state: State) -> None:
    """Create, convert and move a member's state as needed."""
    require_storage(item.member.label, {"weight": item.member.param, **state})
    try:
        if not fits(state, item.recipe, item.placement.homes):
            install(state, conformed(item.member.param, state, item.recipe, item.placement.homes))
    except StateError as error:
        raise StateError(f"The state of {item.member.label} does not fit: {error}.") from None


def shape_key_of(member: Member, tags: Tags, *, in_place: bool) -> ShapeKey:
    """The properties of a member that decide how it is stepped. Raises `StepError` if it cannot be stepped."""
    param, grad = member.param, _checked_gradient(member)
    in_place = in_place and param.device == grad.device and is_dense(param) and is_dense(grad)
    return ShapeKey(param.shape, param.dtype, param.device, grad.dtype, member.shard, tags, in_place)


def _checked_gradient(member: Member) -> Tensor:
    """The member's gradient. Raises `StepError` if it or the weight is of an unsupported kind."""
    param, grad, label = member.param, member.param.grad, member.label
    assert grad is not None
    if type(param.data) is not Tensor:
        raise StepError(f"{label} is a {type(param.data).__name__}, which cannot be trained. Keep it frozen.")
    if grad.layout is not torch.strided:
        raise StepError(f"{label} has a sparse gradient. Make it dense, as with nn.Embedding(sparse=False).")
    if param.dtype not in DTYPES or grad.dtype not in DTYPES:
        cure = " Train torch.view_as_real of it instead." if param.is_complex() else ""
        raise StepError(f"{label} is {param.dtype}. Only fp64, fp32, bf16 and fp16 can be trained.{cure}")
    if grad.shape != param.shape:
        raise StepError(f"{label} has a gradient of shape {tuple(grad.shape)}.")
    require_storage(label, {"weight": param, "grad": grad})
    return grad
