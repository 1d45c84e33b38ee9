"""The function that every step runs, compiled or not: decode the state, apply the stages, encode the state."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stepforge.engine import dry
from stepforge.engine.ambient import exact_products
from stepforge.stages.additions import OWN_GRAD_SQ
from stepforge.stages.context import StepContext
from stepforge.stages.maths import total
from stepforge.stages.slots import Slot
from stepforge.stages.stage import Stage
from stepforge.storage import noise, rounding
from stepforge.storage.eight_bit import PerRoot
from stepforge.storage.formats import Dense
from stepforge.storage.specs import Extent, Format, TensorSpec

Tensors = dict[str, Tensor]

# A tensor skips its step unless its gradient's squared norm is below this. It leaves room in fp32 to sum over layers.
GRAD_SQ_LIMIT = 1e36

STEP = TensorSpec("step", Extent.SCALAR, torch.int32)
SKIPS = TensorSpec("skips", Extent.SCALAR, torch.int32)
STREAK_UNIT = 2**16  # "skips" holds all skips, plus this many for each skip since the last good step

OF_WHOLE_GRADIENT = ("ok", "grad_sq", dry.GRAD_SQ)  # the results that all pieces and all ranks report alike

_LINES = (Extent.ROW, Extent.COLUMN)
_MOST_UNROLLED = 32  # the code grows with each unrolled neighbour


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the arithmetic for weights of `dtype`: fp32, or fp64 for fp64."""
    return torch.promote_types(dtype, torch.float32)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context that switches autocast off on the device, if it is on."""
    if device.type in ("cpu", "cuda", "xpu", "mps") and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@dataclass(frozen=True)
class Kernel:
    """One pass of stages over a batch of any shape. Most rules need a single pass.

    The first pass reads the gradient and sets `ok` for the tensors that take the step. The last writes the weights, and
    counts the step or the skip. Only `ok` and `update` go from one pass to the next.

    A dry kernel writes nothing, and tallies what the step would do.
    """

    stages: tuple[Stage, ...]
    formats: tuple[Format, ...]
    constant: frozenset[str]  # the slots that are only read
    number_names: tuple[str, ...]
    dtype: torch.dtype
    grad_dtype: torch.dtype | None  # set in the first pass
    update_in: torch.dtype | None  # set in every later pass
    update_out: torch.dtype | None  # None in the last pass
    dithers_weight: bool
    flat: bool  # tensors arrive as one row
    is_dry: bool = False

    @property
    def multiplies_matrices(self) -> bool:
        return any(stage.multiplies_matrices for stage in self.stages)

    @property
    def unrolled(self) -> int:
        return max(stage.unrolled for stage in self.stages)

    @cached_property
    def traces(self) -> bool:
        """Whether it can be traced, which compiling it or running it in tiles needs."""
        is_eager = any(stage.multiplies_matrices or stage.runs_eagerly for stage in self.stages)
        return not is_eager and self.unrolled <= _MOST_UNROLLED

    @cached_property
    def whole_tensor_results(self) -> frozenset[str]:
        """The results that every piece of a tensor reports alike. The others are summed over the pieces."""
        of_stages = (name for stage in self.stages for name in stage.whole_tensor_tallies)
        return frozenset((*OF_WHOLE_GRADIENT, *of_stages))

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The tensors that it is called with."""
        return self._inputs()

    def _inputs(self) -> tuple[TensorSpec, ...]:
        dtype = working_dtype(self.dtype)
        specs = [TensorSpec("weight", Extent.FULL, self.dtype), TensorSpec("key", Extent.SCALAR, torch.int32), STEP]
        if self.grad_dtype is not None:
            specs += [
                TensorSpec("grad", Extent.FULL, self.grad_dtype),
                TensorSpec("whole_grad_sq", Extent.SCALAR, dtype),
            ]
        if self.update_in is not None:
            specs += [TensorSpec("update", Extent.FULL, self.update_in), TensorSpec("ok", Extent.SCALAR, torch.bool)]
        if self.update_out is None:
            specs.append(SKIPS)
        specs += [TensorSpec(name, Extent.SCALAR, torch.float32) for stage in self.stages for name in stage.wants]
        return (*specs, *(spec for each in self.formats for spec in each.specs))

    def __call__(self, tensors: Mapping[str, Tensor], numbers: Mapping[str, Tensor]) -> Tensors:
        """Update the weight and state in `tensors` in place. Returns the tallies, and what the next pass needs."""
        step = StepContext()
        ok = self._read_input(step, tensors)
        # Masking costs eager code a copy of the old values. On a CPU, reading `ok` needs no wait and can save that.
        mask = None if ok.is_cpu and bool(ok.all()) else ok
        self._decode(step, tensors, numbers, copy=mask is not None or self.is_dry)
        before = step.weight.to(step.weight.dtype, copy=True) if self.is_dry and self.update_out is None else None

        with exact_products(tensors["weight"].device) if self.multiplies_matrices else nullcontext():
            for stage in self.stages:
                stage.apply(step)
        if self.is_dry:
            dry.tally_beta(step)
        if before is not None:
            dry.tally_update(step, before, self._rounding(step, tensors))

        results = {name: value if mask is None else torch.where(mask, value, 0.0) for name, value in step.tally.items()}
        if self.grad_dtype is not None:
            results["ok"] = ok
        if self.update_out is not None:
            results["update"] = step.update.to(self.update_out, copy=not self.multiplies_matrices)
        if self.is_dry:
            return results
        step.release_temporaries()
        self._encode(step, tensors, mask)
        if self.update_out is None:
            tensors["step"].add_(ok)
            skips = tensors["skips"]
            skips.copy_(torch.where(ok, skips & (STREAK_UNIT - 1), skips + (STREAK_UNIT + 1)))
        return results

    def _read_input(self, step: StepContext, tensors: Mapping[str, Tensor]) -> Tensor:
        dtype = working_dtype(self.dtype)
        if self.grad_dtype is None:
            step.update = tensors["update"] if self.multiplies_matrices else tensors["update"].to(dtype)
            return tensors["ok"]
        step.grad = step.update = grad = tensors["grad"].to(dtype)
        # Reuse the sum if it is given: by global clipping, in fp32, or for a piece of a tensor.
        told = OWN_GRAD_SQ if OWN_GRAD_SQ in tensors and dtype is torch.float32 else "whole_grad_sq"
        grad_sq = tensors[told] if told in tensors else total(grad * grad)
        if any(stage.tallies_gradient for stage in self.stages):
            step.tally["grad_sq"] = grad_sq
        if self.is_dry:
            step.tally[dry.GRAD_SQ] = grad_sq
        return grad_sq < GRAD_SQ_LIMIT

    def _rounding(self, step: StepContext, tensors: Mapping[str, Tensor]) -> Callable[[Tensor], Tensor] | None:
        """The rounding that storing applies to the new weights, or None if they are kept in more than 16 bits."""
        if self.dtype not in rounding.DROPPED_BITS or "master" in step.state:
            return None
        if not self.dithers_weight:
            return lambda values: rounding.round_to_nearest(values, self.dtype)
        bits = noise.random_bits(tensors["key"], tensors["step"], *tensors["weight"].shape[1:])
        return lambda values: rounding.round_stochastically(
            values, rounding.weight_dither(bits, self.dtype), self.dtype
        )

    def _decode(
        self, step: StepContext, tensors: Mapping[str, Tensor], numbers: Mapping[str, Tensor], *, copy: bool
    ) -> None:
        dtype = working_dtype(self.dtype)
        formats = {each.name: each for each in self.formats}

        def as_stored(slot: Slot, values: Tensor) -> Tensor:
            return formats[slot.name].decode(formats[slot.name].encode(values, None), dtype, copy=False)

        step.state = {each.name: each.decode(tensors, dtype, copy=copy) for each in self.formats}
        if "master" in formats:
            step.weight = step.state["master"]
        elif self.update_out is None or any(stage.reads_weight for stage in self.stages):
            step.weight = tensors["weight"].to(dtype, copy=copy)
        given = {name: tensors[name] for stage in self.stages for name in stage.wants}
        step.given = {name: each.to(dtype) if each.dtype.is_floating_point else each for name, each in given.items()}
        step.numbers, step.as_stored = numbers, as_stored
        step.lr, step.steps_done = numbers["lr"], tensors["step"]
        step.normal = lambda rows, columns: noise.normal(tensors["key"], tensors["step"], rows, columns)
        rows, columns = tensors["weight"].shape[1:]
        step.uniform = lambda draw: noise.uniform(tensors["key"], tensors["step"], rows, columns, draw)

    def _encode(self, step: StepContext, tensors: Mapping[str, Tensor], mask: Tensor | None) -> None:
        dithers_state = any(each.wants_dither for each in self.formats)
        if self.dithers_weight or dithers_state:
            bits = noise.random_bits(tensors["key"], tensors["step"], *self._dithered_shape(tensors))
        if self.dithers_weight:
            dither = rounding.weight_dither(bits, self.dtype)
            step.weight = rounding.round_stochastically(step.weight, dither, self.dtype)
            del dither
        if "master" in step.state:
            step.state["master"] = step.weight  # a stage may have replaced it
        elif self.update_out is None:
            _store(tensors["weight"], step.weight, mask)
        self._encode_state(step, tensors, mask, rounding.state_dither(bits) if dithers_state else None)

    def _dithered_shape(self, tensors: Mapping[str, Tensor]) -> Sequence[int]:
        """That of the weight, unless the pass keeps only a line of it."""
        lines = (each for each in self.formats if isinstance(each, Dense) and each.dithered and each.extent in _LINES)
        return tensors[next((each.name for each in lines), "weight")].shape[1:]

    def _encode_state(
        self, step: StepContext, tensors: Mapping[str, Tensor], mask: Tensor | None, shared_dither: Tensor | None
    ) -> None:
        even_dither = None
        if any(each.wants_even_dither for each in self.formats):
            even_dither = noise.evenly_spread(tensors["key"], tensors["step"], *tensors["weight"].shape[1:])
        exact = {each.squares.name: step.state[each.squares.name] for each in self.formats if isinstance(each, PerRoot)}
        squares: Tensors = {}
        for each in self.formats:
            if each.name in self.constant:
                continue
            dither = even_dither if each.wants_even_dither else shared_dither
            if isinstance(each, PerRoot):
                encoded = each.encode_over(step.state.pop(each.name), dither, squares, exact[each.squares.name])
            else:
                encoded = each.encode(step.state.pop(each.name), dither)
            if each.name in exact:
                squares |= encoded
            for key in list(encoded):
                _store(tensors[key], encoded.pop(key), mask)


def _store(target: Tensor, values: Tensor, mask: Tensor | None) -> None:
    if mask is None:
        if values is not target:
            target.copy_(values)
    else:
        torch.where(mask, values.to(target.dtype), target, out=target)
