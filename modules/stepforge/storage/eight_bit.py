"""8-bit formats for averages. Each row, usually a block of about 256 values, refits its scale at every step.

A block's scale takes 8 bytes for a second moment (`Squares`), 2 for Adam's momentum (`Even`), and 5 for a slow momentum
or any other (`Tapered`), against 4 in bitsandbytes.

The scales treat a float's bits, read as an integer, as a logarithm that is linear within each octave. The chain of
operations from the old square to the new momentum's code is kept short, because it limits a compiled step's speed.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.storage.rounding import keeping_nan
from stepforge.storage.specs import Extent, Format, TensorSpec

Scale = tuple[Tensor, ...]  # each has one number a row

_TINY = torch.finfo(torch.float32).tiny
_OCTAVE = 1 << 23  # in a float's bits
_ONE = 127 * _OCTAVE
_TAIL = 10  # codes of an octave each, below a tapered scale's even steps
# Signed codes are rounded in fixed point, with this many bits after the point. In floats, a dither can round up to 1.
_POINT = 24


@dataclass(frozen=True)
class EightBit(Format):
    """A format whose tensors are the codes, followed by their scale. Encoding does not overwrite its input."""

    @property
    def wants_even_dither(self) -> bool:
        return True

    def _scale(self, stored: Mapping[str, Tensor]) -> Scale:
        return tuple(stored[spec.key].float() for spec in self.specs[1:])

    def _named(self, codes: Tensor, scale: Scale) -> dict[str, Tensor]:
        return {spec.key: each for spec, each in zip(self.specs, (codes, *scale), strict=True)}


@dataclass(frozen=True)
class Squares(EightBit):
    """Mean squares. A value lies (code / 255)^2 of the way from its row's highest to its lowest, on a log scale.

    Squaring the code keeps the steps near the top fine when one idle weight stretches the range, which is limited to
    2^-48. Both ends are stored exactly. A scale that moved in jumps would re-round the whole row at each jump, and a
    slow average would accumulate those errors.
    """

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(f"{self.name}_depth", Extent.FULL, torch.uint8),
            TensorSpec(f"{self.name}_high", Extent.ROW, torch.float32),
            TensorSpec(f"{self.name}_span", Extent.ROW, torch.float32),  # in octaves
        )

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        codes, (high, span) = stored[self.specs[0].key].float(), self._scale(stored)
        return (codes * codes).mul_(span * (-_OCTAVE / 255**2)).int().add_(_bits(high)).view(torch.float32).to(dtype)

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        values = values.float()
        high, low = values.amax(2, keepdim=True), -(-values).amax(2, keepdim=True)
        # Rounded to fp32, a span must not reach below zero, where the bits mean NaN.
        span = (_bits(high) - _bits(low.clamp(min=high * 2**-48).clamp(min=_TINY))).float().clamp(min=0)
        depth, gain = (_bits(high) - _bits(values)).float().sqrt_(), 255 / span.clamp(min=1).sqrt()
        # Use the dither's low bits, so that this rounding is independent of the momentum's, which uses the high ones.
        fraction = torch.full_like(depth, 0.5) if dither is None else (dither & 0xFFFF).float().mul_(2**-16)
        codes = torch.addcmul(fraction, depth, gain).clamp_(max=255).floor_()
        return self._named(codes, (high, span * (1 / _OCTAVE)))


@dataclass(frozen=True)
class Signed(EightBit):
    """Codes from -127 to 127. Rounding is unbiased, as a slow average needs."""

    def fit(self, values: Tensor) -> Scale:
        """The scale for each row of `values`."""
        raise NotImplementedError

    def gain(self, scale: Scale) -> Tensor:
        """The factor to multiply the values by before `places`."""
        raise NotImplementedError

    def places(self, gained: Tensor, scale: Scale) -> Tensor:
        """The exact codes, times 2^_POINT. May overwrite `gained`."""
        raise NotImplementedError

    def from_codes(self, codes: Tensor, scale: Scale) -> Tensor:
        raise NotImplementedError

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        return self.from_codes(stored[self.specs[0].key].to(torch.float32, copy=True), self._scale(stored)).to(dtype)

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        values = values.float()
        scale = self.fit(values)
        return self.rounded(values * self.gain(scale), dither, scale)

    def rounded(self, gained: Tensor, dither: Tensor | None, scale: Scale) -> dict[str, Tensor]:
        one = 2**_POINT
        fraction = one // 2 if dither is None else (dither >> (32 - _POINT)).bitwise_and_(one - 1)
        places = self.places(gained, scale).clamp_(-127 * one, 127 * one)
        return self._named(places.int().add_(fraction) >> _POINT, scale)


@dataclass(frozen=True)
class Even(Signed):
    """Equal steps up to the row's largest size, for a fast average of ratios that are all of one scale."""

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(f"{self.name}_count", Extent.FULL, torch.int8),
            TensorSpec(f"{self.name}_unit", Extent.ROW, torch.bfloat16),
        )

    def fit(self, values: Tensor) -> Scale:
        unit = (values.abs().amax(2, keepdim=True) / 127).clamp(min=_TINY * 2**_POINT)  # for a finite gain
        return (_up_to_bf16(unit),)

    def gain(self, scale: Scale) -> Tensor:
        return (1 / scale[0]).mul_(2**_POINT)

    def places(self, gained: Tensor, scale: Scale) -> Tensor:
        return gained

    def from_codes(self, codes: Tensor, scale: Scale) -> Tensor:
        return codes.mul_(scale[0])


