"""Rewrites one of our saved groups, and its tensors' state, in another library's format."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepforge import optimizers
from stepforge.errors import StateError
from stepforge.interop.checkpoint_format import CheckpointFormat, Export, Shape, Values
from stepforge.notices import silenced
from stepforge.options.auxiliary import AUXILIARY

_PER_TENSOR = ("params", "stepforge_shapes", "stepforge_keys", "param_names")
_DENSE = {"state_precision": "fp32", "nnmf_factor": False, "factored_2nd": False, "centered_wd": 0.0}
_CONSEQUENCES = {
    **dict.fromkeys(("master_weights", "kahan_sum"), "the weights keep only their own precision"),
    **dict.fromkeys(("state_precision", "factored_2nd"), "the state takes its usual size"),
    **dict.fromkeys(("warmup_only", "no_schedule"), "the rate follows the trainer's whole schedule"),
    "offload_state": "the state must fit on the card",
    "trac": "the steps take their full size, which may be far larger",
    "ema_decay": "the average of the weights is dropped",
}

Stepped = Iterable[tuple[Any, Shape, Values]]  # each tensor's key, shape and dense state


class Exported(NamedTuple):
    settings: dict[str, Any]  # the library's keys of the group
    restarted: int  # how many tensors start afresh
    shares_count: bool  # tensors that had different step counts now have one


def exported(stock: CheckpointFormat, export: Export, stepped: Stepped, states: dict[Any, Any]) -> Exported:
    """Replace each stepped tensor's entry in `states` by the library's."""
    scalars, restarted = [], 0
    for key, shape, values in stepped:
        scalars.append({slot: float(each) for slot, each in values.items() if torch.is_tensor(each) and not each.dim()})
        scalars[-1]["step"] = values["step"]
        if (state := stock.export_state(export, values, shape)) is None:
            restarted += 1
            del states[key]
        else:
            states[key] = state
    shares_count = stock.counts_by_group and len({each["step"] for each in scalars}) > 1
    return Exported(stock.export_group(export, scalars), restarted, shares_count)


def does_without(who: str, settings: list[str]) -> str:
    """A sentence on the settings that stop acting."""
    after = " and ".join(dict.fromkeys(filter(None, map(_CONSEQUENCES.get, settings))))
    return f"{who} does without {', '.join(settings)}{after and f', so {after}'}."


def decoded(class_name: str, group: Values, states: Values) -> Iterator[tuple[Any, Shape, Values]]:
    """Yield each stepped tensor's dense state. All of them at once in fp32 might not fit in memory."""
    dense = {
        prefix + key: value for key, value in _DENSE.items() for prefix in ("", AUXILIARY) if prefix + key in group
    }
    if any(len(group[label]) != len(group["params"]) for label in _PER_TENSOR if label in group):
        raise StateError("The checkpoint's labels do not cover its parameters.")
    for index, key in enumerate(group["params"]):
        state = states.get(key) or {}
        if "step" not in state and "step" not in group["stepforge_keys"][index]:
            continue
        shape = tuple(int(size) for size in group["stepforge_shapes"][index].strip("()").split(",") if size.strip())
        param = torch.nn.Parameter(torch.empty(shape, dtype=torch.float32, device="cpu"))
        alone = {**group, **dense, **{label: [group[label][index]] for label in _PER_TENSOR if label in group}}
        with silenced():
            optimizer = getattr(optimizers, class_name)([param])
            optimizer.load_state_dict({"state": {key: state}, "param_groups": [alone]})
        values: dict[str, Any] = {**state, **optimizer.local_state(param)}
        for slot, held in state.items():
            if isinstance(held, Tensor) and held.is_floating_point():
                values[slot] = values[slot].to("cpu", held.dtype)
        yield key, shape, {**values, "step": int(values["step"])}
