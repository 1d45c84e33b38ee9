"""The libraries whose state is ours under other names: lion-pytorch, prodigyopt, transformers and two Muons."""

from collections.abc import Sequence
from typing import Any

from stepforge.core.checkpoint.foreign.layout import Layout, Values, picked
from stepforge.errors import StateError
from stepforge.stages.factored import NormaliseByLines
from stepforge.stages.slots import Shape

_MUON_AS_OURS = {"nesterov": True, "ns_coefficients": (3.4445, -4.775, 2.0315), "eps": 1e-7, "ns_steps": 5}


class _Lion(Layout):
    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        return super().recognises(group, states) and "eps" not in group


class _Prodigy(Layout):
    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return {"slice_p": 1, **group}  # 1.0 has no such setting

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        needed = picked(state, f"step s p0 exp_avg_sq {'exp_avg' if group['betas'][0] else ''}")
        return {**needed, **{name: state[name].flatten() for name in ("s", "p0") if state[name].dim()}}


class _Adafactor(Layout):
    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        eps, eps2 = group["eps"]
        if group["lr"] is None:
            del group["lr"]
        return {**group, "eps": eps, "eps2": eps2, "beta1": group["beta1"] or 0.0}

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        slots = picked(state, "step exp_avg" if group["beta1"] else "step")
        if len(shape) < 2:
            return slots | picked(state, "exp_avg_sq")
        rows, columns = NormaliseByLines.rows.name, NormaliseByLines.columns.name
        return {**slots, rows: state["exp_avg_sq_row"], columns: state["exp_avg_sq_col"]}


class _Muon(Layout):
    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        group["ns_coefficients"] = tuple(group["ns_coefficients"])
        for name, value in {**_MUON_AS_OURS, "adjust_lr_fn": "original"}.items():
            if group[name] not in (None, value):
                raise StateError(f"The checkpoint has {name}={group[name]!r}, and this Muon runs as with {value!r}.")
        return {**group, "use_muon": True}


class _JordanMuon(Layout):
    """A group is either Muon's, with a momentum, or AdamW's."""

    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        own = {"momentum"} if group.get("use_muon") else {"betas", "eps"}
        return super().recognises(group, states) and own <= group.keys()

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        for name in () if group["use_muon"] else ("betas", "eps", "weight_decay"):
            group[f"adam_{name}"] = group.pop(name)
        return group

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        return picked(state, "momentum_buffer" if group["use_muon"] else "step exp_avg exp_avg_sq")


LION_PYTORCH = _Lion("lion-pytorch's Lion", "betas weight_decay", "exp_avg")
PRODIGYOPT = _Prodigy(
    "prodigyopt's Prodigy",
    "betas beta3 eps weight_decay d d0 d_max d_numerator d_coef k growth_rate use_bias_correction decouple "
    "safeguard_warmup fsdp_in_use",
    "step s p0 exp_avg exp_avg_sq",
    "slice_p",
    "d_denom d_hat",
)
TRANSFORMERS_ADAFACTOR = _Adafactor(
    "transformers' Adafactor",
    "eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step warmup_init",
    "step exp_avg exp_avg_sq exp_avg_sq_row exp_avg_sq_col RMS",
)
JORDAN_MUON = _JordanMuon(
    "muon-optimizer's Muon",
    "use_muon weight_decay",
    "momentum_buffer step exp_avg exp_avg_sq",
    "momentum betas eps optim_type",
)
_MUON_ONLY = f"{' '.join(_MUON_AS_OURS)} adjust_lr_fn"
TORCH_MUON = _Muon("torch's Muon", f"weight_decay momentum {_MUON_ONLY}", "momentum_buffer", dropped=_MUON_ONLY)