@dataclass(frozen=True)
class Tapered(Signed):
    """Equal steps up to a knee, and as many in each octave above it. A row whose sizes differ more gets more octaves.

    The first step is split into octaves again, for the few weights that are far below the rest. Every bend of the
    curve falls on a code, which keeps the rounding unbiased. With `keeps_sign`, only 0 gets the code 0.
    """

    keeps_sign: bool = False

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(f"{self.name}_level", Extent.FULL, torch.int8),
            TensorSpec(f"{self.name}_knee", Extent.ROW, torch.float32),
            TensorSpec(f"{self.name}_steps", Extent.ROW, torch.uint8),  # in an octave
        )

    def fit(self, values: Tensor) -> Scale:
        size = values.abs()
        peak = size.amax(2, keepdim=True)
        # The geometric mean of what is not zero. Whole octaves add up exactly, so every back end picks the same scale.
        exponents = (_bits(size) >> 23).float()
        usual = exponents.sum(2, keepdim=True) / exponents.clamp(max=1).sum(2, keepdim=True).clamp(min=1)
        octaves = 2 * (_bits(peak).float() / _OCTAVE - usual) - 3
        steps = ((127 - _TAIL) / octaves.clamp(4, 23)).floor()
        return (peak / _grown((128 - _TAIL - 2**-_TAIL) / steps)).clamp(min=_TINY), steps

    def gain(self, scale: Scale) -> Tensor:
        return 1 / scale[0]

    def places(self, gained: Tensor, scale: Scale) -> Tensor:
        place = _octaves(gained.abs()).mul_(scale[1])
        tail = place.clamp(max=1 - 2**-_TAIL)
        place = place.sub_(tail).add_(_octaves(tail * 2**_TAIL))
        if self.keeps_sign:
            place = place.clamp_(min=gained.abs().sign_())
        return place.mul_(2**_POINT).copysign_(gained)

    def from_codes(self, codes: Tensor, scale: Scale) -> Tensor:
        knee, steps = scale
        size = codes.abs()
        tail = size.clamp(max=_TAIL)
        place = size.sub_(tail).add_(_grown(tail).mul_(2**-_TAIL))
        return _grown(place.mul_(1 / steps.clamp(min=1))).mul_(knee).copysign_(codes)


@dataclass(frozen=True)
class PerRoot(Format):
    """A momentum that is stored divided by the root of the second moment.

    Each weight then has its own scale, so rounding disturbs every update equally, however small its gradients are.
    """

    ratios: Signed
    squares: Squares

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return self.ratios.specs

    @property
    def wants_even_dither(self) -> bool:
        return True

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        return self.ratios.decode(stored, torch.float32, copy=copy).div_(self._stored_inverse(stored)).to(dtype)

    def encode_over(
        self, values: Tensor, dither: Tensor | None, stored: Mapping[str, Tensor], exact: Tensor | None = None
    ) -> dict[str, Tensor]:
        """`stored` has the new squares. Fitting the scale to their `exact` values saves a sweep over the tensor."""
        values, inverse = values.float(), self._stored_inverse(stored)
        scale = self.ratios.fit(values * (inverse if exact is None else _inverse_root(exact.float())))
        return self.ratios.rounded((values * self.ratios.gain(scale)).mul_(inverse), dither, scale)

    def _stored_inverse(self, stored: Mapping[str, Tensor]) -> Tensor:
        return _inverse_root(self.squares.decode(stored, torch.float32, copy=False))


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def _up_to_bf16(size: Tensor) -> Tensor:
    """Round up to bf16. It works on the bits, because torch.compile drops a cast there and back."""
    return keeping_nan(size, ((_bits(size) + 0xFFFF) & ~0xFFFF).view(torch.float32))


def _inverse_root(squares: Tensor) -> Tensor:
    """1 / sqrt(squares) within 9%, and finite at zero."""
    return (3 * _ONE // 2 - (_bits(squares) >> 1)).view(torch.float32)


def _octaves(size: Tensor) -> Tensor:
    """log2(1 + size), interpolated linearly between whole results."""
    return _bits(size + 1).sub_(_ONE).float().mul_(1 / _OCTAVE)


def _grown(octaves: Tensor) -> Tensor:
    """The inverse of `_octaves`."""
    return (octaves * _OCTAVE).int().add_(_ONE).view(torch.float32).sub_(1)
