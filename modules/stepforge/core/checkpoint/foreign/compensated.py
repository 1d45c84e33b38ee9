"""SimpleTuner's adamw_bf16 and optimi's Lion. Like `kahan_sum`, they keep what each 16-bit weight falls short by."""

from collections.abc import Sequence
from typing import Any

from stepforge.core.checkpoint.foreign.layout import Layout, Values, picked
from stepforge.errors import StateError
from stepforge.stages.slots import Shape

_COMPENSATION = "master_compensation"


class _AdamWBF16(Layout):
    """The decay that it still owes is under 0.5% of a weight, and starts at a random value, so it is left out."""

    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        return super().recognises(group, states) and any("accumulated_decay" in state for state in states)

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        return {**picked(state, "step exp_avg exp_avg_sq"), _COMPENSATION: state["shift"]}


class _OptimiLion(Layout):
    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        return super().recognises(group, states) and "eps" not in group

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        if group["decouple_lr"]:
            raise StateError("The checkpoint has decouple_lr on, and this Lion multiplies its decay by the rate.")
        return {**group, "betas": (group["beta1"], group["beta2"]), "kahan_sum": group["kahan_sum"] is not False}

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        short = state.get("kahan_comp")  # without Kahan summation, it is None or a single zero
        is_kept = short is not None and short.shape == shape
        return picked(state, "exp_avg") | ({_COMPENSATION: short} if is_kept else {})


SIMPLETUNER_BF16 = _AdamWBF16(
    "SimpleTuner's AdamWBF16", "betas eps weight_decay", "step exp_avg exp_avg_sq shift accumulated_decay"
)
OPTIMI_LION = _OptimiLion(
    "optimi's Lion",
    "beta1 beta2 weight_decay decouple_lr kahan_sum",
    "exp_avg kahan_comp",
    dropped="beta1 beta2 decouple_lr max_lr foreach triton gradient_release setup",
)
