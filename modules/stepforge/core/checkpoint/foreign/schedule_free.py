"""schedulefree and prodigy-plus. They count steps and sum the average's weights by group, and we do so by tensor."""

import math
from typing import Any

import torch

from stepforge.core.averages import SET_ASIDE, TRAIN_MODE
from stepforge.core.checkpoint.foreign.layout import Layout, Values, picked
from stepforge.errors import StateError
from stepforge.notices import warn
from stepforge.stages.distance import LONGEST_L1, LONGEST_L2, USUAL_PROGRESS
from stepforge.stages.scaled_moments import MEAN_WEIGHTS, factored_dims, mean_slots
from stepforge.stages.schedule_free import BLEND, ITERATE, PEAK_RATE, TOTAL_WEIGHT
from stepforge.stages.slots import Shape

PLUS_VERSION = (2, 0, 0)
_SPEED = " ".join(slot.name for slot in (USUAL_PROGRESS, LONGEST_L1, LONGEST_L2))


def _averaging(state: Values, group: Values, beta: float, peak: float, total: float) -> dict[str, Any]:
    slots = {ITERATE.name: state["z"], BLEND.name: float(beta), PEAK_RATE.name: peak, TOTAL_WEIGHT.name: total}
    # In eval mode they keep no copy of the training weights, which train() then works out from the model's.
    return slots if group[TRAIN_MODE] else {**slots, SET_ASIDE: torch.ones((), dtype=torch.bool, device="cpu")}


class _ScheduleFree(Layout):
    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        steps, peak = group["k"], max(float(group["lr_max"]), 0.0)
        newest = max(steps, 1) ** group["r"] * peak ** group["weight_lr_power"]
        total = float(group["weight_sum"]) / newest if newest else 0.0
        beta = group["betas"][0] if "betas" in group else group["momentum"]
        return {**picked(state, self.state_keys), "step": steps, **_averaging(state, group, beta, peak, total)}


class _ProdigyPlus(Layout):
    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        if tuple(group["optimiser_version"]) != PLUS_VERSION:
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
        return slots | _averaging(state, group, group["betas"][0], math.sqrt(total), float(total > 0))

    @staticmethod
    def _divisor(state: Values, group: Values, shape: Shape) -> dict[str, Any]:
        if group["use_focus"]:
            return {MEAN_WEIGHTS.name: state["exp_avg_sq"]}
        if not group["factored"] or (dims := factored_dims(shape)) is None:
            return picked(state, "exp_avg_sq")
        slots = {}
        for slot, dim, key in zip(mean_slots(dims, shape[2:]), dims, ("row", "col"), strict=True):
            means = state[f"exp_avg_sq_{key}"]
            if tuple(means.shape) != (*shape[:dim], 1, *shape[dim + 1 :]):
                raise StateError(f"its 'exp_avg_sq_{key}' was saved for another shape")
            slots[slot.name] = means.flatten()
        return slots


_AVERAGED = "weight_decay r weight_lr_power train_mode k weight_sum lr_max"
_PROGRESS = "k weight_sum lr_max scheduled_lr foreach"
FREE_SGD = _ScheduleFree("schedulefree's SGD", f"momentum warmup_steps {_AVERAGED}", "z", dropped=_PROGRESS)
FREE_ADAMW = _ScheduleFree(
    "schedulefree's AdamW", f"betas eps warmup_steps {_AVERAGED}", "z exp_avg_sq", dropped=_PROGRESS
)
FREE_RADAM = _ScheduleFree(
    "schedulefree's RAdam", f"betas eps silent_sgd_phase {_AVERAGED}", "z exp_avg_sq", dropped=_PROGRESS
)
PRODIGY_PLUS = _ProdigyPlus(
    "prodigy-plus",
    """optimiser_version betas beta3 eps weight_decay weight_decay_by_lr d0 d_coef d_limiter prodigy_steps
    schedulefree_c split_groups split_groups_mean factored factored_fp32 use_bias_correction use_stableadamw
    use_schedulefree use_speed use_cautious use_grams use_adopt use_orthograd use_focus stochastic_rounding
    train_mode k d d_prev d_numerator d_denom prev_d_numerator max_d_numerator""",
    f"z exp_avg exp_avg_sq exp_avg_sq_row exp_avg_sq_col exp_avg_sq_metadata p0 s {_SPEED}",
    "shared_d effective_lr",
    "optimiser_version fused_back_pass running_d_numerator running_d_denom running_weight_sum weight_sum",
)
