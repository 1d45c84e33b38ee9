"""Keeps prodigy-plus's own optimizer counting steps correctly under a fused back pass."""

from typing import Any

from torch import Tensor


class Countdown:
    """prodigy-plus ends a step, and updates d, after as many calls of `step_parameter` as it has parameters.

    No hook runs for a tensor without a gradient, so its d would go wrong. This makes the missing calls.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    @classmethod
    def inside(cls, optimizer: Any) -> "Countdown | None":
        """The countdown of a prodigy-plus optimizer, which may stand inside wrappers. None for any other."""
        while optimizer is not None and not hasattr(optimizer, "parameters_to_process"):
            optimizer = getattr(optimizer, "optimizer", None)
        return None if optimizer is None else cls(optimizer)

    def run_out(self, listed: list[tuple[dict[str, Any], int, Tensor]]) -> None:
        """Make the calls that are still missing. No parameter has a gradient by now, so any will do."""
        for group, position, param in listed[: self._optimizer.parameters_to_process or 0]:
            self._optimizer.step_parameter(param, group, position)

    def reset(self) -> None:
        self._optimizer.parameters_to_process = None

    def ignore_empty_steps(self) -> list[Any]:
        """Add hooks that keep an empty `step()` from counting as a second step, which would decay d's numerator."""

        def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            has_closure = any(each is not None for each in (*args[1:], *kwargs.values()))
            if not has_closure and all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
                optimizer.parameters_to_process = -1  # from where it never reaches zero

        def after(*_: object) -> None:
            self.reset()

        return [self._optimizer.register_step_pre_hook(before), self._optimizer.register_step_post_hook(after)]
