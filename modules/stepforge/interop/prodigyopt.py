"""prodigyopt."""

from collections.abc import Sequence
from typing import Any

from stepforge.interop.checkpoint_format import CheckpointFormat, Export, Shape, Values, picked
from stepforge.interop.library_class import LibraryClass, taking

_SETTINGS = """betas beta3 eps weight_decay decouple use_bias_correction safeguard_warmup d0 d_coef growth_rate
fsdp_in_use"""
CLASSES = {"Prodigy": LibraryClass(**taking("PRODIGY", f"{_SETTINGS} slice_p"), defaults={"slice_p": 1})}


class _Prodigy(CheckpointFormat):
    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return {"slice_p": 1, **group}  # 1.0 has no such setting

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        needed = picked(state, f"step s p0 exp_avg_sq {'exp_avg' if group['betas'][0] else ''}")
        return {**needed, **{name: state[name].flatten() for name in ("s", "p0") if state[name].dim()}}

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        return picked(export.group, f"{self.group_keys} {self.optional_keys}")


FORMAT = _Prodigy(
    "prodigyopt's Prodigy",
    f"{_SETTINGS} d d_max d_numerator k",
    "step s p0 exp_avg exp_avg_sq",
    "slice_p",
    "d_denom d_hat",
)
