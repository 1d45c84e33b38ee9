"""The fast path of `step_parameter`, for a tensor that steps in place as it did the last time."""

from collections.abc import Hashable

from torch import Tensor

from stepforge.engine.batch import Batch
from stepforge.engine.in_place import SingleTensorBatch
from stepforge.engine.numbers import Numbers
from stepforge.engine.plans import GroupPlan


class HookedBatches:
    """In each step, only the first tensor of each kind is planned. The others of that kind reuse its numbers."""

    def __init__(self) -> None:
        self.batches: dict[int, SingleTensorBatch] = {}  # by a parameter's id
        self.numbers: dict[tuple[GroupPlan, int], Numbers] = {}  # of the open step
        self._kinds: dict[Hashable, int] = {}  # kinds are numbered, as a number is far quicker to hash

    def remember(self, param: Tensor, plan: GroupPlan, batch: Batch, numbers: Numbers) -> None:
        """Keep the batch that has just been planned for `param`, if the fast path can run it."""
        if isinstance(batch, SingleTensorBatch):
            _, (_, shape_key), *how = batch.items[0]
            batch.kind_number = self._kinds.setdefault((shape_key, *how), len(self._kinds))
            self.batches[id(param)], self.numbers[plan, batch.kind_number] = batch, numbers
        else:
            self.batches.pop(id(param), None)
