"""Finds the models that hold some parameters, since trainers hand an optimizer nothing but the tensors."""

import gc
import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

_last_found: list[weakref.ref[nn.Module]] = []  # a trainer may ask once for each tensor


def models_of(params: Iterable[Tensor]) -> list[nn.Module]:
    """The fewest outermost modules that hold all of them that any holds, chosen alike in every run."""
    wanted = {id(param) for param in params}
    models, left = _cover([model for each in _last_found if (model := each()) is not None], wanted)
    if left:
        models, _ = _cover(_outermost_modules(), wanted)
        _last_found[:] = map(weakref.ref, models)
    return models


def names_of(params: Sequence[Tensor]) -> dict[int, str]:
    """By a tensor's id, for those that a module holds.

    OneTrainer's LoRA layers belong to no model, and have a `prefix`. diffusion-pipe leaves real names on its tensors.
    """
    names = {}
    for model in models_of(params):
        prefix = vars(model).get("prefix")
        for name, param in nn.Module.named_parameters(model):
            names[id(param)] = getattr(param, "original_name", prefix + name if isinstance(prefix, str) else name)
    return names


def _outermost_modules() -> list[nn.Module]:
    gc.collect()  # a wrapper that is no longer in use would put its prefix on the names
    # By type, as isinstance would wake the lazy proxies that libraries keep.
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def _cover(models: Sequence[nn.Module], wanted: set[int]) -> tuple[list[nn.Module], set[int]]:
    held = [
        (model, {id(param): name for name, param in nn.Module.named_parameters(model) if id(param) in wanted})
        for model in models
    ]
    chosen, left = [], set(wanted)
    for model, names in sorted(held, key=lambda pair: (-len(pair[1]), sorted(pair[1].values()))):
        if not left.isdisjoint(names):
            chosen.append(model)
            left -= names.keys()
    return chosen, left
