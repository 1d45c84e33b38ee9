"""Notices a trainer that steps the groups in turn, by showing the optimizer one at a time, as DeepSpeed's ZeRO does."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from stepforge.core.group_reader import Group


class Turns:
    """A turn is part of a step. The other groups stay, so that statistics such as Prodigy's d cover them all."""

    def __init__(self) -> None:
        self._all: list[Group] = []  # the optimizer's own list
        self._shown: list[Group] | None = None

    def follow(self, optimizer: Optimizer) -> None:
        """Take the optimizer's list of groups to be complete."""
        self._all = optimizer.param_groups

    def group_of_turn(self, optimizer: Optimizer) -> Group | None:
        """The group whose turn it is, if any. A list that stays for a second step is the trainer's lasting choice."""
        shown = optimizer.param_groups
        if len(shown) != 1 or len(self._all) < 2 or shown is self._shown:
            return None
        return shown[0] if any(group is shown[0] for group in self._all) else None

    @contextmanager
    def all_groups(self, optimizer: Optimizer) -> Iterator[None]:
        """Give the optimizer all its groups back inside the block."""
        self._shown, optimizer.param_groups = optimizer.param_groups, self._all
        try:
            yield
        finally:
            optimizer.param_groups = self._shown
