"""OneTrainer's own two builds of CAME."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.core.checkpoint.foreign.layout import Layout, Values
from stepforge.stages.factored import RESIDUAL_COLUMNS, RESIDUAL_ROWS, NormaliseByLines
from stepforge.stages.slots import Shape

# Our slots under their names there. The first two are those of transformers' Adafactor too.
LINE_KEYS = {
    NormaliseByLines.rows.name: "exp_avg_sq_row",
    NormaliseByLines.columns.name: "exp_avg_sq_col",
    RESIDUAL_ROWS.name: "exp_avg_res_row",
    RESIDUAL_COLUMNS.name: "exp_avg_res_col",
}


def _dense(saved: Any) -> Tensor:
    """The 8-bit build keeps runs of rows, each as even steps up from its least value."""
    if isinstance(saved, Tensor):
        return saved
    return torch.cat([run["value"].float() * run["scale"].float() + run["min"].float() for run in saved])


class _Came(Layout):
    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        return super().recognises(group, states) and isinstance(group["eps"], list | tuple)

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        (*betas, beta3), (eps, eps2) = group["betas"], group["eps"]
        if "use_cautious" in group:
            group["cautious_mask"] = group.pop("use_cautious")
        numbers = {"betas": tuple(betas), "beta3": beta3, "eps": eps, "eps2": eps2}
        return {**group, **numbers, "factor_matrices_only": "quant_block_size" in group}

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        slots = {"step": state["step"], "exp_avg": _dense(state["exp_avg"])}
        is_plain = "quant_block_size" not in group or math.prod(shape[2:]) == 1
        if len(shape) < 2 or not is_plain:
            return {**slots, "exp_avg_sq": state["exp_avg_sq"]}
        return slots | {ours: state[theirs] for ours, theirs in LINE_KEYS.items()}


ONETRAINER_CAME = _Came(
    "OneTrainer's CAME",
    "betas eps clip_threshold weight_decay",
    f"step RMS exp_avg exp_avg_sq {' '.join(LINE_KEYS.values())}",
    "stochastic_rounding use_cautious",
    "min_8bit_size quant_block_size",
)
