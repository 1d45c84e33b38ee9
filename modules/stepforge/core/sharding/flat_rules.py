"""Refuses settings that would give another result on flattened weights. It tries the rule, so no list can go stale."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from stepforge.core.sharding.flattening import Engine, Flattening
from stepforge.engine.plans import GroupPlan
from stepforge.engine.recipe import Recipe, fit
from stepforge.errors import ConfigError, Problem
from stepforge.options.auxiliary import has_auxiliary
from stepforge.stages.additions import GLOBAL_NORM, IS_LORA_B, OWN_GRAD_SQ
from stepforge.stages.slots import Kind
from stepforge.stages.tags import UNTAGGED
from stepforge.storage.specs import Extent

OTHER_ENGINES = "train with DDP or FSDP2"

_TRIED_SHAPES = ((2**24,), (2**13, 2**11), (2**11, 2**13), (2**11, 2**10, 3, 3))
# The values that switch off those settings which are not switches.
_OFF = {
    "state_precision": "auto",
    "centered_wd_mode": "full",
    **dict.fromkeys(("orthogonal_gradient", "master_weights"), False),
    "slice_p": 1,
    "kappa_p": 1.0,
    "loraplus_ratio": 1.0,
    **dict.fromkeys(("ema_decay", "clip_grad_norm", "clip_threshold"), 0.0),
}


def check_flat(
    flattening: Flattening,
    algorithm: str,
    settings: Mapping[str, Any],
    plan: Callable[[Mapping[str, Any]], GroupPlan],
    *,
    dtypes: Collection[torch.dtype],
    takes_pairs: bool,
) -> None:
    """Raise `ConfigError`, with the settings to change, unless flattening leaves their result as it is."""

    def suits(values: Mapping[str, Any]) -> bool:
        return all(_suits(flattening, plan(values), dtype) for dtype in dtypes)

    engine = flattening.engine
    # Muon's split was made by shape, perhaps when the weights were flat already.
    is_hopeless = takes_pairs or (has_auxiliary(settings) and engine is not Engine.DEEPSPEED_COPIES)
    if not is_hopeless and suits(settings):
        return
    off = {name: False if value is True else _OFF.get(name, value) for name, value in settings.items()}
    if is_hopeless or not suits(off):
        raise ConfigError(
            f"{engine.value}, and {algorithm} cannot work on that. Choose another optimizer, such as ADAMW, or "
            f"{OTHER_ENGINES}."
        )
    kept: dict[str, Any] = {}
    for name, value in settings.items():
        if value != off[name] and suits(off | kept | {name: value}):
            kept[name] = value
    changes = {name: value for name, value in off.items() if name not in kept and value != settings[name]}
    found, needed = (", ".join(f"{name}={each[name]!r}" for name in changes) for each in (settings, changes))
    message = f"{engine.value}, and {algorithm} cannot work on that with {found}."
    raise ConfigError(Problem(next(iter(changes)), message, f"Set {needed}, or {OTHER_ENGINES}."))


def _suits(flattening: Flattening, plan: GroupPlan, dtype: torch.dtype) -> bool:
    fitted = [fit(plan.rule_for(shape, UNTAGGED), shape, dtype, dtype) for shape in _TRIED_SHAPES]
    recipe = fitted[0][0]
    kinds = {slot.kind for slot in recipe.formats}
    if Kind.WEIGHTS in kinds or IS_LORA_B in recipe.wants or plan.execution.diagnostics:  # these need the model
        return False
    if flattening.engine is Engine.DEEPSPEED_COPIES:
        return True
    stored = {each.spec.dtype for each in recipe.stored.values() if each.shape}
    if flattening.engine is Engine.OLDER_FSDP and (
        len(stored) > 1 or not all(each.is_floating_point for each in stored)
    ):
        return False  # it could not save the state
    needs_all_parts = Kind.SAMPLED_START in kinds or GLOBAL_NORM in recipe.wants
    if needs_all_parts and flattening.is_partial and (flattening.group is None or flattening.is_mixed):
        return False
    return len({(each.stages, numbers) for each, numbers in fitted}) == 1 and all(
        _by_element(each) for each, _ in fitted
    )


def _by_element(recipe: Recipe) -> bool:
    """Whether a weight's step does not depend on which others are in its tensor."""
    specs = [each.spec for each in recipe.stored.values()]
    is_plain = all(spec.extent in (Extent.FULL, Extent.SAMPLED, Extent.SCALAR) and spec.every == 1 for spec in specs)
    (kernel, _), *later = recipe.passes
    return is_plain and recipe.divisible and kernel.flat and not later and {GLOBAL_NORM, OWN_GRAD_SQ} >= {*recipe.wants}
