"""schedulefree. It counts steps and sums the average's weights by group, where we do so by tensor."""

from collections.abc import Sequence
from typing import Any

from stepforge.interop.checkpoint_format import CheckpointFormat, Export, Shape, Values, picked, present
from stepforge.interop.library_class import LibraryClass

_FOREACH: dict[str, Any] = {"back_ends": ("foreach",), "positions": "foreach", "state_type": "weights"}
ADAMW = LibraryClass("SCHEDULE_FREE_ADAMW", defaults={"weight_decay": 0.0}, **_FOREACH)
SGD = LibraryClass("SCHEDULE_FREE_SGD", defaults={"weight_decay": 0.0}, **_FOREACH)
RADAM = LibraryClass(
    "SCHEDULE_FREE_RADAM", back_ends=("foreach",), positions="foreach silent_sgd_phase", state_type="weights"
)
CLASSES = {"AdamWScheduleFree": ADAMW, "SGDScheduleFree": SGD, "RAdamScheduleFree": RADAM}


def average_slots(state: Values, group: Values, beta: float, peak: float, total: float) -> dict[str, Any]:
    """Our slots for the average of one tensor's weights."""
    import torch

    slots = {"z": state["z"], "blend_beta": float(beta), "peak_rate": peak, "total_weight": total}
    # In eval mode they keep no copy of the training weights, which train() then works out from the model's.
    return (
        slots if group["train_mode"] else {**slots, "training_weights": torch.ones((), dtype=torch.bool, device="cpu")}
    )


def furthest_of(scalars: Sequence[Values]) -> Values:
    """The state of the tensor that has taken the most steps, which stands for its group."""
    return max(scalars, key=lambda each: each["step"], default={})


class _ScheduleFree(CheckpointFormat):
    counts_by_group = True

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        steps, peak = group["k"], max(float(group["lr_max"]), 0.0)
        newest = max(steps, 1) ** group["r"] * peak ** group["weight_lr_power"]
        total = float(group["weight_sum"]) / newest if newest else 0.0
        beta = group["betas"][0] if "betas" in group else group["momentum"]
        return {**picked(state, self.state_keys), "step": steps, **average_slots(state, group, beta, peak, total)}

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        group, furthest = export.group, furthest_of(scalars)
        steps, peak = furthest.get("step", 0), furthest.get("peak_rate", 0.0)
        total = furthest.get("total_weight", 0.0) * max(steps, 1) ** group["r"] * peak ** group["weight_lr_power"]
        own = present(group, f"betas eps momentum warmup_steps silent_sgd_phase {_AVERAGED}")
        progress = {"k": steps, "lr_max": peak, "scheduled_lr": peak, "weight_sum": total}
        return {**own, **progress, "foreach": export.arguments["foreach"]}


_AVERAGED = "weight_decay r weight_lr_power train_mode k weight_sum lr_max"
_PROGRESS = "k weight_sum lr_max scheduled_lr foreach"
SGD_FORMAT = _ScheduleFree("schedulefree's SGD", f"momentum warmup_steps {_AVERAGED}", "z", dropped=_PROGRESS)
ADAMW_FORMAT = _ScheduleFree(
    "schedulefree's AdamW", f"betas eps warmup_steps {_AVERAGED}", "z exp_avg_sq", dropped=_PROGRESS
)
RADAM_FORMAT = _ScheduleFree(
    "schedulefree's RAdam", f"betas eps silent_sgd_phase {_AVERAGED}", "z exp_avg_sq", dropped=_PROGRESS
)
