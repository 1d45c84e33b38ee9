"""Describes a tensor that is split by rows among ranks, and makes the collective calls between them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stepforge.stages.slots import Shape

HOST = torch.device("cpu")
_ALIGNMENT = 8  # bytes


@dataclass(frozen=True)
class Shard:
    """One rank's rows of a tensor. They are split as by `torch.chunk`, so the last ranks may have fewer, or none."""

    shape: Shape  # of the whole tensor
    group: Any
    rank: int
    world: int

    def rows_of(self, rank: int) -> range:
        most = -(-self.shape[0] // self.world)
        return range(self.shape[0])[rank * most : (rank + 1) * most]

    @property
    def local_shape(self) -> Shape:
        return (len(self.rows_of(self.rank)), *self.shape[1:])

    @property
    def elements(self) -> int:
        return math.prod(self.local_shape)

    @property
    def share(self) -> float:
        """Its part of the whole tensor's elements."""
        return len(self.rows_of(self.rank)) / max(1, self.shape[0])

    @property
    def start(self) -> int:
        """The index of its first element in the whole tensor."""
        return self.rows_of(self.rank).start * math.prod(self.shape[1:])

    @property
    def largest(self) -> int:
        """The elements in the largest shard. All ranks size their batches by it, so that they agree."""
        return len(self.rows_of(0)) * math.prod(self.shape[1:])


def carrier(group: Any, *choices: torch.device) -> torch.device:
    """The device to communicate on: the first of `choices` that the group supports, or else one that it does.

    NCCL supports only CUDA, while FSDP's CPU offload keeps shards on the host. If a group has a back end for each type
    of device, all ranks must choose the same one.
    """
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return next((device for device in choices if device.type in served), None) or torch.device(served[0])


class Collectives:
    """Makes and counts collective calls. `before` runs ahead of each, once its buffers exist."""

    def __init__(self) -> None:
        self.calls = 0
        self.bytes_sent = 0
        self.before: Callable[[], None] | None = None

    def sum(self, values: Tensor, group: Any) -> Tensor:
        """Sum over the group. With no group, sum over all ranks, and prefer the CPU, as their devices may differ."""
        choices = (HOST, values.device) if group is None else (values.device,)
        carried = values.to(carrier(group, *choices)).contiguous()
        self._begin(carried.nbytes)
        dist.all_reduce(carried, group=group)
        return carried.to(values.device)

    def join(self, stacks: Sequence[Tensor], parts: Sequence[Sequence[int]], shard: Shard) -> list[Tensor]:
        """Join the ranks' parts of stacked tensors, as [tensors, elements]. `parts` has each rank's elements."""
        # Sent as bytes, so that one call takes all types, and padded, since gloo needs equal sizes.
        rooms = [len(each) * max(sizes) * each.itemsize for each, sizes in zip(stacks, parts, strict=True)]
        *starts, size = accumulate((-(-room // _ALIGNMENT) * _ALIGNMENT for room in rooms), initial=0)
        sent = torch.empty(size, dtype=torch.uint8, device=carrier(shard.group, stacks[0].device))
        arrived = [torch.empty_like(sent) for _ in range(shard.world)]

        def part(buffer: Tensor, which: int, rank: int) -> Tensor:
            like, elements = stacks[which], parts[which][rank]
            return buffer[starts[which] :].view(like.dtype)[: len(like) * elements].view(len(like), elements)

        for which, stack in enumerate(stacks):
            part(sent, which, shard.rank).copy_(stack.flatten(1))
        self._begin(size)
        dist.all_gather(arrived, sent, group=shard.group)
        return [
            torch.cat([part(buffer, which, rank) for rank, buffer in enumerate(arrived)], 1).to(stack.device)
            for which, stack in enumerate(stacks)
        ]

    def on_whole_matrices(
        self, rows: Tensor, shard: Shard, turn: int, work: Callable[[Tensor, slice], Tensor]
    ) -> Tensor:
        """Gather each matrix of a batch on one rank, apply `work` there, and return this rank's rows of the results.

        `turn` rotates which ranks take the extra matrices when they do not divide evenly.
        """
        batch, height, columns = rows.shape
        even, odd = divmod(batch, shard.world)
        counts = [even + ((rank - turn) % shard.world < odd) for rank in range(shard.world)]
        own, first = counts[shard.rank], list(accumulate(counts, initial=0))[shard.rank]
        heights = [len(shard.rows_of(rank)) for rank in range(shard.world)]
        outward, inward = [count * height * columns for count in counts], [own * each * columns for each in heights]

        parts = self._swap(rows.reshape(-1), outward, inward, shard).split(inward)
        whole = torch.cat([part.view(own, each, columns) for part, each in zip(parts, heights, strict=True)], 1)
        del parts
        if own:
            whole = work(whole, slice(first, first + own))
        results = torch.cat([part.reshape(-1) for part in whole.split(heights, 1)])
        return self._swap(results, inward, outward, shard).view(rows.shape)

    def _swap(self, values: Tensor, sent: list[int], received: list[int], shard: Shard) -> Tensor:
        carried = values.to(carrier(shard.group, values.device))
        arrived = carried.new_empty(sum(received))
        self._begin((sum(sent) - sent[shard.rank]) * values.element_size())
        dist.all_to_all_single(arrived, carried, received, sent, group=shard.group)
        return arrived.to(values.device)

    def _begin(self, size: int) -> None:
        if self.before is not None:
            self.before()
        self.calls += 1
        self.bytes_sent += size
