"""Creates, converts and moves one parameter's state to match its recipe."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.kernel import working_dtype
from stepforge.engine.layout import TensorLayout, lay_out
from stepforge.engine.recipe import Division, Recipe
from stepforge.engine.state_keys import compact_keys, own_keys
from stepforge.engine.untouched import expose
from stepforge.errors import StateError
from stepforge.stages.maths import matrix_shape
from stepforge.stages.slots import Kind, Slot
from stepforge.storage.eight_bit import PerRoot
from stepforge.storage.formats import in_blocks, near_square
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.storage.specs import Extent, Format, Matrix
from stepforge.storage.weights import Compensated, Master, Remainder

CPU = torch.device("cpu")

_PIECE = 2**19  # weights that are encoded at a time; a whole number of any format's blocks
_FROM_WEIGHTS = (Kind.ANCHOR, Kind.WEIGHTS, Kind.MASTER)


class Homes(NamedTuple):
    """The devices that keep a parameter's state."""

    usual: torch.device
    on_host: tuple[str, ...] = ()  # the keys that always stay in host memory

    def of(self, key: str) -> torch.device:
        return CPU if key in self.on_host else self.usual


@lasting_tensors()
def conformed(param: Tensor, state: Mapping[str, Any], recipe: Recipe, homes: Homes) -> dict[str, Tensor]:
    """The state tensors that the recipe needs, on their devices: reused, converted from another format, or new.

    `state` itself is not changed.
    """
    fitted: dict[str, Tensor] = {}
    missing = []
    for slot in recipe.formats:
        found = _find(param, state, slot, recipe, fitted)
        if found is None and slot.kind not in _FROM_WEIGHTS:
            missing.append(slot)
        fitted |= found or _new(param, slot, recipe, homes.of(slot.name))
    # If every average is new, the count restarts too, or the bias correction would be wrong.
    restarts = len(missing) == sum(slot.kind not in _FROM_WEIGHTS for slot in recipe.formats) > 0
    step = 0 if restarts or any(slot.needs_first_step for slot in missing) else state.get("step", 0)
    step = torch.tensor(step, dtype=torch.float64, device="cpu") if isinstance(step, int | float) else step
    if not isinstance(step, Tensor) or step.numel() != 1:
        raise StateError(f"its step count is {step!r}")
    fitted["step"] = step if step.dim() == 0 else step.reshape(())
    return {
        key: fitted[key].to(homes.of(key), each.spec.dtype, copy=fitted[key].is_inference()).contiguous()
        for key, each in recipe.stored.items()
    }


def fits(state: Mapping[str, Any], recipe: Recipe, homes: Homes) -> bool:
    """Whether `conformed` would change nothing."""
    return own_keys().intersection(state) == recipe.stored.keys() and all(
        type(held := state[key]) is Tensor
        and (held.shape, held.dtype, held.device) == (each.shape, each.spec.dtype, homes.of(key))
        and not held.requires_grad
        and held.is_contiguous()
        and not held.is_inference()
        for key, each in recipe.stored.items()
    )


def decoded(param: Tensor, state: Mapping[str, Any], recipe: Recipe) -> dict[str, Tensor]:
    """Each slot's values as a plain tensor, whatever format stores them."""
    if "step" not in state:
        return {}
    fitted = conformed(param, state, recipe, Homes(param.device))
    if (division := recipe.division) and division.is_gathered:
        return _decoded_among_zeros(param, fitted, recipe, division)
    stored = {key: fitted[key].view(1, *each.matrix) for key, each in recipe.stored.items()}
    values = {"step": fitted["step"].clone()}
    for slot, (format, matrix) in recipe.formats.items():
        held = {**stored, "weight": param.detach().reshape(1, *matrix)}
        shape = recipe.stored[slot.name].shape if slot.name in recipe.stored else recipe.shape
        values[slot.name] = format.decode(held, working_dtype(param.dtype), copy=True).reshape(shape)
    return values


def _decoded_among_zeros(
    param: Tensor, fitted: Mapping[str, Tensor], recipe: Recipe, division: Division
) -> dict[str, Tensor]:
    """A value is decoded without its neighbours, so zeros can stand for the other ranks' parts."""
    whole, tensors = division.whole, {**fitted, "weight": param.detach()}
    for key in tensors.keys() & division.parts.keys():
        own, tensors[key] = (
            tensors[key],
            tensors[key].new_zeros(whole.stored[key].shape if key in fitted else whole.shape),
        )
        tensors[key].view(-1)[division.span(key)] = own.flatten()
    values = decoded(tensors.pop("weight"), tensors, whole)
    for name, each in values.items():
        key, shape = (name, recipe.stored[name].shape) if name in recipe.stored else ("weight", recipe.shape)
        values[name] = each.flatten()[division.span(key)].view(shape).clone()
    return values


def master_in(param: Tensor, state: Mapping[str, Any]) -> Tensor | None:
    """The master weights in fp32, or None if `state` has none."""
    for format in _masters(param):
        if (key := format.specs[0].key) in state:
            return format.decode({"weight": param.detach(), key: state[key].to(param.device)}, torch.float32, copy=True)
    return None


def set_weights(param: Tensor, state: Mapping[str, Any], values: Tensor) -> None:
    """Write to the weights, and to their master if there is one."""
    param.copy_(values)
    for format in _masters(param):
        if (key := format.specs[0].key) in state:
            state[key].copy_(format.encode_beside(values, param.detach())[key])


