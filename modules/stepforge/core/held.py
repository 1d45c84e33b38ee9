"""Keeps the gradients that hooks deliver one at a time, because clipping needs the norm of all of them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from stepforge.engine.freed import require_storage
from stepforge.engine.plans import GroupPlan


class HeldGradients:
    def __init__(self) -> None:
        self._held: list[tuple[Tensor, Tensor, GroupPlan]] = []

    def __bool__(self) -> bool:
        return bool(self._held)

    def hold(self, param: Tensor, grad: Tensor, plan: GroupPlan) -> None:
        """Keep a copy of the gradient, since the trainer may clear its own."""
        require_storage(f"a parameter of shape {tuple(param.shape)}", {"grad": grad})
        self._held.append((param, grad.detach().clone(), plan))

    @contextmanager
    def attached(self) -> Iterator[dict[GroupPlan, list[Tensor]]]:
        """Inside the block, each parameter's `grad` is its held gradient. Yields the parameters by plan."""
        present = [param.grad for param, _, _ in self._held]
        by_plan: dict[GroupPlan, list[Tensor]] = {}
        try:
            for param, grad, plan in self._held:
                param.grad = grad
                by_plan.setdefault(plan, []).append(param)
            yield by_plan
        finally:
            for (param, _, _), own in zip(self._held, present, strict=True):
                param.grad = own
