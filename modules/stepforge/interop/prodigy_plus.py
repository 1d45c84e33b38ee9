"""prodigy-plus-schedule-free. Like schedulefree, it counts steps by group."""

import math
from collections.abc import Sequence
from typing import Any

from stepforge.errors import StateError
from stepforge.interop.checkpoint_format import CheckpointFormat, Export, Shape, Values, picked, present
from stepforge.interop.schedulefree import average_slots, furthest_of
from stepforge.notices import warn

_VERSION = (2, 0, 0)
_SPEED = "exp_avg_x0_dot max_x0_minus_l1_norm max_x0_minus_l2_norm"
_LEAST_FACTORED = 32


def factored_dims(shape: Shape) -> tuple[int, int] | None:
    """The two largest dimensions, along which the library factors. Of two equal ones, the later counts as larger."""
    if len(shape) < 2 or max(shape) < _LEAST_FACTORED:
        return None
    largest, following, *_ = sorted(range(len(shape)), key=lambda dim: (shape[dim], dim), reverse=True)
    return largest, following


def mean_keys(dims: tuple[int, int]) -> list[str]:
    """Our state keys for the means along `dims`. Two dimensions after the second need two names."""
    names = (
        ("first", "second")[dim] if dim < 2 else later for dim, later in zip(dims, ("largest", "next"), strict=True)
    )
    return [f"means_along_{name}" for name in names]


class _ProdigyPlus(CheckpointFormat):
    counts_by_group = True

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        if tuple(group["optimiser_version"]) != _VERSION:
            raise StateError(f"The checkpoint has prodigy-plus's layout {group['optimiser_version']}, and not 2.0.0.")
        if not group["use_schedulefree"] and (group["use_adopt"] or group["use_cautious"]):
            warn(
                "Without use_schedulefree, prodigy-plus's use_adopt and use_cautious make its steps far too small. "
                "From here on they act as in their papers."
            )
        return group

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        slots = {"step": group["k"] - 1, **self._divisor(state, group, shape)}
        if not 0 < group["prodigy_steps"] <= group["k"]:
            slots |= picked(state, "p0" if group["use_speed"] else "p0 s")
            slots |= {name: state[name] for name in _SPEED.split() if name in state}
        if not group["use_schedulefree"]:
            return {**slots, "exp_avg": state["exp_avg"] / (group["d"] if group["use_adopt"] else 1)}
        total = float(group.get("weight_sum", 0))  # of squared rates, so its root can stand for the highest
        return slots | average_slots(state, group, group["betas"][0], math.sqrt(total), float(total > 0))

    @staticmethod
    def _divisor(state: Values, group: Values, shape: Shape) -> dict[str, Any]:
        if group["use_focus"]:
            return {"mean_weights": state["exp_avg_sq"]}
        if not group["factored"] or (dims := factored_dims(shape)) is None:
            return picked(state, "exp_avg_sq")
        slots = {}
        for ours, dim, key in zip(mean_keys(dims), dims, ("row", "col"), strict=True):
            means = state[f"exp_avg_sq_{key}"]
            if tuple(means.shape) != (*shape[:dim], 1, *shape[dim + 1 :]):
                raise StateError(f"its 'exp_avg_sq_{key}' was saved for another shape")
            slots[ours] = means.flatten()
        return slots

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        import torch

        group, furthest = export.group, furthest_of(scalars)
        total = furthest.get("total_weight", 0.0) * furthest.get("peak_rate", 0.0) ** 2
        return {
            **present(group, f"{self.group_keys} {self.optional_keys} fused_back_pass"),
            # Its constructor switches these off, which a resumed group does not go through.
            "use_stableadamw": group["use_stableadamw"] and group["eps"] is not None,
            "use_grams": group["use_grams"] and not group["use_cautious"],
            "factored": group["factored"] and not group["use_focus"],
            **{key: torch.zeros((), device="cpu") for key in ("running_d_numerator", "running_d_denom")},
            **dict.fromkeys(("weight_sum", "running_weight_sum"), total),
            "optimiser_version": _VERSION,
        }

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any]:
        group = export.group
        state = present(values, f"z exp_avg exp_avg_sq s p0 {_SPEED}")
        if "exp_avg" in state and group["use_adopt"]:
            state["exp_avg"] = state["exp_avg"] * group["d"]
        if group["use_focus"]:
            state["exp_avg_sq"] = values["mean_weights"]
        elif group["factored"] and (dims := factored_dims(shape)):
            for ours, dim, key in zip(mean_keys(dims), dims, ("row", "col"), strict=True):
                state[f"exp_avg_sq_{key}"] = values[ours].reshape(*shape[:dim], 1, *shape[dim + 1 :])
            state["exp_avg_sq_metadata"] = dims
        return state


FORMAT = _ProdigyPlus(
    "prodigy-plus",
    """optimiser_version betas beta3 eps weight_decay weight_decay_by_lr d0 d_coef d_limiter prodigy_steps
    schedulefree_c split_groups split_groups_mean factored factored_fp32 use_bias_correction use_stableadamw
    use_schedulefree use_speed use_cautious use_grams use_adopt use_orthograd use_focus stochastic_rounding
    train_mode k d d_prev d_numerator d_denom prev_d_numerator max_d_numerator""",
    f"z exp_avg exp_avg_sq exp_avg_sq_row exp_avg_sq_col exp_avg_sq_metadata p0 s {_SPEED}",
    "shared_d effective_lr",
    "optimiser_version fused_back_pass running_d_numerator running_d_denom running_weight_sum weight_sum",
)
