"""OneTrainer's own two builds of CAME."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stepforge.interop.checkpoint_format import LINE_KEYS, CheckpointFormat, Export, Shape, Values, picked, with_lines

if TYPE_CHECKING:
    from torch import Tensor

from stepforge.interop import came_pytorch

CAME = replace(
    came_pytorch.CAME,
    arguments={**came_pytorch.CAME.arguments, "use_cautious": "cautious_mask"},
    back_ends=("min_8bit_size", "quant_block_size"),
)


def _dense(saved: Any) -> Tensor:
    """Decode a momentum. The 8-bit build stores runs of rows, each as bytes with the run's minimum and scale."""
    import torch

    if isinstance(saved, torch.Tensor):
        return saved
    return torch.cat([run["value"].float() * run["scale"].float() + run["min"].float() for run in saved])


def _coded(rows: Tensor) -> dict[str, Tensor]:
    """Encode one run of rows as the 8-bit build does."""
    import torch

    least, most = rows.aminmax()
    scale = (most - least) / 255
    return {"value": ((rows - least) / scale).nan_to_num_().round_().to(torch.uint8), "scale": scale, "min": least}


class _Came(CheckpointFormat):
    """Only the 8-bit build has `quant_block_size`, among its arguments and in its groups."""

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

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        group, own = export.group, picked(export.group, "clip_threshold weight_decay")
        own |= {"betas": (*group["betas"], group["beta3"]), "eps": (group["eps"], group["eps2"])}
        if "quant_block_size" not in export.arguments:
            return own
        sizes = picked(export.arguments, self.dropped)
        return {**own, **picked(group, "stochastic_rounding"), "use_cautious": False, **sizes}

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any]:
        state, sizes = with_lines(values), export.arguments
        if "quant_block_size" in sizes and "exp_avg_sq" not in state and math.prod(shape) > sizes["min_8bit_size"]:
            state["exp_avg"] = list(map(_coded, state["exp_avg"].float().split(sizes["quant_block_size"])))
        return state


CAME_FORMAT = _Came(
    "OneTrainer's CAME",
    "betas eps clip_threshold weight_decay",
    f"step RMS exp_avg exp_avg_sq {' '.join(LINE_KEYS.values())}",
    "stochastic_rounding use_cautious",
    "min_8bit_size quant_block_size",
)
