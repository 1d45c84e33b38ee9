"""Brings one parameter's state into the form that its recipe wants."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.recipe import AVERAGES, Recipe, format_for, lay_out
from stepforge.errors import StateError
from stepforge.rules.stage import Kind, Slot
from stepforge.storage.formats import Factored, Format, near_square

_AVERAGE_NAMES = ("exp_avg", "exp_avg_slow", "exp_avg_sq", "momentum_buffer", "second_momentum_buffer")

# Every key that a rule may own. Anything else in a state dict is the host's, and is left alone.
OWN_KEYS = frozenset(
    [name + suffix for name in _AVERAGE_NAMES for suffix in ("", "_row", "_col", "_sign")]
    + ["step", "last_grad", "s", "p0", "normuon_v", "spectral_v", "num_sum", "den_sum"]
)


def conformed(param: Tensor, state: Mapping[str, Any], recipe: Recipe, home: torch.device) -> dict[str, Tensor]:
    """The recipe's tensors on `home`: taken from `state`, converted from another format, or new.

    `state` is not changed, and its tensors are reused where they fit.
    """
    fitted: dict[str, Tensor] = {}
    continues = not recipe.formats
    for slot, format in recipe.formats.items():
        found = _find(state, slot, format, recipe)
        continues |= found is not None
        fitted |= found or _new(param, slot, format, recipe, home)
    # With every average new, the old count would defeat the bias correction.
    step = state.get("step", 0) if continues else 0
    step = torch.tensor(step, device="cpu") if isinstance(step, int | float) else step
    if not isinstance(step, Tensor) or step.numel() != 1:
        raise StateError(f"its step count is {step!r}")
    fitted["step"] = step if step.dim() == 0 else step.reshape(())
    return {key: fitted[key].to(home, each.part.dtype).contiguous() for key, each in recipe.stored.items()}


def install(state: dict[str, Any], fitted: Mapping[str, Tensor]) -> None:
    for key in OWN_KEYS.intersection(state).difference(fitted):
        del state[key]
    state.update(fitted)


def _find(state: Mapping[str, Any], slot: Slot, format: Format, recipe: Recipe) -> dict[str, Tensor] | None:
    found = _held(state, format, recipe)
    if found is not None or slot.kind not in AVERAGES:
        return found
    other = format_for(slot, recipe.dtype, factored=not isinstance(format, Factored))
    found = _held(state, other, recipe)
    if found is None:
        return None
    matrix = near_square(math.prod(recipe.shape))
    batched = {part.key: found[part.key].reshape(1, *part.extent.of(*matrix, 1)) for part in other.parts}
    encoded = format.encode(other.decode(batched, torch.float32, copy=True), None)
    return {key: values.reshape(recipe.stored[key].shape) for key, values in encoded.items()}


def _held(state: Mapping[str, Any], format: Format, recipe: Recipe) -> dict[str, Tensor] | None:
    layout = lay_out(format, recipe.shape, recipe.stride)
    if not any(key in state for key in layout):
        return None
    found = {}
    for key, each in layout.items():
        value = state.get(key)
        if isinstance(value, int | float):
            value = torch.tensor(value, dtype=each.part.dtype)
        if not isinstance(value, Tensor):
            raise StateError(f"its {key!r} is missing or is not a tensor")
        if value.shape != each.shape:
            hint = " (slice_p cannot change during a run)" if key in ("s", "p0") else ""
            raise StateError(f"its {key!r} has shape {tuple(value.shape)}, and {each.shape} is needed{hint}")
        if value.is_complex() or (each.part.dtype.is_floating_point and not value.is_floating_point()):
            raise StateError(f"its {key!r} holds {value.dtype}, and {each.part.dtype} is needed")
        found[key] = value.detach() if value.requires_grad else value
    return found


def _new(param: Tensor, slot: Slot, format: Format, recipe: Recipe, home: torch.device) -> dict[str, Tensor]:
    if slot.kind is Kind.SAMPLED_START:
        return {slot.name: param.detach().flatten()[:: recipe.stride].to(home, copy=True)}
    return {
        part.key: torch.zeros(recipe.stored[part.key].shape, dtype=part.dtype, device=home) for part in format.parts
    }
