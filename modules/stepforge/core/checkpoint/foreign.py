"""Fits what `interop` reads from another library's checkpoint to this optimizer's groups and tensors."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stepforge import interop
from stepforge.engine.recipe import Recipe
from stepforge.engine.state_keys import own_keys
from stepforge.errors import StateError
from stepforge.interop import adv_optm, torch_optim


def completed(saved: dict[str, Any], states: Mapping[Any, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """The saved group, with the settings that an older release of adv_optm or torch left out."""
    if "stepforge_format" in saved or (algorithm := interop.algorithm_of(saved)) is None:
        return saved
    held = [state for state in map(states.get, saved["params"]) if isinstance(state, Mapping)]
    complete = torch_optim.completed_adam if algorithm == torch_optim.ADAM_FORMAT.name else adv_optm.completed
    return complete(saved, held, current)


def translate_group(saved: Mapping[str, Any], current: Mapping[str, Any], *, decoupled: bool) -> dict[str, Any]:
    return adv_optm.translate_group(torch_optim.without_own_keys(saved, current, decoupled=decoupled), current)


def translate_state(saved: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """For adv_optm and torch's Adam, whose checkpoints do not list the keys that each tensor should have."""
    state = adv_optm.translate_state(saved, recipe.shape)
    if "step" in state and recipe.formats and own_keys().intersection(state) == {"step"}:
        raise StateError("it has a step count, but no averages")
    if "exp_avg_sq" in recipe.stored and "exp_avg" in state and "exp_avg_sq" not in state:
        raise StateError("its 'exp_avg_sq' is missing")
    if "exp_avg_sq" in state and "step" not in state:
        raise StateError("its step count is missing")
    return state


def with_whole_start(state: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Every other Prodigy keeps weights that began at zero as one number."""
    if not (isinstance(state.get("p0"), Tensor) and state["p0"].dim() == 0):
        return state
    return {**state, "p0": state["p0"].repeat(-(-math.prod(recipe.shape) // recipe.storage.stride))}
