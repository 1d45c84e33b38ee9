"""Lookahead around any optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.siblings import NUMBER
from stepforge.engine.kernel import working_dtype
from stepforge.options import OPTIONS
from stepforge.storage import noise, rounding
from stepforge.wrappers.base import Wrapper, innermost

_NOISE_SEED = -1  # no noise_seed is negative, so these draws differ from the inner optimizer's


class Lookahead(Wrapper):
    """After every k-th step of a parameter, set slow = slow + alpha (w - slow), and then w = slow.

    A trainer's edit of w counts as part of the progress since the last such step.
    """

    prefix = "lookahead_"
    _own_keys = ("slow", "steps")

    def __init__(self, optimizer: Optimizer, k: int = 5, alpha: float = 0.5) -> None:
        super().__init__(optimizer)
        self.k, self.alpha = OPTIONS["lookahead_k"].check(k, "k"), OPTIONS["lookahead_alpha"].check(alpha, "alpha")

    @property
    def supports_fused_back_pass(self) -> bool:
        """False where `step_parameter` defers the step: until the norm is known, or a partner's gradient has come."""
        core = innermost(self)
        if isinstance(core, CoreOptimizer) and core.declaration.takes_pairs:
            return False
        return super().supports_fused_back_pass and not any(group.get("clip_grad_norm") for group in self.param_groups)

    def _shared(self) -> dict[str, Any]:
        return {"in_use": True}

    def _checked_own(self, param: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
        tensors = dict(saved)
        steps = tensors.pop("steps", None)
        if not isinstance(steps, int) or steps < 0:
            raise ValueError(f"its count of steps is {steps!r}.")
        return {**super()._checked_own(param, tensors), "steps": steps}

    def _before(self, params: list[Tensor]) -> None:
        for param in params:
            if not self._has_started(param) or not self.own[param]["steps"]:  # its first step may have been refused
                exact = self.exact_weights(param)
                start = param.detach() if exact is None else exact
                self.own[param] = {"slow": start.to(self._home(param), copy=True), "steps": 0}

    def _after(self, params: list[Tensor], prepared: None) -> None:
        for param in params:
            own = self.own[param]
            own["steps"] += 1
            is_due, dtype = own["steps"] % self.k == 0, working_dtype(param.dtype)
            exact = self.exact_weights(param) if is_due or own["steps"] == 1 else None
            if exact is not None:
                own["slow"] = own["slow"].to(dtype)
            if is_due:
                fast = param.to(dtype) if exact is None else exact
                pulled = fast.lerp(own["slow"].to(param.device, dtype), 1 - self.alpha).contiguous()
                if exact is None and param.dtype in rounding.DROPPED_BITS:  # a small pull must not be rounded away
                    seed = _NOISE_SEED - self.param_groups[0].get(NUMBER, 0)
                    key = noise.parameter_key(seed, self._positions.number(param, self.param_groups))
                    pulled = _rounded(pulled, param.dtype, key, own["steps"])
                self.write_weights(param, pulled)
                own["slow"] = pulled.to(self._home(param), param.dtype if exact is None else dtype)


def _rounded(values: Tensor, dtype: torch.dtype, parameter_key: int, steps: int) -> Tensor:
    key, step = (
        torch.full((1, 1, 1), number, dtype=torch.int32, device=values.device) for number in (parameter_key, steps)
    )
    dither = rounding.weight_dither(noise.random_bits(key, step, 1, values.numel()), dtype)
    return rounding.round_stochastically(values.view(1, 1, -1), dither, dtype).view(values.shape)
