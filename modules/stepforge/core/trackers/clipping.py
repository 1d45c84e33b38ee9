"""The norm of all gradients together, by which the kernels scale each gradient as they read it."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from stepforge.core.groups import Groups
from stepforge.core.trackers.base import Tracker
from stepforge.engine.backends.compiler import Compiler
from stepforge.engine.batch import Batch, Member
from stepforge.engine.kernel import GRAD_SQ_LIMIT
from stepforge.engine.norms import GradientNorms
from stepforge.engine.numbers import to_device
from stepforge.stages.additions import GLOBAL_NORM, OWN_GRAD_SQ


class GlobalNorm(Tracker):
    """The norm over all groups that clip. A bad gradient is left out, since its tensor skips the step."""

    supplies = GLOBAL_NORM
    not_shared: ClassVar[Mapping[str, str]] = {
        "clip_grad_norm": "They do not share a norm: clip_grad_norm limits the gradients of each by itself."
    }

    def __init__(self) -> None:
        self.last: Tensor | None = None
        self.squares = torch.empty(0, device="cpu")  # one for each parameter
        self.norms = GradientNorms()

    def measure(self, groups: Groups, members: Sequence[Member], compiler: Compiler | None) -> None:
        """Find the norm. It reads each gradient once, and does not wait for the device."""
        devices = list(dict.fromkeys(member.param.device for member in members or groups.index.members))
        home = next((device for device in devices if device.type != "cpu"), devices[0])
        # One entry for each parameter, so that the sum does not depend on the order in which they came.
        table = torch.zeros(len(groups.index.members), dtype=torch.float32, device=home)
        for measured, squares in self.norms.squares(members, compiler):
            indices = torch.frombuffer(array("q", [member.index for member in measured]), dtype=torch.int64)
            table.scatter_(0, to_device(indices, home), to_device(squares, home))
        self.squares = table = groups.over_shards(table)
        if (flat_group := groups.sharding.flat_group) is not None:  # then groups that do not clip are measured too
            self.squares = groups.sharding.collectives.sum(table, flat_group)
            clips = [bool(group.get("clip_grad_norm")) for group in groups for _ in group["params"]]
            table = torch.where(to_device(torch.tensor(clips, device="cpu"), home), self.squares, 0.0)
            if not any(clips):
                return
        self.last = torch.where(table < GRAD_SQ_LIMIT, table, 0.0).sum().sqrt()

    def supply(self, groups: Groups, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        assert self.last is not None
        return to_device(self.last, batch.device).repeat(len(batch.params), 1, 1)


class OwnSquares(Tracker):
    """Hands each tensor the squared norm that clipping has found, so that its kernel need not read it twice."""

    supplies = OWN_GRAD_SQ

    def __init__(self, global_norm: GlobalNorm) -> None:
        self._global_norm = global_norm

    def supply(self, groups: Groups, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        return batch.rows_of(to_device(self._global_norm.squares, batch.device)).view(-1, 1, 1)
