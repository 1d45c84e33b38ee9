"""TRAC around any optimizer: Muppidi, Zhang and Yang, "Fast TRAC" (arXiv 2405.16642)."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepforge.engine.kernel import GRAD_SQ_LIMIT, working_dtype
from stepforge.options import OPTIONS
from stepforge.stages.additions import NORM_EPS
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.storage.weights import exact_weights
from stepforge.wrappers.base import Wrapper

_DISCOUNTS = (0.9, 0.99, 0.999, 0.9999, 0.99999, 0.999999)
_TINY = 1e-8  # the first scale, and the guard of each division
_LARGEST_ARGUMENT = 9.0  # beyond this, erfi leaves fp32

_Earlier = tuple[list[tuple[Tensor, Tensor | None]], dict[Tensor, float]]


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


class _Path(NamedTuple):
    """One parameter's start w0 and direction D, and the scale s >= 0 of its last step."""

    start: Tensor
    direction: Tensor
    scale: float

    def weights(self) -> Tensor:
        return torch.add(self.start, self.direction, alpha=self.scale)

    def through(self, weights: Tensor) -> "_Path":
        """The path adjusted to pass through weights that a trainer has edited.

        A move back towards w0 shrinks D by the same share, so restored rows do not count as progress. Any other move
        shifts w0, where a later s cannot magnify it.
        """
        stays = self.weights() == weights
        share = ((weights - self.start) / (self.direction * self.scale)).clamp_(0, 1)
        direction = torch.where(stays, self.direction, (self.direction * share).nan_to_num_(0, 0, 0))
        return _Path(torch.where(stays, self.start, weights - direction * self.scale), direction, self.scale)

    def at(self, scale: float) -> "_Path":
        """The path with the same weights at another scale, for a parameter that had no gradient while s changed.

        If s rose, D shrinks, as in the reference. If s fell, the reference grows D without bound. Here D shrinks then
        too and w0 absorbs the rest, so the same move is not repeated when s recovers.
        """
        direction = self.direction * (min(scale, self.scale) / max(scale, self.scale))
        start = self.start if scale > self.scale else self.weights().sub_(direction, alpha=scale)
        return _Path(start, direction, scale)


