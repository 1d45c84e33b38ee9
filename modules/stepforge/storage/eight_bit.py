"""Averages in one byte a value, on a scale that each row fits to its own values at every step.

A float's bits, read as an integer, are a logarithm that is straight within each octave. The scales are built on that.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.storage.specs import Extent, Format, TensorSpec

_TINY = torch.finfo(torch.float32).tiny
_OCTAVE = 1 << 23  # in a float's bits
_ONE = 127 * _OCTAVE
_TAIL = 10  # codes of an octave each, below a tapered scale's even steps


@dataclass(frozen=True)
class EightBit(Format):
    """Its tensors are the codes, and then the numbers that set each row's scale."""

    @property
    def wants_even_dither(self) -> bool:
        return True

    def fit(self, values: Tensor) -> tuple[Tensor, ...]:
        """The scale for these fp32 values."""
        raise NotImplementedError

    def fraction(self, dither: Tensor) -> Tensor:
        return dither.float().mul_(2**-32).add_(0.5)

    def to_codes(self, values: Tensor, dither: Tensor | float, scale: tuple[Tensor, ...]) -> Tensor:
        raise NotImplementedError

    def from_codes(self, codes: Tensor, scale: tuple[Tensor, ...]) -> Tensor:
        raise NotImplementedError

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        codes, *scale = (stored[spec.key].to(torch.float32, copy=spec.extent is Extent.FULL) for spec in self.specs)
        return self.from_codes(codes, tuple(scale)).to(dtype)

    def encode(self, values: Tensor, dither: Tensor | None, like: Tensor | None = None) -> dict[str, Tensor]:
        """Leaves `values` as they are. The scale is fitted to `like`, if that is given."""
        scale = self.fit((values if like is None else like).float())
        codes = self.to_codes(values.float(), 0.5 if dither is None else self.fraction(dither), scale)
        return {spec.key: each for spec, each in zip(self.specs, (codes, *scale), strict=True)}


@dataclass(frozen=True)
class Squares(EightBit):
    """A mean square lies (code / 255)^2 of the way from its row's highest to its lowest, on a logarithmic scale.

    The square keeps the steps near the top fine when one idle weight stretches the range, which ends at 2^-48.
    """

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(f"{self.name}_depth", Extent.FULL, torch.uint8),
            TensorSpec(f"{self.name}_high", Extent.ROW, torch.float32),
            TensorSpec(f"{self.name}_span", Extent.ROW, torch.float32),  # in a float's bits
        )

    def fit(self, values: Tensor) -> tuple[Tensor, ...]:
        high, low = values.amax(2, keepdim=True), -(-values).amax(2, keepdim=True)
        # Rounded to fp32, a span must not reach below zero, where the bits mean NaN.
        return high, (_bits(high) - _bits(low.clamp(min=high * 2**-48).clamp(min=_TINY))).float().clamp(min=0)

    def fraction(self, dither: Tensor) -> Tensor:
        """From the low bits. A momentum that is stored over these squares must be rounded independently of them."""
        return (dither & 0xFFFF).float().mul_(2**-16)

    def to_codes(self, values: Tensor, dither: Tensor | float, scale: tuple[Tensor, ...]) -> Tensor:
        high, span = scale
        depth = (_bits(high) - _bits(values)).float().mul_(255**2 / span.clamp(min=1))
        return depth.sqrt_().add_(dither).clamp_(max=255).floor_()

    def from_codes(self, codes: Tensor, scale: tuple[Tensor, ...]) -> Tensor:
        high, span = scale
        return (_bits(high) - codes.square_().mul_(span * 255**-2).int()).view(torch.float32)


@dataclass(frozen=True)
class Even(EightBit):
    """Equal steps up to the row's largest size, for values that are all of one scale."""

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(f"{self.name}_count", Extent.FULL, torch.int8),
            TensorSpec(f"{self.name}_unit", Extent.ROW, torch.float32),
        )

    def fit(self, values: Tensor) -> tuple[Tensor, ...]:
        return ((values.abs().amax(2, keepdim=True) / 127).clamp(min=_TINY),)

    def to_codes(self, values: Tensor, dither: Tensor | float, scale: tuple[Tensor, ...]) -> Tensor:
        return _signed_code(values * (1 / scale[0]), dither)

    def from_codes(self, codes: Tensor, scale: tuple[Tensor, ...]) -> Tensor:
        return codes.mul_(scale[0])


