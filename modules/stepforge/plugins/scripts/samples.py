"""Tells whether a script has put other weights into its model since the last step, such as those of its own EMA.

Such code writes through `.data`, which leaves no mark on a tensor. So a few values of a few tensors are compared.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepforge.core.sharding.dtensors import local_part
from stepforge.engine.freed import is_cut_short

_TENSORS, _VALUES = 16, 64


class WeightSamples:
    def __init__(self) -> None:
        self._taken: list[tuple[Tensor, Tensor]] = []

    def take(self, params: Sequence[Tensor]) -> None:
        """Runs after every step, and does not wait for the device."""
        trained = [param for param in params if param.requires_grad]
        spread = trained[:: len(trained) // _TENSORS | 1]  # an odd stride meets both of a layer's tensors
        self._taken = [(param, values.clone()) for param in spread if (values := _first_values(param)) is not None]

    def are_replaced(self, among: Sequence[Tensor]) -> bool:
        """Whether most of these have changed. A script that only clamps or renormalises some has not replaced them."""
        wanted = set(map(id, among))
        taken = [each for each in self._taken if id(each[0]) in wanted] or self._taken
        return 2 * sum(_has_changed(_first_values(param), then) for param, then in taken) > len(taken)


def _first_values(param: Tensor) -> Tensor | None:
    local = local_part(param)
    if not local.numel() or is_cut_short(local):
        return None
    few_rows = local[: -(-_VALUES * len(local) // local.numel())] if local.dim() else local
    return few_rows.reshape(-1)[:_VALUES]


def _has_changed(now: Tensor | None, then: Tensor) -> bool:
    """Scripts cast their model to sample or to save, which is no change."""
    casts = (then.dtype, torch.bfloat16, torch.float16)
    return now is not None and not any(torch.equal(now, then.to(dtype).to(now)) for dtype in casts)