class TRAC(Wrapper):
    """w = w0 + s D, where D sums the inner optimizer's steps, and s is learnt from the loss's slope along D.

    s starts near 1e-8, so s D is lost in the weights' rounding, and recovering D from them would magnify any other
    change. Both w0 and D are therefore stored, in fp32 at least.
    """

    prefix = "trac_"
    _own_keys = (*_Path._fields, "exact")  # earlier releases saved only "start", and "exact" for 16-bit weights

    def __init__(self, optimizer: Optimizer, num_coefs: int = 128) -> None:
        super().__init__(optimizer)
        self.num_coefs = OPTIONS["trac_num_coefs"].check(num_coefs, "num_coefs")
        self.scale, self.variances, self.gains = 0.0, [0.0] * len(_DISCOUNTS), [_TINY] * len(_DISCOUNTS)

    @property
    def supports_fused_back_pass(self) -> bool:
        return False

    def _before(self, params: list[Tensor]) -> _Earlier:
        """Return copies of the weights and the inner optimizer's masters, and the slope of the loss along D."""
        slopes, edited = self._survey(params)
        for param in edited:
            self._keep(param, self._path(param).through(self._weights(param)))
        slopes |= self._survey(edited)[0]
        return [(param.detach().clone(), self._master(param)) for param in params], slopes

    def _survey(self, params: list[Tensor]) -> tuple[dict[Tensor, float], list[Tensor]]:
        """Each gradient's dot product with D, and the parameters that are not at w0 + s D. Syncs each device once."""
        found: dict[torch.device, dict[Tensor, tuple[Tensor, ...]]] = {}
        scale = max(self.scale, 0.0)
        for param in params:
            path = self._path(param)
            if path.scale != scale:
                self._keep(param, path := path.at(scale))
            grad: Any = param.grad
            grad = grad.to_dense().to(path.direction)
            gap = torch.linalg.vector_norm(path.weights().to(param.dtype).sub_(param), 1)
            row = (path.direction * grad).sum(), torch.linalg.vector_norm(grad), gap
            found.setdefault(param.device, {})[param] = row
        slopes, edited = {}, []
        for rows in found.values():
            numbers = torch.stack([number for row in rows.values() for number in row]).view(-1, 3).tolist()
            for param, (slope, norm, gap) in zip(rows, numbers, strict=True):
                is_good = norm * norm < GRAD_SQ_LIMIT and math.isfinite(slope)  # ignore a bad gradient
                slopes[param] = slope if is_good else 0.0
                if gap:
                    edited.append(param)
        return slopes, edited

    def _after(self, params: list[Tensor], prepared: _Earlier) -> None:
        if not params:
            return
        earlier, slopes = prepared
        carried = self._carried
        self.scale = self._next_scale(carried * self._as_stepped(slopes))
        for param, (before, master_before) in zip(params, earlier, strict=True):
            (start, direction, _), master = self._path(param), self._master(param)
            after = param.to(direction.dtype) if master is None else master
            direction = (after - (before if master_before is None else master_before)).add_(direction, alpha=carried)
            path = _Path(start, direction, max(self.scale, 0.0))
            self.own[param].update(direction=direction.to(self._home(param)), scale=path.scale)
            super().write_weights(param, path.weights())

    def _as_stepped(self, slopes: dict[Tensor, float]) -> float:
        """The total slope for the gradients as the inner optimizer used them, after any clipping or negation."""
        groups, norm = self.optimizer.param_groups, getattr(self.optimizer, "grad_norm", None)
        limits = [0.0 if norm is None else group.get("clip_grad_norm") for group in groups]
        size = float(norm) + NORM_EPS if norm is not None and any(limits) else 1.0
        factors = [
            (min(1.0, limit / size) if limit else 1.0) * (-1 if group.get("maximize") else 1)
            for group, limit in zip(groups, limits, strict=True)
        ]
        return sum(slope * factors[self._position(param).group] for param, slope in slopes.items())

    def _undo(self, params: list[Tensor], prepared: _Earlier) -> None:
        """Restore the weights, because the inner step in them has not been scaled by s."""
        for param, (before, _) in zip(params, prepared[0], strict=True):
            param.copy_(before)

    @property
    def _carried(self) -> float:
        """The share of D that is carried to the next step. The reference recovers D as (w - w0) / (s + 1e-8).

        At s <= 0 the reference thereby loses D, and stays at w0 for good. Here all of D is carried in that case.
        """
        return self.scale / (self.scale + _TINY) if self.scale > 0 else 1.0

    def _path(self, param: Tensor) -> _Path:
        """The parameter's path, on its device. It is created at the first call."""
        dtype, scale = working_dtype(param.dtype), max(self.scale, 0.0)
        if not self._has_started(param):
            start = self._inner_weights(param).clone()
            self._keep(param, _Path(start, torch.zeros_like(start), scale))
        own = self.own[param]
        if "direction" not in own:  # an earlier release's state, converted now as weights may be loaded after it
            start, weights = own["start"].to(param.device, dtype), self._inner_weights(param)
            if "exact" in own and param.dtype in DROPPED_BITS:
                weights = exact_weights(own["exact"].to(param.device), param.detach())
            self._keep(param, _Path(start, (weights - start) * (1 / scale if scale else 0.0), scale))
            own = self.own[param]
        return _Path(own["start"].to(param.device, dtype), own["direction"].to(param.device, dtype), own["scale"])

    def _keep(self, param: Tensor, path: _Path) -> None:
        home = self._home(param)
        self.own[param] = {"start": path.start.to(home), "direction": path.direction.to(home), "scale": path.scale}

    def _master(self, param: Tensor) -> Tensor | None:
        return super().exact_weights(param)

    def _inner_weights(self, param: Tensor) -> Tensor:
        master = self._master(param)
        return param.detach().to(working_dtype(param.dtype)) if master is None else master

    def _weights(self, param: Tensor) -> Tensor:
        """w0 + s D where the parameter still equals its rounding, and the parameter's own value elsewhere."""
        followed = self._path(param).weights()
        return torch.where(followed.to(param.dtype) == param, followed, self._inner_weights(param))

    def exact_weights(self, param: Tensor) -> Tensor | None:
        is_followed = param.dtype in DROPPED_BITS and self._has_started(param)
        return self._weights(param) if is_followed else self._master(param)

    def write_weights(self, param: Tensor, values: Tensor) -> None:
        """Write the weights. As in the reference, Lookahead's pull goes into D, wherever D stays within its range."""
        path = self._path(param)
        implied = (values - path.start).div_(path.scale)
        is_taken = (implied.abs() <= path.direction.abs().max()) & (path.weights() != values)
        self._keep(param, path._replace(direction=torch.where(is_taken, implied, path.direction)).through(values))
        super().write_weights(param, values)

    def _checked_own(self, param: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
        tensors = dict(saved)
        scale = tensors.pop("scale", None)
        if "direction" not in saved:
            return super()._checked_own(param, tensors)
        if not (isinstance(scale, float) and 0 <= scale < math.inf):
            raise ValueError(f"a parameter's scale is {scale!r}.")
        return {**super()._checked_own(param, tensors), "scale": scale}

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
        saved = saved or TRAC(self.optimizer)._shared()
        lists = {name: [float(each) for each in saved[name]] for name in ("variances", "gains")}
        if any(len(values) != len(_DISCOUNTS) for values in lists.values()):
            raise ValueError("its sums have the wrong length.")
        if not all(map(math.isfinite, (saved["scale"], *lists["variances"], *lists["gains"]))):
            raise ValueError("its scale or its sums are not finite.")
        return {"scale": float(saved["scale"]), **lists}
