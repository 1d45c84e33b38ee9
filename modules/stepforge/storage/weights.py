"""Formats that hold weights: exact copies of the current ones, and compact copies of the first ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.storage.addressing import places
from stepforge.storage.rounding import (
    DROPPED_BITS,
    from_ordinals,
    keeping_nan,
    ordinals,
    round_stochastically,
    round_to_nearest,
)
from stepforge.storage.specs import Extent, Format, TensorSpec


@dataclass(frozen=True)
class Master(Format):
    """An fp32 copy that rounds to the weights. A weight that the trainer has overwritten takes precedence."""

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec(self.name, Extent.FULL, torch.float32),)

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        return exact_weights(stored[self.name], stored["weight"])

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        return {"weight": values, self.name: values}


def exact_weights(master: Tensor, weight: Tensor) -> Tensor:
    """`master` where it still rounds to `weight`, else `weight`. It avoids casts, which Inductor may drop."""
    kind, current = torch.finfo(weight.dtype), weight.float()
    half_step = current.abs().clamp_(min=kind.smallest_normal).mul_(kind.eps / 2)
    return torch.where((master - current).abs_().sub_(half_step) <= 0, master, current)


@dataclass(frozen=True)
class Remainder(Format):
    """24-bit weights: the nearest 16-bit value, and a signed byte for the next eight bits, rounded stochastically.

    The split follows FlashOptim (arXiv 2602.23349).
    """

    dtype: torch.dtype  # the weight's

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec(f"{self.name}_remainder", Extent.FULL, torch.int8),)

    @property
    def wants_dither(self) -> bool:
        return True

    @property
    def _shift(self) -> int:
        """How many of fp32's bits lie below the remainder's."""
        return DROPPED_BITS[self.dtype] - 8

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        weight = stored["weight"].float()
        bits = ordinals(weight, self.dtype) + stored[f"{self.name}_remainder"].int() * (1 << self._shift)
        values = from_ordinals(bits, self.dtype)
        values = torch.where(weight.abs() < math.inf, values, weight)  # a remainder could turn Inf into a finite value
        # A stale remainder could turn a bf16 zero that the trainer wrote into NaN. In fp16 it is needed, up to 3e-8.
        return torch.where(weight == 0, weight, values) if self.dtype is torch.bfloat16 else values

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        unit = 1 << self._shift
        bits = ordinals(values, self.dtype) + (unit // 2 if dither is None else dither & (unit - 1))
        nearest = (bits + 128 * unit).bitwise_and_(-256 * unit)
        remainder = bits.sub_(nearest) >> self._shift
        return {"weight": keeping_nan(values, from_ordinals(nearest, self.dtype)), f"{self.name}_remainder": remainder}

    def encode_beside(self, values: Tensor, weight: Tensor) -> dict[str, Tensor]:
        excess = ordinals(values, self.dtype) - ordinals(weight.float(), self.dtype)
        remainder = (excess + (1 << self._shift) // 2) >> self._shift
        return {f"{self.name}_remainder": remainder.clamp_(-128, 127)}


@dataclass(frozen=True)
class Compensated(Format):
    """Kahan summation: the nearest 16-bit value, and its rounding error in bf16."""

    dtype: torch.dtype  # the weight's

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec(f"{self.name}_compensation", Extent.FULL, torch.bfloat16),)

    @property
    def wants_dither(self) -> bool:
        return True

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        weight = stored["weight"]
        return exact_weights(weight.float() + stored[f"{self.name}_compensation"].float(), weight)

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        nearest = round_to_nearest(values, self.dtype)
        short = values - nearest
        if dither is not None:  # or an update below the compensation's own last digit would be lost in turn
            short = round_stochastically(short, dither, torch.bfloat16)
        return {"weight": nearest, f"{self.name}_compensation": short}

    def encode_beside(self, values: Tensor, weight: Tensor) -> dict[str, Tensor]:
        return {f"{self.name}_compensation": values - weight.float()}


@dataclass(frozen=True)
class Float8Anchor(Format):
    """e4m3 in plain bytes, because only the newest cards have that type."""

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return (TensorSpec(f"{self.name}_float8", Extent.FULL, torch.uint8),)

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        bits = stored[f"{self.name}_float8"].int()
        exponent = (bits >> 3) & 15
        size = ((bits & 7) + 8 * exponent.clamp(max=1)) << exponent.clamp(min=1)
        return (size * (1 - 2 * (bits >> 7))).to(dtype) * 2**-10

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        bits = values.clamp(-448, 448).cpu().to(torch.float8_e4m3fn).view(torch.uint8)
        return {f"{self.name}_float8": bits}


@dataclass(frozen=True)
class BlockAnchor(Format):
    """Even steps between each block's least and greatest value: 8 bits in blocks of 128, or 4 in blocks of 32."""

    bits: int

    @property
    def block(self) -> int:
        return 128 if self.bits == 8 else 32

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        prefix = f"{self.name}_int{self.bits}"
        return (
            TensorSpec(prefix, Extent.BLOCKS, torch.uint8, 8 // self.bits),
            TensorSpec(f"{prefix}_low", Extent.BLOCKS, torch.float32, self.block),
            TensorSpec(f"{prefix}_step", Extent.BLOCKS, torch.float32, self.block),
        )

    def decode(self, stored: Mapping[str, Tensor], dtype: torch.dtype, *, copy: bool) -> Tensor:
        _, rows, columns = stored["weight"].shape
        place = places(stored["weight"], rows, columns)[0]
        codes, low, step = (stored[spec.key][:, 0, place // spec.every] for spec in self.specs)
        if self.bits == 4:
            codes = (codes.int() >> (4 * (place & 1))) & 15
        return codes.to(dtype) * step + low

    def encode(self, values: Tensor, dither: Tensor | None) -> dict[str, Tensor]:
        values = values.flatten(1)
        batch, count = values.shape
        blocks = torch.cat([values, values[:, -1:].expand(batch, -count % self.block)], 1).view(batch, -1, self.block)
        low, high = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
        step = (high - low) / (2**self.bits - 1)
        codes = ((blocks - low) / step).nan_to_num(0).round().flatten(1)
        if self.bits == 4:
            codes = codes[:, ::2] + 16 * codes[:, 1::2]
        codes = codes[:, : -(-count * self.bits // 8)]
        return {spec.key: each for spec, each in zip(self.specs, (codes, low, step), strict=True)}
