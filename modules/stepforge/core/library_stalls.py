"""The warnings of `stalls`, for optimizers that other libraries build."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepforge.core.group_reader import Group
from stepforge.core.stalls import HOPELESS, StallWatch, sample, sample_rms

_FP16_ZERO = 2**-25

# Libraries whose step is the rate times the gradient, or times the weights' RMS.
_FOLLOW_GRADIENTS = ("SGD", "SGD_8BIT", "SCHEDULE_FREE_SGD", "ASGD", "ADADELTA", "LARS", "LARS_8BIT")
_FOLLOW_WEIGHTS = ("TORCH_ADAFACTOR", "LAMB")


class LibraryWatch(StallWatch[Group]):
    """The watch of another library's optimizer. `name` is that of its entry."""

    def __init__(self, optimizer: Optimizer, name: str, *, estimates: bool, is_asked_for: bool) -> None:
        super().__init__()
        self._is_asked_for = is_asked_for
        self._name, self._is_self_tuning = name, estimates
        self._is_new: bool | None = None
        self._has_wide_state = type(optimizer).__module__.startswith("bitsandbytes")
        for group in optimizer.param_groups:
            self.admit(group)

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_new is None:
            self._is_new = not any(_has_stepped(state) for state in optimizer.state.values())
        self.look(optimizer.param_groups, lambda group: group)
        self._is_new = False

    def refuses(self, fault: str) -> bool:
        """Refuse only at a new run's first step, where no work is lost. One gradient is too little to judge SGD by."""
        stalls = fault == HOPELESS and not (self._is_asked_for or self._name in _FOLLOW_GRADIENTS)
        return (stalls or fault == "underflow") and bool(self._is_new)

    def keeps_steps(self, param: Tensor, settings: Group) -> bool:
        return bool(settings.get("stochastic_rounding")) and param.dtype is torch.bfloat16  # prodigy-plus's

    def rate(self, settings: Group) -> float:
        return float(settings["lr"])

    def estimate(self, settings: Group) -> float | None:
        return float(settings["d"]) if self._is_self_tuning else None

    def step_over_rate(self, param: Tensor, weights: Tensor, settings: Group) -> float:
        if self._name in _FOLLOW_GRADIENTS:
            return (
                0.0 if param.grad is None else sample_rms(sample(param.grad)) / (1 - settings.get("momentum", 0) or 1)
            )
        return sample_rms(weights) if self._name in _FOLLOW_WEIGHTS else 1.0

    def cure(self, settings: Group) -> str:
        own = "Switch on stochastic_rounding with bf16 weights, use" if "stochastic_rounding" in settings else "Use"
        return f"{own} a core entry such as ADAMW_ADV, which rounds stochastically, or train fp32 weights."

    def blow_ups(self, params: list[Tensor], settings: Group) -> Iterator[tuple[str, str]]:
        eps = settings.get("eps")
        vanishes = isinstance(eps, int | float) and eps <= _FP16_ZERO
        at_risk = (vanishes or self._is_self_tuning) and not self._has_wide_state
        if at_risk and any(param.dtype is torch.float16 for param in params):
            lost = f"its eps of {eps:g} and the squares of small gradients" if vanishes else "the sums that raise d"
            message = (
                f"{self._name} keeps the state of fp16 weights in fp16, where {lost} round to 0. The weights will turn "
                "into NaN or stand still. Use a core entry such as ADAMW_ADV, or train fp32 weights."
            )
            yield "underflow", message


def _has_stepped(state: Any) -> bool:
    """Having state is not proof, because some classes make it in their constructor."""
    return bool(state.get("step", len(state))) if isinstance(state, dict) else False


_WATCHES: WeakKeyDictionary[Optimizer, LibraryWatch] = WeakKeyDictionary()


def watch_library(optimizer: Optimizer, name: str, *, estimates: bool, is_asked_for: bool) -> None:
    """Check for stalls before each step. With `is_asked_for`, the user chose the library, so a stall only warns."""
    _WATCHES[optimizer] = watch = LibraryWatch(optimizer, name, estimates=estimates, is_asked_for=is_asked_for)
    optimizer.register_step_pre_hook(watch.before_step)


def before_hooked_step(optimizer: Any) -> None:
    """Run the check for a fused back pass, which never calls `step()`. The optimizer may stand inside wrappers."""
    while optimizer is not None and optimizer not in _WATCHES:
        optimizer = getattr(optimizer, "optimizer", None)
    if optimizer is not None:
        _WATCHES[optimizer].before_step(optimizer)
