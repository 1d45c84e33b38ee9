"""optimi, whose Kahan summation keeps the same remainders as `kahan_sum` does."""

from collections.abc import Sequence
from typing import Any

from stepforge.errors import StateError
from stepforge.interop.checkpoint_format import CheckpointFormat, Export, Shape, Values, momentum_or_zeros, picked
from stepforge.interop.library_class import LibraryClass, taking


def _class(entry: str, same: str, defaults: dict[str, Any], **usual: Any) -> LibraryClass:
    """Describe one of its classes. There a `kahan_sum` of None means on for 16-bit weights, as True does here."""
    return LibraryClass(
        **taking(entry, f"{same} weight_decay kahan_sum"),
        defaults={**defaults, "kahan_sum": True},
        usual={"decouple_lr": False, "max_lr": None, "gradient_release": False, **usual},
        values={"kahan_sum": {True: True, None: True, False: False}},
    )


_ADAM = {"beta2": 0.99, "eps": 1e-6}
CLASSES = {
    "Adam": _class("ADAM", "betas eps", _ADAM, decouple_wd=False),
    "AdamW": _class("ADAMW", "betas eps", _ADAM),
    "Lion": _class("LION", "betas", {}),
}


class _Lion(CheckpointFormat):
    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        return super().recognises(group, states) and "eps" not in group

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        if group["decouple_lr"]:
            raise StateError("The checkpoint has decouple_lr on, and this Lion multiplies its decay by the rate.")
        return {**group, "betas": (group["beta1"], group["beta2"]), "kahan_sum": group["kahan_sum"] is not False}

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        short = state.get("kahan_comp")  # without Kahan summation, it is None or a single zero
        is_kept = short is not None and short.shape == shape
        return picked(state, "exp_avg") | ({"master_compensation": short} if is_kept else {})

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        group = export.group
        own = {**dict(zip(("beta1", "beta2"), group["betas"], strict=True)), **picked(group, "weight_decay")}
        unused = {"decouple_lr": False, "max_lr": None, "gradient_release": False, "setup": False}
        return {**own, **unused, **picked(export.arguments, "foreach triton"), "kahan_sum": _compensates(group)}

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any]:
        """Without a "kahan_comp", it would start the tensor afresh. Its Triton kernels want one of a single zero."""
        import torch

        size = shape if export.group["master_weights"] else (1,)
        short = values.get("master_compensation", torch.zeros(size, device="cpu"))
        return {**momentum_or_zeros(values, shape), "kahan_comp": short}


def _compensates(group: Values) -> bool:
    return bool(group["kahan_sum"] or group["master_weights"])


LION_FORMAT = _Lion(
    "optimi's Lion",
    "beta1 beta2 weight_decay decouple_lr kahan_sum",
    "exp_avg kahan_comp",
    dropped="beta1 beta2 decouple_lr max_lr foreach triton gradient_release setup",
)
