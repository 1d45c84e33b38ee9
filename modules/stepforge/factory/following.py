"""Ties an optimizer to a trainer's config, so that a resumed run takes up the user's edits."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

from torch.optim import Optimizer

from stepforge.config.resolving import Resolution
from stepforge.core.config_edits import ConfigEdits, RateKind, remember_class, remember_config
from stepforge.core.group_keys import CONFIGURED
from stepforge.core.optimizer import CoreOptimizer
from stepforge.errors import StateError
from stepforge.interop.stock_classes import classes_for
from stepforge.options.defaults import NEW_DEFAULTS, UNIVERSAL_DEFAULTS
from stepforge.registry import Entry
from stepforge.registry.library_factory import LibraryFactory
from stepforge.wrappers import innermost

# Libraries read these settings when they create their state. A later change is ignored, or fails on missing state.
SHAPING_STATE = (
    *("amsgrad", "ams_bound", "adanorm"),
    *("optim_bits", "min_8bit_size", "block_wise", "percentile_clipping", "is_paged"),
    *("factored", "factored_fp32", "prodigy_steps", "split_groups", "use_schedulefree", "use_speed"),
)
# These arguments of a class decide what it expects in a checkpoint, and are no settings of ours.
_BUILT_WITH = ("foreach", "fused", "capturable", "triton", "optim_bits", "block_wise")


def library_settings(entry: Entry, settings: Mapping[str, Any]) -> set[str]:
    """The keys in a library's groups that are settings, and not progress such as d.

    bitsandbytes keeps its momentum in `betas`, so that always counts.
    """
    factory = entry.factory
    return {*(factory.arguments(settings) if isinstance(factory, LibraryFactory) else settings), "betas"} - {"lr"}


def follow_config(optimizer: Optimizer, resolution: Resolution, following_muon: Collection[int]) -> None:
    """Store the config's settings in each group, so that a load can tell which of them the user has edited.

    `following_muon` has the ids of the parameters whose rate follows Muon's.
    """
    entry, settings = resolution.entry, resolution.settings
    if isinstance(optimizer, CoreOptimizer):
        unchosen = [name for name in NEW_DEFAULTS if name not in resolution.named]
        keys = [key for key in filter(optimizer.declaration.has_setting, optimizer.defaults) if key not in unchosen]
    else:
        keys = ["lr", *sorted(library_settings(entry, settings))]
        _edit_after_loads(optimizer, keys)
    outer = {name: settings[name] for name in UNIVERSAL_DEFAULTS}
    unchosen_rate = None if "learning_rate" in resolution.named else settings["learning_rate"]
    for group in optimizer.param_groups:
        follows = any(id(param) in following_muon for param in group["params"][:1])
        is_default = follows or (unchosen_rate is not None and group["lr"] == unchosen_rate)
        kind: RateKind = "start" if rate_is_a_start(entry) else "default" if is_default else "given"
        remember_config(group, keys, kind, outer)


def mark_taken_over(optimizer: Optimizer, path: str | None, arguments: Mapping[str, Any]) -> None:
    """Have the checkpoints of a `stepforge.Optimizer` say which class it stands for, for `stepforge convert`.

    `path` is the class's key in `interop.CLASSES`, and `arguments` are those that it would have been built with.
    None stands for the class after which ours is named.
    """
    path = path or classes_for(cast(CoreOptimizer, innermost(optimizer)).algorithm)[0]
    for group in innermost(optimizer).param_groups:
        remember_class(group, path, {key: arguments[key] for key in _BUILT_WITH if key in arguments})


def rate_is_a_start(entry: Entry) -> bool:
    """Whether the learning rate is only the first value of a rate that each weight then adapts by itself."""
    return entry.holds_rate or entry.name == "RPROP"


def _edit_after_loads(optimizer: Optimizer, keys: Collection[str]) -> None:
    """Make another library's optimizer apply the config's edits when it loads a checkpoint.

    This replaces `load_state_dict`, because bitsandbytes runs no hooks as it loads.
    """
    held: Callable[[], Any] = weakref.ref(optimizer)
    own_load, kind, edits = vars(optimizer).get("load_state_dict"), type(optimizer), ConfigEdits()
    is_under_way = False

    def before_step(stepping: Optimizer, *_: Any) -> None:
        nonlocal is_under_way
        edits.begin_step(stepping.param_groups)
        is_under_way = is_under_way or any(group["lr"] for group in stepping.param_groups)

    def after_saving(_: Optimizer, packed: dict[str, Any]) -> None:
        """torch.distributed.checkpoint asks a new optimizer for the keys to load, and earlier folders lack ours."""
        for saved in () if is_under_way else packed["param_groups"]:
            saved.pop(CONFIGURED, None)

    def load_state_dict(state_dict: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
        nonlocal edits, is_under_way
        groups, saved, found = held().param_groups, state_dict["param_groups"], ConfigEdits()
        if len(groups) == len(saved):  # or the library refuses it
            edited = [found.applied(*pair, keys) for pair in zip(groups, saved, strict=True)]
            for key in found.changes.keys() & SHAPING_STATE:
                change = min(found.changes[key])
                raise StateError(f"{kind.__name__} cannot take this change during a run: {key} {change}. Undo it.")
            state_dict = {**state_dict, "param_groups": edited}
        if own_load is None:
            kind.load_state_dict(held(), state_dict, *arguments, **keywords)
        else:
            own_load(state_dict, *arguments, **keywords)
        edits, is_under_way = found.after(edits), is_under_way or any(CONFIGURED in group for group in saved)
        edits.tell()

    vars(optimizer)["load_state_dict"] = load_state_dict
    optimizer.register_step_pre_hook(before_step)
    optimizer.register_state_dict_post_hook(after_saving)
    optimizer.register_state_dict_pre_hook(lambda *_: edits.mend_schedulers())
