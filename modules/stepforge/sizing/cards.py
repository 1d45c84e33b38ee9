"""The card's size, and whether a job fits it."""

from typing import NamedTuple

import torch

from stepforge.factory.memory import Footprint
from stepforge.utils.tables import amount

GB = 2**30
RESERVE = 2.0  # in GB: the least that activations, a step's working memory and CUDA's own are given


class Card(NamedTuple):
    size: float  # in GB
    reserve: float = RESERVE

    @property
    def room(self) -> int:
        """The bytes that a job may keep."""
        return int((self.size - self.reserve) * GB)

    def fits(self, size: Footprint) -> bool | None:
        """None if the answer depends on state whose size is not known."""
        return False if size.at_least > self.room else None if size.state is None else True

    def verdict(self, size: Footprint) -> str:
        """A sentence that lacks its subject."""
        left, is_exact = int(self.size * GB) - size.at_least, size.state is not None
        if (fits := self.fits(size)) is None:
            return "is built by another library, so the size of its state is not known."
        if fits:
            return f"fits, with {amount(left)} left for activations."
        if left <= 0:
            return f"is {'at least ' * (not is_exact)}{amount(-left)} over, before any activations."
        most = "only" if is_exact else "at most"
        return f"leaves {most} {amount(left)} for activations, which are likely to need {self.reserve:g} GB or more."


def card_size(device: str = "cuda") -> float | None:
    """In GB, or None if the device is no card of this computer."""
    try:
        return round(float(torch.cuda.get_device_properties(device).total_memory) / GB, 1)
    except (AssertionError, RuntimeError, ValueError):  # as torch tells of no card, a bad name and a CPU
        return None
