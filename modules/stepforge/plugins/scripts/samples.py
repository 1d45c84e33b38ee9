"""Tells which weights a script has changed since the last step, as by pruning or by copying its own EMA in.

Such code writes through `.data`, which leaves no mark on a tensor. So some values from all over each are compared.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from stepforge.core.sharding.dtensors import is_dtensor, local_part

_VALUES = 64  # of each tensor, at most
_Layout = tuple[Tensor, torch.Size, tuple[int, ...], int]  # a parameter, its local shape and strides, and the count


class WeightSamples:
    def __init__(self) -> None:
        self._taken: list[tuple[list[_Layout], Tensor]] = []

    @torch.no_grad()
    def take(self, weights: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From each parameter's training weights. It runs after every step, so it copies once a device, and no more."""
        alike = defaultdict[object, tuple[list[_Layout], list[Tensor]]](lambda: ([], []))
        for param, values in weights:
            local = local_part(values) if is_dtensor(values) else values
            layouts, views = alike[local.device, local.dtype]
            views.append(view := _spread(local))
            layouts.append((param, local.shape, local.stride(), view.numel()))
        self._taken = [(layouts, torch.cat(views)) for layouts, views in alike.values()]

    def edited(self) -> set[int]:
        """The ids of the parameters that have changed. Scripts cast and move their model, which is no change."""
        found = set()
        for layouts, joined in self._taken:
            samples = joined.cpu().split([layout[-1] for layout in layouts])
            for (param, shape, strides, _), then in zip(layouts, samples, strict=True):
                local = local_part(param)
                if local.shape != shape or (local.stride() == strides and _differs(_spread(local).cpu(), then)):
                    found.add(id(param))
        return found


def _spread(tensor: Tensor) -> Tensor:
    """A view of evenly spaced values. An odd step does not keep to one column."""
    count = tensor.numel()
    step = count // _VALUES + 1 | 1
    return tensor.as_strided((-(-count // step),), (step,))


def _differs(now: Tensor, then: Tensor) -> bool:
    casts = (then.to(dtype).to(now.dtype) for dtype in (then.dtype, torch.bfloat16, torch.float16))
    return not any(torch.allclose(now, each, rtol=0, atol=0, equal_nan=True) for each in casts)
