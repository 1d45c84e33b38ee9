"""The part of diagnostics that sibling optimizers share."""

import torch.distributed as dist

from stepforge.diagnostics.board import Board
from stepforge.diagnostics.journal import Journal
from stepforge.diagnostics.live import Watch
from stepforge.engine.plans import ShapePlanner


class Recording:
    """The diagnostics files, and the dry kernels.

    Those have a compiler of their own, so that one which fails to build cannot change the real steps' back end.
    """

    def __init__(self) -> None:
        self.shapes = ShapePlanner()
        self.parts = 0  # how many optimizers write to it
        self.has_told_of_eager = False
        self._journals: dict[str | None, Journal] = {}

    def journal(self, folder: str | None) -> Journal:
        """This rank's diagnostics file in `folder`."""
        if folder not in self._journals:
            rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
            self._journals[folder] = Journal(folder, rank, [Board] if rank else [Board, Watch])
        return self._journals[folder]
