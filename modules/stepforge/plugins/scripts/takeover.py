"""Decides what a script gets when it calls an optimizer class under `stepforge run`, and says so in one line."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stepforge.config import OptimizerConfig
from stepforge.core.optimizer import CoreOptimizer
from stepforge.errors import ConfigError
from stepforge.factory.following import mark_taken_over
from stepforge.notices import is_building, note, note_once, silenced
from stepforge.plugins.scripts.averages import save_averages
from stepforge.plugins.scripts.calls import ScriptCall
from stepforge.plugins.scripts.replacing import DECAY, Groups, built, described, tensors_in, with_decay, without
from stepforge.plugins.scripts.request import Request, overridden
from stepforge.presets.native import Preset
from stepforge.trainer_files.common.takeover import Takeover
from stepforge.utils.models import places_of
from stepforge.utils.ranks import is_first_process

LISTED = "_stepforge_listed"  # on an optimizer whose iterator of parameters we have used up
_FP32_STATE = {"state_precision": "fp32"}  # as transformers keeps it beside any weights
_TAKEOVER = Takeover("", keeps={"ADAFACTOR": _FP32_STATE})
_OTHER_RULES = ("MUON",)  # torch's class refuses vectors and scales its steps in a way of its own
_SPECIAL_TENSORS = "bitsandbytes has been given other settings for some tensors, such as 32 bits for embeddings."


@dataclass
class _Run:
    request: Request = field(default_factory=Request.from_environment)
    is_building: bool = False
    our_keys: set[str] = field(default_factory=set)  # in the `defaults` of what we have built
    told_of: set[type] = field(default_factory=set)  # the classes that a note has called the script's own


_run = cache(_Run)


def optimizer_for(cls: type, values: tuple[Any, ...], keywords: Mapping[str, Any], caller: str) -> Any:
    """Our optimizer, or else a new instance of the class, which Python goes on to initialise."""
    own: Any = object.__new__(cls)
    run = _run()
    if (call := ScriptCall.read(cls, values, keywords, run.our_keys)) is None:
        return own
    run.is_building = True
    try:
        with nullcontext() if is_first_process() else silenced():
            result = call.objection(caller) or (_replaced if run.request.config else _taken_over)(call, run.request)
    finally:
        run.is_building = False
    if isinstance(result, str):
        if run.request.changes_settings and (run.request.config or call.described.entry.on_core):
            raise ConfigError(f"{call.name} cannot run on stepforge, so the settings would not act. {result}")
        _note_not_taken_over(cls, f" {result}")
        vars(own)[LISTED] = call.params
        return own
    run.our_keys |= result.defaults.keys()
    mark_taken_over(result, call.path, call.arguments)
    return result


def watch_own(optimizer: torch.optim.Optimizer) -> None:
    """For an optimizer that stays the script's own, which may be one of our classes."""
    run = _run()
    if run.is_building:
        return
    if isinstance(optimizer, CoreOptimizer):
        save_averages(optimizer)
    elif not (is_building() or type(optimizer) in run.told_of):
        _note_not_taken_over(type(optimizer), "")

    def refuse_unused_request(*_: object) -> None:
        if run.request.changes_settings and not run.our_keys:
            raise ConfigError(
                f"The script builds {type(optimizer).__name__}, which stepforge does not replace, so the preset or "
                "settings would not act. Have the script use torch's AdamW, or run it without them."
            )

    optimizer.register_step_pre_hook(refuse_unused_request)


def _note_not_taken_over(cls: type, reason: str) -> None:
    _run().told_of.add(cls)
    if is_first_process():
        note_once(f"{cls.__name__} is not taken over, and stays the script's own.{reason}")


def _taken_over(call: ScriptCall, request: Request) -> torch.optim.Optimizer | str:
    """Our optimizer with the script's settings and the user's overrides, or why there is none."""
    entry = call.described.entry
    if not entry.on_core or entry.name in _OTHER_RULES:
        return "stepforge's core does not have it."
    if call.has_tensor_overrides() or _has_trainers_embeddings(call):
        return _SPECIAL_TENSORS
    if unknown := call.settings.keys() - {*call.described.arguments, *call.described.usual, *call.described.ignored}:
        return f"stepforge does not know what it does with {min(unknown)}."
    config, objection = _TAKEOVER.decide(call.name, call.described, call.settings, lambda _: None)
    if config is None:
        return str(objection)
    edited, groups = overridden(Preset(config), request.overrides), call.groups
    if DECAY in edited.overridden:
        groups = with_decay(groups, edited.optimizer, call.arguments.get(DECAY))
    for key in {key for group in groups for key in group if key in call.arguments and key != DECAY}:
        if clash := edited.overridden.intersection(call.described.settings_in(key)):
            raise ConfigError(f"The script sets {key} for each group, so {min(clash)} would not act.")
    optimizer = _built(edited.optimizer, call, groups, request)
    besides = f", with {' '.join(request.overrides)}" if request.overrides else ""
    note(f"{call.name} runs on stepforge's core, as {entry.name}{besides}.")
    _refuse_later_tensor_overrides(optimizer, call)
    return optimizer