@dataclass(frozen=True)
class Tapered(EightBit):
    """Equal steps up to a knee, and as many in each octave above it. A row whose sizes differ more gets more octaves.

    The first step is split into octaves again, for the few weights that are far below the rest. Every bend of the
    curve falls on a code, so rounding is unbiased, as a slow average needs.
    """

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(f"{self.name}_level", Extent.FULL, torch.int8),
            TensorSpec(f"{self.name}_knee", Extent.ROW, torch.float32),
            TensorSpec(f"{self.name}_steps", Extent.ROW, torch.uint8),  # in an octave
        )

    def fit(self, values: Tensor) -> tuple[Tensor, ...]:
        size = values.abs()
        peak = size.amax(2, keepdim=True)
        # The geometric mean of what is not zero. Whole octaves add up exactly, so every back end picks the same scale.
        exponents = (_bits(size) >> 23).float()
        usual = exponents.sum(2, keepdim=True) / exponents.clamp(max=1).sum(2, keepdim=True).clamp(min=1)
        octaves = 2 * (_bits(peak).float() / _OCTAVE - usual) - 3
        steps = ((127 - _TAIL) / octaves.clamp(4, 23)).floor()
        return (peak / _grown((128 - _TAIL - 2**-_TAIL) / steps)).clamp(min=_TINY), steps

    def to_codes(self, values: Tensor, dither: Tensor | float, scale: tuple[Tensor, ...]) -> Tensor:
        knee, steps = scale
        place = _octaves(values.abs().mul_(1 / knee)).mul_(steps)
        tail = place.clamp(max=1 - 2**-_TAIL)
        return _signed_code(place.sub_(tail).add_(_octaves(tail * 2**_TAIL)).copysign_(values), dither)

    def from_codes(self, codes: Tensor, scale: tuple[Tensor, ...]) -> Tensor:
        knee, steps = scale
        size = codes.abs()
        tail = size.clamp(max=_TAIL)
        place = size.sub_(tail).add_(_grown(tail).mul_(2**-_TAIL))
        return _grown(place.mul_(1 / steps.clamp(min=1))).mul_(knee).copysign_(codes)


@dataclass(frozen=True)
class PerRoot(Format):
    """A momentum over the root of the mean square that its update is divided by.

    Each weight then has its own scale, and rounding disturbs every step alike, however small a weight's gradients are.
    """

    ratios: EightBit
    squares: Squares

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.ratios.specs

    @property
    def wants_even_dither(self) -> bool:
        return True

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        return self.ratios.decode(stored, torch.float32, copy=copy).mul_(self._stored_root(stored)).to(dtype)

    def encode_over(
        self, values: Tensor, dither: Tensor | None, stored: Mapping[str, Tensor], exact: Tensor | None = None
    ) -> dict[str, Tensor]:
        """`stored` has the new squares. Fitting the scale to their `exact` values saves a sweep over the tensor."""
        like = None if exact is None else values.float() / _root(exact.float())
        return self.ratios.encode(values.float() / self._stored_root(stored), dither, like)

    def _stored_root(self, stored: Mapping[str, Tensor]) -> Tensor:
        return _root(self.squares.decode(stored, torch.float32, copy=False))


def _signed_code(place: Tensor, dither: Tensor | float) -> Tensor:
    return place.add_(dither).clamp_(-127, 127).floor_()


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def _root(squares: Tensor) -> Tensor:
    """Within 6%, and never zero."""
    return (_bits(squares) >> 1).add_(_ONE // 2).view(torch.float32)


def _octaves(size: Tensor) -> Tensor:
    """log2(1 + size), straight between whole numbers."""
    return _bits(size + 1).sub_(_ONE).float().mul_(1 / _OCTAVE)


def _grown(octaves: Tensor) -> Tensor:
    """The inverse of `_octaves`."""
    return (octaves * _OCTAVE).int().add_(_ONE).view(torch.float32).sub_(1)
