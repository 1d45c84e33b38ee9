"""The norm of all gradients together, by which the kernels scale each gradient as they read it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stepforge.core.nonfinite import gradient_norms
from stepforge.core.tracker import Tracker
from stepforge.engine.batch import Batch, Member
from stepforge.engine.kernel import GRAD_SQ_LIMIT
from stepforge.engine.numbers import to_device
from stepforge.stages.additions import GLOBAL_NORM

if TYPE_CHECKING:
    from stepforge.core.groups import Groups


class GlobalNorm(Tracker):
    """It covers the groups that clip. A bad gradient is left out, since its tensor skips the step."""

    supplies = GLOBAL_NORM

    def __init__(self, groups: "Groups") -> None:
        self.last: Tensor | None = None

    def measure(self, groups: "Groups", members: Sequence[Member]) -> None:
        """Reads each gradient once, and does not wait for the device."""
        devices = [member.param.device for member in members]
        home = next((device for device in devices if device.type != "cpu"), devices[0])
        # One place for each parameter, so that the sum does not depend on the order in which they came.
        squares = torch.zeros(len(groups.index.members), dtype=torch.float32, device=home)
        for measured, norms in gradient_norms(members):
            places = torch.tensor([member.index for member in measured], device="cpu")
            squares.index_copy_(0, to_device(places, home), to_device(norms.square(), home))
        squares = groups.over_shards(squares)
        self.last = torch.where(squares < GRAD_SQ_LIMIT, squares, 0.0).sum().sqrt()

    def supply(self, groups: "Groups", batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        assert self.last is not None
        return to_device(self.last, batch.device).repeat(len(batch.params), 1, 1)
