"""Chooses the storage format of each slot, and lays out the tensors that hold it."""

import math
from dataclasses import dataclass, replace

import torch

from stepforge.engine.kernel import working_dtype
from stepforge.stages.maths import matrix_shape
from stepforge.stages.momentum import EXP_AVG
from stepforge.stages.second_moment import EXP_AVG_SQ
from stepforge.stages.settings import StorageSettings
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.storage.eight_bit import EightBit, Even, PerRoot, Squares, Tapered
from stepforge.storage.formats import Dense, Factored, Quantised, in_blocks, near_square
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.storage.specs import Extent, Format, Matrix, TensorSpec
from stepforge.storage.weights import BlockAnchor, Compensated, Float8Anchor, Master, Remainder

_LEAST_QUANTISED_ROW = 16


@dataclass(frozen=True)
class TensorLayout:
    """A tensor in a parameter's state, with the `shape` that it is stored in and the `matrix` that a kernel sees."""

    spec: TensorSpec
    shape: Shape
    matrix: Matrix

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.spec.dtype.itemsize


@dataclass(frozen=True)
class Storage:
    """The choices of format for one tensor."""

    dtype: torch.dtype
    signed: str = "auto"
    positive: str = "auto"
    anchor: str = "full"
    master: bool | str = False
    stride: int = 1
    divided: frozenset[str] = frozenset()  # the momenta that are divided by the second moment's root

    @classmethod
    def chosen(cls, settings: StorageSettings, shape: Shape, dtype: torch.dtype) -> "Storage":
        """The choices that the settings make for a tensor of this shape and dtype."""
        signed = "factored" if settings.nnmf_factor else settings.state_precision
        factors = len(shape) != 1 or settings.vector_reshape
        if signed == "factored" and not factors:
            signed = "auto"
        if signed == "int8_sr" and math.prod(shape) < settings.min_8bit_size:
            signed = "fp32"
        master = dtype in DROPPED_BITS and (settings.master_weights or (settings.kahan_sum and "kahan"))
        positive = "factored" if factors and settings.factored_2nd else signed
        return cls(dtype, signed, positive, settings.centered_wd_mode, master, settings.slice_p)

    def format_for(self, slot: Slot) -> Format:
        name, dtype = slot.name, self.dtype
        match slot.kind:
            case Kind.SIGNED | Kind.POSITIVE:
                signed = slot.kind is Kind.SIGNED
                precision = self.signed if signed else self.positive
                if precision in ("factored", "int8_sr"):
                    return Factored(name, signed) if precision == "factored" else self._eight_bit(slot)
                return self._average(name, Extent.FULL, precision)
            case Kind.ROW | Kind.COLUMN if slot.is_average:
                return self._average(name, Extent[slot.kind.name], self.positive)
            case Kind.SAMPLED_SUM if dtype not in slot.in_bf16:
                return replace(self._average(name, Extent.SAMPLED, self.signed), every=self.stride)
            case Kind.SAMPLED_SUM | Kind.SAMPLED_START:
                held_as = torch.bfloat16 if dtype in slot.in_bf16 else dtype
                return Dense(name, Extent.SAMPLED, held_as, every=self.stride)
            case Kind.ANCHOR if self.anchor != "full":
                return Float8Anchor(name) if self.anchor == "float8" else BlockAnchor(name, int(self.anchor[-1]))
            case Kind.COPY | Kind.ANCHOR:
                return Dense(name, Extent.FULL, dtype)
            case Kind.WEIGHTS:
                # At least as precise as the model's weights, so fp16 weights need fp32: bf16 has fewer digits.
                is_wide = dtype is torch.float16 or self.master or (dtype in DROPPED_BITS and self.signed == "fp32")
                return self._average(name, Extent.FULL, "fp32" if is_wide else "auto")
            case Kind.MASTER if self.master == "kahan":
                return Compensated(name, dtype)
            case Kind.MASTER:
                return Remainder(name, dtype) if self.master == "24bit" else Master(name)
        held_as = torch.bfloat16 if dtype in slot.in_bf16 else working_dtype(dtype)
        return Dense(name, Extent[slot.kind.name], held_as, every=slot.every, shape=slot.shape)

    def alternatives(self, slot: Slot) -> list[Format]:
        """Every format that a run with other settings may have left the slot in."""
        choices = [replace(self, signed=each, positive=each) for each in ("auto", "factored", "int8_sr")]
        choices += [replace(self, anchor=each) for each in ("full", "float8", "int8", "int4")]
        choices += [replace(self, master=each) for each in (True, "24bit", "kahan")]
        int8 = replace(self, signed="int8_sr", positive="int8_sr")
        choices += [replace(int8, divided=frozenset(each)) for each in ((), (slot.name,))]
        released = [Quantised(slot.name, slot.kind is Kind.SIGNED)] * (slot.kind in (Kind.SIGNED, Kind.POSITIVE))
        return [*dict.fromkeys(choice.format_for(slot) for choice in choices), *released]

    def arrange(self, slots: list[Slot], shape: Shape, *, by_rows: bool) -> tuple[dict[Slot, Format], Matrix | None]:
        """The formats of one pass's slots, and the matrix that the pass sees, which is None for a single row.

        Tensors that are tiny or of prime size have no compact factors or blocks, and stay dense.
        """
        formats, count = {slot: self.format_for(slot) for slot in slots}, math.prod(shape)
        matrix = matrix_shape(shape) if by_rows else None
        if any(isinstance(each, Factored) for each in formats.values()):
            dense, seen = self._without("factored"), matrix or near_square(count)
            if self._bytes(slots, shape, seen) >= dense._bytes(slots, shape, seen):
                return dense.arrange(slots, shape, by_rows=by_rows)
            matrix = seen
        if any(isinstance(each, EightBit | PerRoot) for each in formats.values()):
            matrix = matrix or in_blocks(count)
            if matrix is None or matrix[1] < _LEAST_QUANTISED_ROW:
                return self._without("int8_sr").arrange(slots, shape, by_rows=by_rows)
        return formats, matrix

    def _average(self, name: str, extent: Extent, precision: str) -> Dense:
        # Squares of gradients underflow fp16, so its averages are bf16 too.
        if precision == "bf16_sr" or (precision != "fp32" and self.dtype in DROPPED_BITS):
            return Dense(name, extent, torch.bfloat16, dithered=True)
        return Dense(name, extent, torch.float32 if precision == "fp32" else self.dtype)

    def _eight_bit(self, slot: Slot) -> Format:
        name = slot.name
        if slot.kind is Kind.POSITIVE:
            return Squares(name)
        if name not in self.divided or self.positive != "int8_sr":
            return Tapered(name, slot.keeps_sign)
        # A slow momentum decays more slowly than the root. An idle weight's ratio then grows, and needs a wide range.
        ratios = Even if name == EXP_AVG.name else Tapered
        return PerRoot(name, ratios(f"{name}_ratio"), Squares(EXP_AVG_SQ.name))

    def _without(self, precision: str) -> "Storage":
        signed = "auto" if self.signed == precision else self.signed
        return replace(self, signed=signed, positive=signed if self.positive == precision else self.positive)

    def _bytes(self, slots: list[Slot], shape: Shape, matrix: Matrix) -> int:
        return sum(each.nbytes for slot in slots for each in lay_out(self.format_for(slot), shape, matrix).values())


def lay_out(format: Format, shape: Shape, matrix: Matrix, first: int = 0) -> dict[str, TensorLayout]:
    """The tensors that hold one slot. Sampling begins at element `first`."""
    layout = {}
    for spec in format.specs:
        seen = (
            spec.matrix(1, max(0, math.prod(shape) - first)) if spec.extent is Extent.SAMPLED else spec.matrix(*matrix)
        )
        own = {
            Extent.FULL: shape,
            Extent.SIGN_BITS: seen,
            Extent.SCALAR: (),
            Extent.SHAPED: spec.shape,
            Extent.STACKED_ROWS: shape[:-1],
            Extent.STACKED_COLUMNS: shape[:-2] + shape[-1:],
        }
        layout[spec.key] = TensorLayout(spec, own.get(spec.extent, (math.prod(seen),)), seen)
    return layout
