"""Divides the factors of LoRAs into cohorts: by rank, and then by size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from stepforge.engine.batch import BatchItem, PartnerOf
from stepforge.engine.kernel import working_dtype

# A cohort holds all its updates and new momenta at once, so it is cut at this many batches: up to 200 MB on a card.
_MOST_BATCHES = 8
_MOST_ON_CPU = 3  # the system would take more memory back after each cohort, and faulting it in again is slow


def in_cohorts(items: Sequence[BatchItem], partner_of: PartnerOf) -> Iterator[list[BatchItem]]:
    """Divide the items of whole pairs. Pairs of equal shapes stay side by side, so that they make few batches."""
    by_id = {id(item.member.param): item for item in items}
    alike: dict[tuple[int, torch.dtype, torch.device], list[tuple[BatchItem, BatchItem]]] = defaultdict(list)
    rank_first = [item for item in items if item.kind[1].tags.rank_axis == 0]
    for first in sorted(rank_first, key=lambda item: item.member.index):
        rank, dtype = len(first.member.owner), working_dtype(first.recipe.dtype)
        alike[rank, dtype, first.placement.device].append((first, by_id[id(partner_of(first.member.param))]))
    for (_, _, device), pairs in alike.items():
        batches = _MOST_ON_CPU if device.type == "cpu" else _MOST_BATCHES
        most = batches * max(item.placement.batch_elements for item in pairs[0])
        cohort, elements = list[BatchItem](), 0
        for pair in sorted(pairs, key=lambda pair: [item.member.owner.shape for item in pair]):
            size = sum(item.member.owner.numel() for item in pair)
            if cohort and elements + size > most:
                yield cohort
                cohort, elements = [], 0
            cohort += pair
            elements += size
        yield cohort
