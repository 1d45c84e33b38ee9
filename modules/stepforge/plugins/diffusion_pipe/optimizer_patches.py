"""Patches an optimizer so that it behaves as diffusion-pipe's training loop expects."""

from typing import Any

import torch

from stepforge.core.optimizer import CoreOptimizer
from stepforge.optimizers.automagic import Automagic
from stepforge.plugins.attaching.averages import train
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.wrappers import innermost

_RATES = ("lr", "initial_lr")


def patch_optimizer(optimizer: Any, *, gradient_release: bool, keeps_settings: bool) -> None:
    """Apply the patches that this run needs. `keeps_settings` stands for --reset_optimizer_params."""
    train([optimizer])  # the libraries' schedule-free classes start in eval mode
    if gradient_release:
        _preserve_version_counter(optimizer)
    if keeps_settings:
        _keep_settings_on_load(optimizer)
    if isinstance(optimizer, Automagic):  # diffusion-pipe logs a histogram of _get_lr for a class of this name
        vars(optimizer)["_get_lr"] = lambda group, state: Automagic.mean_rate_in(state, group).cpu()


def _preserve_version_counter(optimizer: Any) -> None:
    """Hide steps from autograd, as a pipeline steps a tensor that later micro-batches still need for backward."""
    (param,) = optimizer.param_groups[0]["params"]

    def step(call: Call) -> Any:
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(param):
            return call()

    wrap(optimizer, "step", "", step)


def _keep_settings_on_load(optimizer: Any) -> None:
    """Keep the config's settings in a load. The script restores the old groups, but our load writes into those."""
    core = innermost(optimizer)

    def load_state_dict(call: Call) -> None:
        is_core = isinstance(core, CoreOptimizer)
        kept = [{key: group[key] for key in group if key in _RATES or not is_core} for group in core.param_groups]
        if is_core:
            type(optimizer).load_state_dict(optimizer, call["state_dict"], keep_settings=True)
        else:
            call()
        for group, own in zip(core.param_groups, kept, strict=True):
            group.update(own)

    wrap(optimizer, "load_state_dict", "state_dict", load_state_dict)
