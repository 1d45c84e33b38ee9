"""The Adafactor of transformers."""

from collections.abc import Sequence
from typing import Any

from stepforge.interop.checkpoint_format import LINE_KEYS, CheckpointFormat, Export, Shape, Values, picked, with_lines
from stepforge.interop.library_class import LibraryClass, taking

_SETTINGS = "eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step warmup_init"
ADAFACTOR = LibraryClass(
    **taking("ADAFACTOR", _SETTINGS, eps=("eps", "eps2")),
    defaults={"scale_parameter": True, "relative_step": True},
    state_type="fp32",
    library="transformers",
    positions=_SETTINGS,
)
CLASSES = {"Adafactor": ADAFACTOR}


class _Adafactor(CheckpointFormat):
    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        eps, eps2 = group["eps"]
        if group["lr"] is None:
            del group["lr"]
        return {**group, "eps": eps, "eps2": eps2, "beta1": group["beta1"] or 0.0}

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        slots = picked(state, "step exp_avg" if group["beta1"] else "step")
        if len(shape) < 2:
            return slots | picked(state, "exp_avg_sq")
        return slots | {ours: state[LINE_KEYS[ours]] for ours in ("square_rows", "square_columns")}

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        group = export.group
        return {**picked(group, _SETTINGS), "eps": (group["eps"], group["eps2"]), "beta1": group["beta1"] or None}

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any]:
        return with_lines(values)


FORMAT = _Adafactor("transformers' Adafactor", _SETTINGS, "step exp_avg exp_avg_sq exp_avg_sq_row exp_avg_sq_col RMS")
