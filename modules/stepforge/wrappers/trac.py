"""TRAC around any optimizer: Muppidi, Zhang and Yang, "Fast TRAC" (arXiv 2405.16642)."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepforge.engine.kernel import working_dtype
from stepforge.options import OPTIONS
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.storage.weights import exact_weights
from stepforge.wrappers.base import Wrapper

_DISCOUNTS = (0.9, 0.99, 0.999, 0.9999, 0.99999, 0.999999)
_TINY = 1e-8  # the first scale, and the guard of each division
_LARGEST_ARGUMENT = 9.0  # beyond this, erfi leaves fp32

_Earlier = tuple[list[tuple[Tensor, Tensor | None]], float]


@cache
def _series(terms: int) -> tuple[float, list[float]]:
    """Weideman's 1994 expansion of the Faddeeva function: its length scale and coefficients, the highest first."""
    length, points = math.sqrt(terms / math.sqrt(2)), 2 * terms
    angles = [math.pi * k / points for k in range(1 - points, points)]
    heights = [math.exp(-(t * t)) * (length**2 + t * t) for t in (length * math.tan(angle / 2) for angle in angles)]
    return length, [
        sum(height * math.cos(n * angle) for height, angle in zip(heights, angles, strict=True)) / (2 * points)
        for n in range(terms, 0, -1)
    ]


def erfi(x: float, terms: int) -> float:
    """The imaginary error function, as exp(x^2) Im w(x)."""
    length, coefficients = _series(terms)
    below = complex(length, -x)
    ratio, polynomial = complex(length, x) / below, 0j
    for coefficient in coefficients:
        polynomial = polynomial * ratio + coefficient
    return math.exp(x * x) * (2 * polynomial / below**2 + 1 / math.sqrt(math.pi) / below).imag


class TRAC(Wrapper):
    """w = w0 + s D, where D sums the inner optimizer's steps, and s is learnt from whether going along D pays.

    s starts near 1e-8, which 16-bit weights cannot show, so those are followed in an fp32 copy.
    """

    prefix = "trac_"

    def __init__(self, optimizer: Optimizer, num_coefs: int = 128) -> None:
        super().__init__(optimizer)
        self.num_coefs = OPTIONS["trac_num_coefs"].check(num_coefs, "num_coefs")
        self.scale, self.variances, self.gains = 0.0, [0.0] * len(_DISCOUNTS), [_TINY] * len(_DISCOUNTS)

    @property
    def supports_fused_back_pass(self) -> bool:
        return False

    def _before(self, params: list[Tensor]) -> _Earlier:
        """The weights as they stand, with the inner optimizer's masters, and the slope of the loss along D."""
        slopes: dict[torch.device, list[Tensor]] = {}
        for param in params:
            if "start" not in self.own[param]:
                self.own[param] = {"start": param.detach().to(self._home(param), copy=True)}
            grad: Any = param.grad
            direction = self._direction(param, param)
            slopes.setdefault(param.device, []).append((direction * grad.to_dense().to(param.device)).sum())
        # A bad gradient has no say.
        slope = sum(torch.stack(each).nan_to_num(0, 0, 0).sum().item() for each in slopes.values())
        return [(param.detach().clone(), self._master(param)) for param in params], slope

    def _after(self, params: list[Tensor], prepared: _Earlier) -> None:
        if not params:
            return
        earlier, slope = prepared
        scale = self._next_scale(slope)
        for param, (before, master_before) in zip(params, earlier, strict=True):
            master = self._master(param)
            after = param.to(working_dtype(param.dtype)) if master is None else master
            direction = self._direction(param, before).add_(
                after - (before if master_before is None else master_before)
            )
            self._set_weights(param, direction.mul_(max(scale, 0.0)).add_(self.own[param]["start"].to(param.device)))
        self.scale = scale

    def _master(self, param: Tensor) -> Tensor | None:
        return super()._exact(param)

    def _exact(self, param: Tensor) -> Tensor | None:
        own = self.own[param]
        is_followed = "exact" in own and param.dtype in DROPPED_BITS
        return exact_weights(own["exact"].to(param.device), param) if is_followed else self._master(param)

    def _set_weights(self, param: Tensor, values: Tensor) -> None:
        super()._set_weights(param, values)
        if param.dtype in DROPPED_BITS:
            self.own[param]["exact"] = values.to(self._home(param))

    def _direction(self, param: Tensor, weights: Tensor) -> Tensor:
        own = self.own[param]
        if "exact" in own and weights.dtype in DROPPED_BITS:
            weights = exact_weights(own["exact"].to(param.device), weights)
        offset: Tensor = weights.to(working_dtype(param.dtype)) - own["start"].to(param.device)
        return offset / (self.scale + _TINY or _TINY)

    def _next_scale(self, slope: float) -> float:
        self.variances = [each * beta**2 + slope**2 for each, beta in zip(self.variances, _DISCOUNTS, strict=True)]
        self.gains = [each * beta - slope for each, beta in zip(self.gains, _DISCOUNTS, strict=True)]
        ratios = [
            gain / (math.sqrt(2 * variance) + _TINY) for gain, variance in zip(self.gains, self.variances, strict=True)
        ]
        bets = [erfi(max(-_LARGEST_ARGUMENT, min(ratio, _LARGEST_ARGUMENT)), self.num_coefs) for ratio in ratios]
        return _TINY * sum(bets) / erfi(math.sqrt(0.5), self.num_coefs)

    def _shared(self) -> dict[str, Any]:
        return {"scale": self.scale, "variances": list(self.variances), "gains": list(self.gains)}

    def _checked_shared(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        fresh = TRAC(self.optimizer)._shared()
        saved = saved or fresh
        lists = {name: [float(each) for each in saved[name]] for name in ("variances", "gains")}
        if any(len(values) != len(_DISCOUNTS) for values in lists.values()):
            raise ValueError("its sums have the wrong length.")
        return {"scale": float(saved["scale"]), **lists}
