"""Adds up the sums of all shards that step together, with one collective call for each round."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.batch import Batch, are_same
from stepforge.engine.in_place import InPlaceBatch
from stepforge.engine.kernel import Tensors
from stepforge.engine.numbers import to_device
from stepforge.engine.shards import Collectives

_Buffer = tuple[int, torch.device, torch.dtype]  # begins with its round


class Exchange:
    """The buffers for some batches' sums. They go by the parameters' order, so the ranks' batches may differ."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._due = [batch.due_params for batch in batches]
        starts, sizes = _lay_out(batches)
        self.rounds = 1 + max(number for number, _, _ in sizes)
        with lasting_tensors():
            self._buffers = {key: torch.zeros(size, dtype=key[2], device=key[1]) for key, size in sizes.items()}
            self._group = batches[0].members[0].shard.group if batches[0].members[0].shard else None
            self._addresses: dict[int, dict[str, list[int]]] = defaultdict(dict)  # by a batch's position
            self._places: dict[int, dict[str, tuple[int, Tensor, Tensor]]] = defaultdict(dict)
            for position, batch in enumerate(batches):
                for (spec, number), own in zip(batch.sums, starts[position], strict=True):
                    buffer = self._buffers[number, batch.device, spec.dtype]
                    if isinstance(batch, InPlaceBatch):
                        self._addresses[position][spec.key] = [buffer.data_ptr() + at * buffer.itemsize for at in own]
                    else:
                        width = spec.matrix(*batch.items[0].recipe.passes[0][1])[1]
                        places = torch.tensor(own, device="cpu").view(-1, 1, 1) + torch.arange(width, device="cpu")
                        self._places[position][spec.key] = number, buffer, to_device(places, batch.device)

    @classmethod
    def begin(cls, batches: Sequence[Batch]) -> "Exchange":
        """The exchange for these batches, cleared. The first batch keeps it for as long as the same members are due."""
        exchange: Exchange | None = batches[0].exchange
        if exchange is None or not are_same(exchange._due, [batch.due_params for batch in batches]):
            exchange = batches[0].exchange = cls(batches)
        for buffer in exchange._buffers.values():
            buffer.zero_()  # an empty shard writes nothing
        for position, batch in enumerate(batches):
            if isinstance(batch, InPlaceBatch):
                batch.point_at_sums(exchange._addresses[position])
        return exchange

    def read(self, position: int) -> Tensors:
        """Copies of a stacked batch's sums."""
        return {key: buffer[places] for key, (_, buffer, places) in self._places[position].items()}

    def write(self, position: int, number: int, sums: Tensors) -> None:
        """Put in a stacked batch's part of one round's sums."""
        for key, (found_in, buffer, places) in self._places[position].items():
            if found_in == number:
                buffer[places] = sums[key]

    def add_up(self, number: int, collectives: Collectives) -> None:
        """End a round."""
        for (found_in, _, _), buffer in self._buffers.items():
            if found_in == number and (total := collectives.sum(buffer, self._group)) is not buffer:
                buffer.copy_(total)


def _lay_out(batches: Sequence[Batch]) -> tuple[list[list[list[int]]], dict[_Buffer, int]]:
    """Where each sum of each batch's members begins, and each buffer's size."""
    starts = [[[0] * len(batch.items) for _ in batch.sums] for batch in batches]
    sizes: dict[_Buffer, int] = defaultdict(int)
    due = []
    for position, batch in enumerate(batches):
        ids = set(map(id, batch.due_params))
        due += [(each.index, position, row) for row, each in enumerate(batch.members) if id(each.param) in ids]
    for _, position, row in sorted(due):
        batch = batches[position]
        for (spec, number), own in zip(batch.sums, starts[position], strict=True):
            key = number, batch.device, spec.dtype
            own[row] = sizes[key]
            sizes[key] += spec.matrix(*batch.items[row].recipe.passes[0][1])[1]
    return starts, sizes