def install(state: dict[str, Any], fitted: Mapping[str, Tensor]) -> None:
    """Replace stepforge's own entries in `state` by `fitted`. The trainer's entries stay."""
    for key in own_keys().intersection(state).difference(fitted):
        del state[key]
    replace_entries(state, fitted)


def replace_entries(state: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Update `state`, and make batches check their addresses again."""
    if tensors:
        expose()
        state.update(tensors)


def _masters(param: Tensor) -> tuple[Format, ...]:
    if param.dtype not in DROPPED_BITS:
        return ()
    return Master("master"), Remainder("master", param.dtype), Compensated("master", param.dtype)


def _find(
    param: Tensor, state: Mapping[str, Any], slot: Slot, recipe: Recipe, fitted: Mapping[str, Tensor]
) -> dict[str, Tensor] | None:
    wanted, wanted_matrix = recipe.formats[slot]
    if not state:
        return None
    for format in (wanted, *recipe.storage.alternatives(slot)):
        if any(spec.key in state for spec in format.specs):
            break
    else:
        return None
    matrix = wanted_matrix if recipe.division else _matrix_held(state, format, slot, recipe)
    if (
        recipe.division
        and format is not wanted
        and any(each.key in compact_keys() for each in (*format.specs, *wanted.specs))
    ):
        raise StateError("a shard's 8-bit or factored state can change its format only by a save and a load")
    layout = lay_out(format, recipe.shape, matrix, recipe.first_sample)
    held = {key: _checked(state, key, each) for key, each in layout.items()}
    if format is wanted and matrix == wanted_matrix:
        return held
    if isinstance(format, PerRoot):
        layout |= lay_out(format.squares, recipe.shape, matrix)
        held = {key: _checked(state, key, each) for key, each in layout.items()}
    device = next(iter(held.values())).device
    batched = {key: held[key].reshape(1, *each.matrix) for key, each in layout.items()}
    batched["weight"] = param.detach().to(device).reshape(1, *matrix)
    return _encoded(param, format.decode(batched, torch.float32, copy=True), slot, recipe, fitted)


def _matrix_held(state: Mapping[str, Any], format: Format, slot: Slot, recipe: Recipe) -> Matrix:
    """The matrix shape that a compact average was stored in, which differs if the settings have been edited."""
    wanted, count = recipe.formats[slot][1], math.prod(recipe.shape)
    rows = next((state.get(spec.key) for spec in format.specs if spec.extent is Extent.ROW), None)
    if slot.kind not in (Kind.SIGNED, Kind.POSITIVE) or not isinstance(rows, Tensor):
        return wanted
    views = (wanted, near_square(count), matrix_shape(recipe.shape), in_blocks(count))
    return next((view for view in views if view and view[0] == rows.numel()), wanted)


def _checked(state: Mapping[str, Any], key: str, stored: TensorLayout) -> Tensor:
    value, dtype = state.get(key), stored.spec.dtype
    if isinstance(value, int | float):
        value = torch.tensor(value, dtype=dtype, device="cpu")
    if not isinstance(value, Tensor):
        raise StateError(f"its {key!r} is missing or is not a tensor")
    if value.shape != stored.shape:
        hint = " (slice_p cannot change during a run)" if stored.spec.extent is Extent.SAMPLED else ""
        raise StateError(f"its {key!r} has shape {tuple(value.shape)}, and {stored.shape} is needed{hint}")
    if value.is_complex() or (dtype.is_floating_point and not value.is_floating_point()):
        raise StateError(f"its {key!r} holds {value.dtype}, and {dtype} is needed")
    return value.detach() if value.requires_grad else value


def _encoded(
    param: Tensor, values: Tensor, slot: Slot, recipe: Recipe, fitted: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    format, matrix = recipe.formats[slot]
    if isinstance(format, PerRoot):
        keys = [spec.key for spec in format.squares.specs]
        squares = {key: fitted[key].to(values.device).reshape(1, *recipe.stored[key].matrix) for key in keys}
        encoded = format.encode_over(values.reshape(1, *matrix), None, squares)
    else:
        encoded = format.encode_beside(values.reshape(1, *matrix), param.detach().to(values.device).reshape(1, *matrix))
    return {spec.key: encoded[spec.key].reshape(recipe.stored[spec.key].shape) for spec in format.specs}


def _new(param: Tensor, slot: Slot, recipe: Recipe, home: torch.device) -> dict[str, Tensor]:
    if slot.kind is Kind.SAMPLED_START:
        return {slot.name: param.detach().flatten()[recipe.first_sample :: recipe.storage.stride].to(home, copy=True)}
    format = recipe.formats[slot][0]
    new = {spec.key: torch.zeros(recipe.stored[spec.key].shape, dtype=spec.dtype, device=home) for spec in format.specs}
    if slot.kind in _FROM_WEIGHTS:
        weights = param.detach().reshape(-1)
        for start in range(0, len(weights), _PIECE):
            piece = weights[start : start + _PIECE].to(home).view(1, 1, -1)
            encoded = format.encode_beside(piece.to(working_dtype(param.dtype), copy=True), piece)
            for spec in format.specs:
                new[spec.key].view(-1)[start // spec.every : (start + _PIECE) // spec.every].copy_(
                    encoded[spec.key].reshape(-1)
                )
    return new
