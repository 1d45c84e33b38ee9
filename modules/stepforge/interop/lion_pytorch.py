"""lion-pytorch."""

from collections.abc import Sequence

from stepforge.interop.checkpoint_format import CheckpointFormat, Values
from stepforge.interop.library_class import LibraryClass, taking

LION = LibraryClass(
    **taking("LION", "betas weight_decay"), usual={"decoupled_weight_decay": False}, back_ends=("use_triton",)
)
CLASSES = {"Lion": LION}


class _Lion(CheckpointFormat):
    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        return super().recognises(group, states) and "eps" not in group


FORMAT = _Lion("lion-pytorch's Lion", "betas weight_decay", "exp_avg")
