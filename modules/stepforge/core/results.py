"""The tallies that kernels have reported in the open step."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from stepforge.engine.ambient import version_of
from stepforge.engine.batch import Batch
from stepforge.engine.numbers import to_device


class StepResults:
    """Collects each batch's results, so that trackers join them once a step, however the step was driven."""

    def __init__(self) -> None:
        self.entries: list[tuple[Batch, dict[str, Tensor]]] = []
        self.turns: set[int] = set()  # the parameters that `step_parameter` has had in the open step
        self.stepped_alone: dict[int, weakref.ref[Tensor]] = {}  # the gradients that it used
        self._versions: dict[int, int] = {}  # those gradients' version counters at the time

    @property
    def is_open(self) -> bool:
        return bool(self.entries or self.turns)

    def mark(self, param: Tensor, grad: Tensor) -> None:
        """Note that `step_parameter` has used this gradient."""
        key = id(param)
        self._versions[key], self.stepped_alone[key] = version_of(grad), weakref.ref(grad)
        self.turns.add(key)

    def has_used(self, param: Tensor) -> bool:
        """Whether `step_parameter` has already applied the gradient that this parameter holds."""
        if id(param) not in self.stepped_alone:
            return False
        grad, version = self.stepped_alone[id(param)], self._versions[id(param)]
        return param.grad is not None and grad() is param.grad and version == version_of(param.grad)

    @property
    def home(self) -> torch.device:
        """Where sums are joined: an accelerator if there is one, as copies to it need no wait."""
        devices = [batch.device for batch, _ in self.entries]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def by_device(self, name: str) -> dict[torch.device, tuple[Tensor, Tensor]]:
        """The indices of the parameters that reported `name`, and their values."""
        found: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for batch, results in self.entries:
            if name in results:
                indices, values = found[batch.device]
                indices.append(batch.index)
                values.append(results[name])
        return {device: (torch.cat(indices), torch.cat(values).view(-1)) for device, (indices, values) in found.items()}

    def table(self, name: str, count: int, home: torch.device) -> Tensor:
        """One value a parameter, 0 where there is none. Sums over it do not depend on the order of the batches."""
        table = torch.zeros(count, dtype=torch.float32, device=home)
        for indices, values in self.by_device(name).values():
            # Added, as a batch reports 0 for a member that was not due in it, and that may have stepped in another.
            table.index_add_(0, to_device(indices, home), to_device(values.float(), home))
        return table

    def tables(self, names: Iterable[str], count: int) -> Tensor:
        """One row a name, so that a single read brings them all from the device."""
        home = self.home
        return torch.stack([self.table(name, count, home) for name in names])
