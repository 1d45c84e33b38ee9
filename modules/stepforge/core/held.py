"""Keeps the gradients that hooks deliver one at a time, for a step that needs others too.

Clipping needs the norm of all of them, and a LoRA's two matrices may be stepped together.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from stepforge.engine.freed import require_storage
from stepforge.engine.plans import GroupPlan


class HeldGradients:
    def __init__(self) -> None:
        self._held: dict[int, tuple[Tensor, Tensor, GroupPlan]] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def plan_of(self, param: Tensor | None) -> GroupPlan | None:
        """None unless its gradient is held."""
        return self._held[id(param)][2] if id(param) in self._held else None

    def split_off(self, *params: Tensor) -> "HeldGradients":
        """Hand over those of these parameters' gradients that are held."""
        part = HeldGradients()
        part._held = {id(param): self._held.pop(id(param)) for param in params if id(param) in self._held}
        return part

    def hold(self, param: Tensor, grad: Tensor, plan: GroupPlan) -> None:
        """Keep a copy of the gradient, since the trainer may clear its own."""
        require_storage(f"a parameter of shape {tuple(param.shape)}", {"grad": grad})
        self._held[id(param)] = param, grad.detach().clone(), plan

    @contextmanager
    def attached(self) -> Iterator[dict[GroupPlan, list[Tensor]]]:
        """Inside the block, each parameter's `grad` is its held gradient. Yields the parameters by plan."""
        present = [param.grad for param, _, _ in self._held.values()]
        by_plan: dict[GroupPlan, list[Tensor]] = {}
        try:
            for param, grad, plan in self._held.values():
                param.grad = grad
                by_plan.setdefault(plan, []).append(param)
            yield by_plan
        finally:
            for (param, _, _), own in zip(self._held.values(), present, strict=True):
                param.grad = own
