"""Keeps OneTrainer's EMA in fp32 in the runs that we build.

OneTrainer keeps it in the weights' dtype. An update is far below the resolution of 16 bits, so that average stalls.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from stepforge.notices import note
from stepforge.plugins.attaching.wrapping import Call, parameters_of, wrap
from stepforge.plugins.onetrainer.attachment import Plugin
from stepforge.storage.rounding import DROPPED_BITS
from stepforge.utils.tables import amount

_ATTRIBUTES = ("ema_parameters", "update_step_interval", "temp_stored_parameters")


def keep_in_fp32(plugin: Plugin, wrapper: Any) -> None:
    """Patch `wrapper`, OneTrainer's EMA class. It saves and loads an fp32 average even without the plugin."""
    parameters_of(wrapper.get_current_decay, "optimization_step")
    if missing := [name for name in _ATTRIBUTES if name not in wrapper.__init__.__code__.co_names]:
        raise AttributeError(f"EMAModuleWrapper has no {missing[0]}")
    if others := set(parameters_of(wrapper.step)) - {"self", "parameters", "optimization_step"}:
        raise TypeError(f"step now takes {', '.join(sorted(others))}")
    ours = WeakSet[Any]()

    def create(call: Call) -> None:
        call()
        if plugin.running:
            ours.add(call["self"])
            _tell_cost(call["self"].ema_parameters)

    def step(call: Call) -> Any:
        if call["self"] not in ours:
            return call()
        return _update(call["self"], list(call["parameters"]), call["optimization_step"])

    def copy_ema_to(call: Call) -> Any:
        if call["self"] in ours and call["store_temp"]:
            # OneTrainer does not copy a weight that is in RAM, so training would go on from the average.
            params = call.arguments["parameters"] = list(call["parameters"])
            call["self"].temp_stored_parameters = [param.detach().to("cpu", copy=True) for param in params]
            call.arguments["store_temp"] = False
        return call()

    wrap(wrapper, "step", "self parameters optimization_step", step)
    wrap(wrapper, "copy_ema_to", "self parameters store_temp", copy_ema_to)
    wrap(wrapper, "__init__", "self", create)  # last, so that the others stay idle if one of them fails


def _tell_cost(averages: Sequence[Tensor]) -> None:
    if narrow := [average for average in averages if average.dtype in DROPPED_BITS]:
        more = amount(2 * sum(average.numel() for average in narrow))
        cure = "" if narrow[0].is_cpu else " An EMA of CPU keeps all of it off the card."
        note(f"The EMA is kept in fp32, as it would stall in 16 bits. That takes {more} more.{cure}")


@torch.no_grad()
def _update(ema: Any, params: Sequence[Tensor], step: int) -> None:
    """Update the EMA. It is widened only here, after a backup has been loaded, so that one copy is held at a time."""
    averages, is_due = ema.ema_parameters, (step + 1) % ema.update_step_interval == 0
    if len(averages) != len(params):
        raise ValueError(f"The EMA holds {len(averages)} tensors, and the run trains {len(params)}.")
    for index, param in enumerate(params):
        if averages[index].dtype in DROPPED_BITS:
            averages[index] = averages[index].float()
        if is_due and param.requires_grad:
            average = averages[index]
            average.lerp_(param.to(average.device).to(average.dtype), 1 - ema.get_current_decay(step))