def _replaced(call: ScriptCall, request: Request) -> torch.optim.Optimizer:
    """The preset, at the script's rates and with its exemptions from weight decay."""
    config = OptimizerConfig.from_dict(request.config or {})
    rate = call.highest_rate if request.rate is None else request.rate
    is_multiplier = call.described.entry.learning_rate_free and not config.entry.learning_rate_free
    if rate is None or (is_multiplier and request.rate is None):
        raise ConfigError(
            f"{call.name} finds its own step size here, so the script has no rate for {request.preset}. Give one "
            f"before the script's name, as in lr={config.settings()['learning_rate']:g}."
        )
    if any(each.get("maximize") for each in (call.arguments, *call.groups)):
        raise ConfigError(f"The script maximizes its objective, and {request.preset} would minimize it. Leave it out.")
    own_keys = call.arguments.keys() - {DECAY}
    unused = sorted(call.changed & call.settings.keys() | {key for group in call.groups for key in group} & own_keys)
    groups = with_decay([without(group, own_keys) for group in call.groups], config, call.arguments.get(DECAY))
    optimizer = _built(config, call, groups, request)
    left = f" The script's own settings are not used: {', '.join(unused)}." if unused else ""
    note(f"{call.name} is replaced by {described(str(request.preset), config, rate)}.{left}")
    return optimizer


def _built(config: OptimizerConfig, call: ScriptCall, groups: Groups, request: Request) -> torch.optim.Optimizer:
    if config.entry.keeps_average(config.settings()):
        _refuse_textual_inversion()
    if request.rate is None:
        own = {"lr": call.rate} if torch.is_tensor(call.rate) else {}
        rate = call.highest_rate if call.rate is None else float(call.rate)
        optimizer = built(config, [own | group for group in groups], rate)
    else:
        highest = call.highest_rate
        shares = [float(group.get("lr", call.rate) or 0.0) / highest if highest else 1.0 for group in groups]
        scaled = [group | {"lr": request.rate * share} for group, share in zip(groups, shares, strict=True)]
        optimizer = built(config, scaled, request.rate)
    _share_groups(optimizer, call.groups)
    return optimizer


def _share_groups(optimizer: torch.optim.Optimizer, given: Groups) -> None:
    """torch keeps the very dicts that it is given, so a script may set its rates through them."""
    groups = optimizer.param_groups
    if all(type(group) is dict for group in groups):
        for index, scripts in enumerate(given):
            scripts.clear()
            scripts.update(groups[index])
            groups[index] = scripts
        return
    views = list(zip((group for group in given if group["params"]), groups, strict=True))
    last = [scripts.setdefault("lr", view["lr"]) for scripts, view in views]

    def pass_on_rates(*_: object) -> None:
        for index, (scripts, view) in enumerate(views):
            if torch.is_tensor(scripts["lr"]) or scripts["lr"] != last[index]:
                view["lr"] = last[index] = float(scripts["lr"])

    optimizer.register_step_pre_hook(pass_on_rates)


def _refuse_textual_inversion() -> None:
    """diffusers' scripts read the embeddings straight from the model's table."""
    flags = {word.partition("=")[0] for word in sys.argv[1:]}
    if "textual_inversion" in Path(sys.argv[0]).name or flags & {"--train_text_encoder_ti", "--modifier_token"}:
        raise ConfigError(
            "This script would save its embeddings' training weights, and not their average. Use an optimizer that "
            "keeps none, such as the preset lora-adamw."
        )


def _has_trainers_embeddings(call: ScriptCall) -> bool:
    """Right after this call, transformers' Trainer has bitsandbytes keep the state of embeddings in 32 bits."""
    if call.arguments.get("optim_bits") != 8 or "transformers.trainer" not in sys.modules:
        return False
    places = places_of([param for param in tensors_in(call.groups) if param.requires_grad])
    return any(isinstance(place.modules[-1], nn.Embedding) for place in places.values())


def _refuse_later_tensor_overrides(optimizer: torch.optim.Optimizer, call: ScriptCall) -> None:
    @cache  # so that it passes only once. A hook cannot remove itself while torch runs through them
    def check() -> None:
        if call.has_tensor_overrides():
            raise ConfigError(f"{_SPECIAL_TENSORS} Ours cannot follow that, so start this script without stepforge.")

    optimizer.register_step_pre_hook(lambda *_: check())
