"""The keys of a parameter's state that stepforge owns, derived from the known slots and their possible formats."""

from functools import lru_cache

import torch

from stepforge.engine.kernel import STEP
from stepforge.engine.layout import Storage
from stepforge.stages.slots import known_slot_count, known_slots
from stepforge.storage.eight_bit import EightBit, PerRoot
from stepforge.storage.formats import Factored, Quantised
from stepforge.storage.specs import Extent, Format
from stepforge.storage.weights import BlockAnchor


def own_keys() -> frozenset[str]:
    """Every key that a rule may own. Anything else in a parameter's state is the trainer's, and is left alone."""
    return _own_keys(known_slot_count())


def sampled_keys() -> set[str]:
    """The keys that hold a value for every n-th weight."""
    return {spec.key for each in _formats(known_slot_count()) for spec in each.specs if spec.extent is Extent.SAMPLED}


def compact_keys() -> set[str]:
    """The keys of the compact formats, which need the whole tensor."""
    kinds = (Factored, EightBit, PerRoot, Quantised, BlockAnchor)
    compact = [each for each in _formats(known_slot_count()) if isinstance(each, kinds)]
    return {spec.key for each in compact for spec in each.specs}


def eight_bit_keys() -> set[str]:
    """The keys of the 8-bit formats."""
    return {s.key for each in _formats(known_slot_count()) if isinstance(each, EightBit | PerRoot) for s in each.specs}


@lru_cache(maxsize=1)
def _own_keys(slot_count: int) -> frozenset[str]:
    return frozenset([STEP.key, *(spec.key for each in _formats(slot_count) for spec in each.specs)])


@lru_cache(maxsize=1)
def _formats(slot_count: int) -> list[Format]:
    """Every format of every slot. `slot_count` only invalidates the cache, and bf16 weights allow all formats."""
    return [each for slot in known_slots() for each in Storage(torch.bfloat16).alternatives(slot)]
