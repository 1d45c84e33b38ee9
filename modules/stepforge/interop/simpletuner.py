"""The optimizer classes that SimpleTuner has written itself (commit bc8e6ab)."""

from collections.abc import Sequence
from typing import Any

from stepforge.interop.checkpoint_format import CheckpointFormat, Export, Shape, Values, momentum_or_zeros, picked
from stepforge.interop.library_class import LibraryClass, taking

ADAMW_BF16 = LibraryClass(
    **taking("ADAMW_BF16", "betas eps weight_decay"),
    defaults={"stochastic_rounding": True, "kahan_sum": True},
    remark="It is not AdamW: it keeps only beta1 (1 - beta1) of its momentum, and takes larger steps.",
)
SOAP = LibraryClass(
    **taking(
        "SOAP",
        "betas shampoo_beta eps weight_decay precondition_frequency merge_dims precondition_1d",
        correct_bias="use_bias_correction",
        max_precond_dim="max_precondition_dim",
        normalize_grads="normalize_gradient",
    ),
    usual={"data_format": "channels_first"},
    values={"shampoo_beta": {-1.0: None}},
)


class _AdamWBF16(CheckpointFormat):
    """Its `accumulated_decay` is not read, since that is under 0.5% of a weight and starts at a random value."""

    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        return super().recognises(group, states) and any("accumulated_decay" in state for state in states)

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        return {**picked(state, "step exp_avg exp_avg_sq"), "master_compensation": state["shift"]}

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any]:
        import torch

        shift = values.get("master_compensation", torch.zeros(shape, dtype=torch.bfloat16, device="cpu"))
        averages = {**momentum_or_zeros(values, shape), **picked(values, "exp_avg_sq")}
        return {"step": float(values["step"]), **averages, "shift": shift, "accumulated_decay": 0.0}


ADAMW_BF16_FORMAT = _AdamWBF16(
    "SimpleTuner's AdamWBF16", "betas eps weight_decay", "step exp_avg exp_avg_sq shift accumulated_decay"
)
