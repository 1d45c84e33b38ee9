"""torch's own optimizers."""

from collections.abc import Sequence
from typing import Any

from stepforge.errors import ConfigError, StateError
from stepforge.interop.checkpoint_format import (
    FROM_SCHEDULERS,
    CheckpointFormat,
    Export,
    Shape,
    Values,
    momentum_or_zeros,
    picked,
    present,
)
from stepforge.interop.library_class import LibraryClass, taking
from stepforge.options.arguments import is_argument

_BACK_ENDS = {"foreach", "capturable", "differentiable", "fused"}  # every group has had these since torch 2.0
_OWN_KEYS = {*_BACK_ENDS, "amsgrad", "maximize", "decoupled_weight_decay"}
_MUON_AS_OURS = {"nesterov": True, "eps": 1e-7, "ns_steps": 5}
_MUON_FIXED = {**_MUON_AS_OURS, "ns_coefficients": (3.4445, -4.775, 2.0315), "adjust_lr_fn": "original"}
_BUILT_BY = "is bitsandbytes' build of torch's algorithm"


def _adam(entry: str, other: str, *, decoupled: bool) -> LibraryClass:
    return LibraryClass(
        **taking(entry, "betas eps weight_decay amsgrad maximize"),
        rate=1e-3,
        usual={} if decoupled else {"decoupled_weight_decay": False},  # AdamW has it only in its groups
        also_usual={"differentiable": False, "decoupled_weight_decay": decoupled},
        back_ends=("foreach", "fused", "capturable"),
        instead={"decoupled_weight_decay": f"Use stepforge.{other}."},
    )


ADAM, ADAMW = _adam("ADAM", "AdamW", decoupled=False), _adam("ADAMW", "Adam", decoupled=True)
CLASSES = {
    "Adam": ADAM,
    "AdamW": ADAMW,
    "Adagrad": LibraryClass(
        **taking("ADAGRAD", "lr_decay weight_decay initial_accumulator_value eps"), remark=f"ADAGRAD {_BUILT_BY}."
    ),
    "RMSprop": LibraryClass(
        **taking("RMSPROP", "alpha eps weight_decay centered"),
        usual={"momentum": 0},
        rate=1e-2,
        remark=f"RMSPROP {_BUILT_BY}.",
    ),
    "Muon": LibraryClass(
        **taking("MUON", "weight_decay momentum"),
        defaults={"weight_decay": 0.1, "MuonWithAuxAdam": False},
        usual={**_MUON_AS_OURS, "adjust_lr_fn": None},
    ),
    "SGD": LibraryClass("SGD", rate=1e-3),
    "NAdam": LibraryClass("NADAM", rate=2e-3),
}


class _Adam(CheckpointFormat):
    """Its state has our names, so `completed_adam` and `without_own_keys` are all that reading it takes."""

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        built_with = picked(export.arguments, "foreach fused capturable decoupled_weight_decay")
        group = {"amsgrad": False, "maximize": False, **export.group}  # not every Adam of ours has these
        return {**picked(group, f"{self.group_keys} maximize"), **built_with, "differentiable": False}

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any]:
        import torch

        step = torch.tensor(values["step"], dtype=torch.float32, device="cpu")
        return {**present(values, self.state_keys), "step": step, **momentum_or_zeros(values, shape)}


class _Muon(CheckpointFormat):
    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        group["ns_coefficients"] = tuple(group["ns_coefficients"])
        for name, value in _MUON_FIXED.items():
            if group[name] not in (None, value):
                raise StateError(f"The checkpoint has {name}={group[name]!r}, and this Muon runs as with {value!r}.")
        return {**group, "use_muon": True}


ADAM_FORMAT = _Adam("torch's Adam or AdamW", "betas eps weight_decay amsgrad", "step exp_avg exp_avg_sq max_exp_avg_sq")
_MUON_ONLY = " ".join(_MUON_FIXED)
MUON_FORMAT = _Muon("torch's Muon", f"weight_decay momentum {_MUON_ONLY}", "momentum_buffer", dropped=_MUON_ONLY)


def added_by_adam(saved: Values, current: Values) -> set[str]:
    """The keys that torch's Adam gives each group that it loads, if one of our saved groups has them."""
    has_been_there = "stepforge_format" in saved and saved.keys() - current.keys() >= _BACK_ENDS
    return _BACK_ENDS if has_been_there else set()


def completed_adam(saved: Values, states: Sequence[Values], current: Values) -> dict[str, Any]:
    """The saved group with the keys that an early torch did not have. `current` is our optimizer's group.

    Many optimizers began as copies of an early torch's Adam, and have its keys among their own. Those are refused.
    """
    if not saved.keys() >= _BACK_ENDS:
        trainers_keys = {key for key in current if not (isinstance(key, str) and is_argument(key))}
        unknown = saved.keys() - {"lr", *ADAM_FORMAT.group_keys.split(), *_OWN_KEYS, *FROM_SCHEDULERS, *trainers_keys}
        unknown |= {key for state in states for key in state} - set(ADAM_FORMAT.state_keys.split())
        if unknown:
            raise StateError(f"The checkpoint has {min(unknown, key=str)!r}, so it is not from {ADAM_FORMAT.name}.")
    return {"maximize": False, **saved}


def without_own_keys(saved: Values, current: Values, *, decoupled: bool) -> dict[str, Any]:
    """The saved group without the keys that only torch has. Raises if one of them changes the result."""
    if saved.get("weight_decay") and saved.get("decoupled_weight_decay", decoupled) != decoupled:
        kind, fitting = ("coupled", "Adam") if decoupled else ("decoupled", "AdamW")
        raise ConfigError(f"its decay is {kind}, and this optimizer's is not. stepforge.{fitting} continues it.")
    for switch in ("amsgrad", "maximize"):
        if saved.get(switch) and switch not in current:
            raise ConfigError(f"it uses {switch}, which this optimizer does not have.")
    return {key: value for key, value in saved.items() if key in current or key not in _OWN_KEYS}
