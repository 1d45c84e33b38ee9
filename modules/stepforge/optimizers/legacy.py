"""Reads checkpoints that adv_optm 2.2.3 or torch's Adam and AdamW wrote."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.recipe import Recipe
from stepforge.engine.state import OWN_KEYS
from stepforge.errors import ConfigError, StateError
from stepforge.rules.stage import matrix_shape
from stepforge.storage.addressing import pack_signs
from stepforge.storage.formats import near_square

TORCH_ADAM = "torch's Adam or AdamW"

# They name no algorithm, but each class puts its own set of keys in a group. The first match holds.
_FINGERPRINTS = (
    ({"ns_steps", "nnmf_factor", "beta1"}, "Muon_adv"),
    ({"ns_steps", "nnmf_factor"}, "AdaMuon_adv"),
    ({"d0", "nnmf_factor", "kappa_p"}, "Lion_Prodigy_adv"),
    ({"d0", "nnmf_factor"}, "Prodigy_adv"),
    ({"beta1_warmup", "nnmf_factor"}, "Simplified_AdEMAMix"),
    ({"momentum", "kappa_p"}, "SignSGD_adv"),
    ({"kappa_p"}, "Lion_adv"),
    ({"alpha_grad", "nnmf_factor"}, "Adopt_adv"),
    ({"use_bias_correction", "nnmf_factor"}, "AdamW_adv"),
    ({"amsgrad", "betas", "maximize"}, TORCH_ADAM),
)

# Our slot: their factors' infix, and their key for the signs.
_FACTORED = {
    "exp_avg": ("m", "sign"),
    "exp_avg_slow": ("m_slow", "sign_slow"),
    "exp_avg_sq": ("v", None),
    "momentum_buffer": ("mbuf", "sign_buf"),
    "second_momentum_buffer": ("vbuf", None),
}
_OLD_DEFAULT_BOUND = 1e-4


def algorithm_of(group: Mapping[str, Any]) -> str | None:
    if "state_precision" in group or "centered_wd" in group:
        return "a release of adv_optm after 2.2.3"
    return next((name for keys, name in _FINGERPRINTS if keys <= group.keys()), None)


def translate_group(saved: Mapping[str, Any], current: Mapping[str, Any], *, decoupled: bool) -> dict[str, Any]:
    if saved.get("weight_decay") and saved.get("decoupled_weight_decay", decoupled) != decoupled:
        raise ConfigError(f"its decay is {'coupled' if decoupled else 'decoupled'}, and this optimizer's is not.")
    for switch in ("amsgrad", "maximize"):
        if saved.get(switch) and switch not in current:
            raise ConfigError(f"it uses {switch}, which this optimizer does not have.")
    torch_only = ("amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay")
    group = {key: value for key, value in saved.items() if key in current or key not in torch_only}
    if group.get("cns_a_bound") == _OLD_DEFAULT_BOUND:
        del group["cns_a_bound"]
    if group.get("use_muon"):  # it switched this off in Muon groups, whose vectors now go to AdamW
        group["adam_kourkoutas_beta"] = current["adam_kourkoutas_beta"]
    return group


def translate_state(saved: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    state = {key: value for key, value in saved.items() if key not in ("factored", "effective_shape", "is_muon")}
    count = math.prod(recipe.shape)
    if saved.get("factored"):
        if tuple(saved.get("effective_shape", ())) != near_square(count):
            raise StateError(f"it was saved for {math.prod(saved.get('effective_shape', (0,)))} elements")
        _translate_factors(state, near_square(count))
        # These followed the near-square reshape. A row's average starts at their mean, and the vector afresh.
        if isinstance(state.get("normuon_v"), Tensor):
            state["normuon_v"] = state["normuon_v"].float().mean().repeat(matrix_shape(recipe.shape)[0])
        state.pop("spectral_v", None)
    if isinstance(state.get("p0"), Tensor) and state["p0"].dim() == 0:  # stands for all zeros
        state["p0"] = state["p0"].repeat(-(-count // recipe.storage.stride))
    if "kourkoutas_r_ema" in state:  # the last norm was not saved, and the usual one is the best guess
        state["kourkoutas_norm"] = state["kourkoutas_r_ema"]
        state["kourkoutas_steps"] = state.get("step", 0)
    if "step" in state and recipe.formats and OWN_KEYS.intersection(state) == {"step"}:
        raise StateError("it has a step count, but no averages")
    if "exp_avg_sq" in recipe.stored and "exp_avg" in state and "exp_avg_sq" not in state:
        raise StateError("its 'exp_avg_sq' is missing")
    return state


def _translate_factors(state: dict[str, Any], matrix: tuple[int, int]) -> None:
    rows, columns = matrix
    for name, (infix, sign_key) in _FACTORED.items():
        if f"mu_{infix}_nmf" not in state:
            continue
        state[f"{name}_row"] = state.pop(f"mu_{infix}_nmf")
        state[f"{name}_col"] = state.pop(f"mv_{infix}_nmf", None)
        if sign_key is not None:
            packed = state.pop(sign_key, None)
            if not isinstance(packed, Tensor) or packed.shape != (rows, -(-columns // 8)):
                raise StateError(f"its {sign_key!r} is missing or has the wrong shape")
            # Theirs are packed along rows, lowest bit first.
            shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
            bits = (packed.to(torch.uint8)[:, :, None] >> shifts) & 1
            state[f"{name}_sign"] = pack_signs(bits.view(1, rows, -1)[:, :, :columns].float())[0]
