"""Keller Jordan's muon-optimizer."""

from collections.abc import Sequence
from typing import Any

from stepforge.interop.checkpoint_format import (
    CheckpointFormat,
    Export,
    Shape,
    Values,
    momentum_or_zeros,
    picked,
    present,
)
from stepforge.interop.library_class import LibraryClass
from stepforge.options.auxiliary import AUXILIARY

_OF_ADAM = ("betas", "eps", "weight_decay")
MUON = LibraryClass(
    "MUON", call_names={"param_groups": "params"}, group_names={key: AUXILIARY + key for key in ("betas", "eps")}
)


class _Muon(CheckpointFormat):
    """A group is either Muon's, with a momentum, or AdamW's."""

    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        own = {"momentum"} if group.get("use_muon") else {"betas", "eps"}
        return super().recognises(group, states) and own <= group.keys()

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        for name in () if group["use_muon"] else _OF_ADAM:
            group[AUXILIARY + name] = group.pop(name)
        return group

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        return picked(state, "momentum_buffer" if group["use_muon"] else "step exp_avg exp_avg_sq")

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        if export.group["optim_type"] == "muon":
            return {"use_muon": True, **picked(export.group, "momentum weight_decay")}
        return {"use_muon": False, **{key: export.group[AUXILIARY + key] for key in _OF_ADAM}}

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any] | None:
        if export.group["optim_type"] == "muon":
            return present(values, "momentum_buffer") or None
        return {**picked(values, "step exp_avg_sq"), **momentum_or_zeros(values, shape)}


FORMAT = _Muon(
    "muon-optimizer's Muon",
    "use_muon weight_decay",
    "momentum_buffer step exp_avg exp_avg_sq",
    "momentum betas eps optim_type",
)
