"""Reads checkpoints that adv_optm 1.0 to 2.2.3 or torch's Adam and AdamW wrote."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepforge.core.checkpoint.foreign.layout import FROM_SCHEDULERS
from stepforge.engine.recipe import Recipe
from stepforge.engine.state_keys import own_keys
from stepforge.errors import ConfigError, StateError
from stepforge.notices import warn
from stepforge.options.arguments import is_argument
from stepforge.stages.maths import matrix_shape
from stepforge.storage.addressing import pack_signs
from stepforge.storage.formats import near_square

TORCH_ADAM = "torch's Adam or AdamW"

# They name no algorithm, but each class has keys that every release puts in a group. The first match holds.
_FINGERPRINTS = (
    ("vector_reshape ns_steps adam_betas beta1", "Muon_adv"),
    ("vector_reshape ns_steps adam_betas betas", "AdaMuon_adv"),
    ("vector_reshape d0 slice_p alpha_grad", "Prodigy_adv"),
    ("vector_reshape d0 slice_p clip_threshold", "Lion_Prodigy_adv"),
    ("vector_reshape alpha_grad beta1_warmup", "Simplified_AdEMAMix"),
    ("vector_reshape alpha_grad momentum kappa_p", "SignSGD_adv"),
    ("vector_reshape alpha_grad beta3_ema", "Adopt_adv"),
    ("vector_reshape use_bias_correction beta3_ema", "AdamW_adv"),
    ("vector_reshape betas clip_threshold orthogonal_gradient", "Lion_adv"),
    ("betas eps weight_decay amsgrad", TORCH_ADAM),
)
_TORCH_BACK_ENDS = {"foreach", "capturable", "differentiable", "fused"}  # all there since torch 2.0
_TORCH_ONLY = {*_TORCH_BACK_ENDS, "amsgrad", "maximize", "decoupled_weight_decay"}
# A release of adv_optm that did not have one of these yet ran as with this value.
_NOT_YET = {
    "cautious_wd": False,
    "kourkoutas_beta": False,
    "d_limiter": False,
    "prodigy_steps": 0,
    "kappa_p": 1.0,
    "auto_kappa_p": False,
    "auto_projection": False,
    "approx_mars": False,
    "spectral_normalization": False,
}

# Our slot: their factors' infix, and their key for the signs.
FACTORED = {
    "exp_avg": ("m", "sign"),
    "exp_avg_slow": ("m_slow", "sign_slow"),
    "exp_avg_sq": ("v", None),
    "momentum_buffer": ("mbuf", "sign_buf"),
    "second_momentum_buffer": ("vbuf", None),
}
OLD_DEFAULT_BOUND = 1e-4


def algorithm_of(group: Mapping[str, Any]) -> str | None:
    if "state_precision" in group or "centered_wd" in group:
        return "a release of adv_optm after 2.2.3"
    return next((name for keys, name in _FINGERPRINTS if {*keys.split()} <= group.keys()), None)


def completed(saved: dict[str, Any], states: Mapping[Any, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """The group with the settings that an older release left out, where the run is known to have had them."""
    algorithm = None if "stepforge_format" in saved else algorithm_of(saved)
    if algorithm is None:
        return saved
    held = [state for state in map(states.get, saved["params"]) if isinstance(state, Mapping)]
    if algorithm == TORCH_ADAM:
        _refuse_lookalike(saved, held, current)
        return {"maximize": False, **saved}
    if ("n_layers" if "ns_steps" in saved else "nnmf_factor") in saved:  # the layout of 2.2.3
        return saved
    saved = {name: value for name, value in _NOT_YET.items() if name in current} | saved
    if factored := [state["factored"] for state in held if "factored" in state]:
        saved.setdefault("nnmf_factor", any(factored))
    warm_up = saved.pop("t_alpha", None) or 0
    if any({"exp_avg_slow", "mu_m_slow_nmf"} & state.keys() and state.get("step", 0) < warm_up for state in held):
        warn(f"The checkpoint is within alpha's warm-up (t_alpha={warm_up}). As in adv_optm 2.2.3, that ends now.")
    if algorithm == "Simplified_AdEMAMix" or ("ns_steps" not in saved and current.get("Simplified_AdEMAMix")):
        warn(
            "This run began in adv_optm 1.x. Since 2.2.3, Simplified AdEMAMix divides the rate by about "
            "alpha_grad + 1 / (1 - beta1). If the rate was tuned before that, raise it by as much."
        )
    return saved


def _refuse_lookalike(saved: Mapping[str, Any], held: list[Mapping[str, Any]], current: Mapping[str, Any]) -> None:
    """Many optimizers began as copies of an early torch's Adam, and have its keys among their own."""
    if saved.keys() >= _TORCH_BACK_ENDS:
        return
    host_keys = {key for key in current if not (isinstance(key, str) and is_argument(key))}
    foreign = saved.keys() - {"lr", "betas", "eps", "weight_decay", *_TORCH_ONLY, *FROM_SCHEDULERS, *host_keys}
    foreign |= {key for state in held for key in state} - {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
    if foreign:
        raise StateError(f"The checkpoint has {min(foreign, key=str)!r}, so it is not from {TORCH_ADAM}.")


def translate_group(saved: Mapping[str, Any], current: Mapping[str, Any], *, decoupled: bool) -> dict[str, Any]:
    if saved.get("weight_decay") and saved.get("decoupled_weight_decay", decoupled) != decoupled:
        kind, fitting = ("coupled", "Adam") if decoupled else ("decoupled", "AdamW")
        raise ConfigError(f"its decay is {kind}, and this optimizer's is not. stepforge.{fitting} continues it.")
    for switch in ("amsgrad", "maximize"):
        if saved.get(switch) and switch not in current:
            raise ConfigError(f"it uses {switch}, which this optimizer does not have.")
    group = {key: value for key, value in saved.items() if key in current or key not in _TORCH_ONLY}
    if group.get("cns_a_bound") == OLD_DEFAULT_BOUND:
        del group["cns_a_bound"]
    if group.get("use_muon") and "adam_kourkoutas_beta" in current:
        # It switched this off in Muon groups, whose vectors now go to AdamW.
        group["adam_kourkoutas_beta"] = current["adam_kourkoutas_beta"]
    return group


def translate_state(saved: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    state = {key: value for key, value in saved.items() if key not in ("factored", "effective_shape", "is_muon")}
    count = math.prod(recipe.shape)
    if {"momentum_buffer", "mu_mbuf_nmf"} & saved.keys():
        if "is_muon" not in saved:
            raise StateError("it is from one of adv_optm's first Muons, which summed their momentum")
        if len(recipe.shape) < 2 and not saved.get("factored"):
            raise StateError("adv_optm 1.x trained this vector with SGD, and here it would start afresh with AdamW")
    if saved.get("factored"):
        if tuple(saved.get("effective_shape", ())) != near_square(count):
            raise StateError(f"it was saved for {math.prod(saved.get('effective_shape', (0,)))} elements")
        _translate_factors(state, near_square(count))
        # These followed the near-square reshape. A row's average starts at their mean, and the vector afresh.
        if isinstance(state.get("normuon_v"), Tensor):
            state["normuon_v"] = state["normuon_v"].float().mean().repeat(matrix_shape(recipe.shape)[0])
        state.pop("spectral_v", None)
    if "kourkoutas_r_ema" in state:  # the last norm was not saved, and the usual one is the best guess
        state["kourkoutas_norm"] = state["kourkoutas_r_ema"]
        state["kourkoutas_steps"] = state.get("step", 0)
    if "step" in state and recipe.formats and own_keys().intersection(state) == {"step"}:
        raise StateError("it has a step count, but no averages")
    if "exp_avg_sq" in recipe.stored and "exp_avg" in state and "exp_avg_sq" not in state:
        raise StateError("its 'exp_avg_sq' is missing")
    if "exp_avg_sq" in state and "step" not in state:
        raise StateError("its step count is missing")
    return state


def with_whole_start(state: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Every other Prodigy keeps weights that began at zero as one number."""
    if not (isinstance(state.get("p0"), Tensor) and state["p0"].dim() == 0):
        return state
    return {**state, "p0": state["p0"].repeat(-(-math.prod(recipe.shape) // recipe.storage.stride))}


def _translate_factors(state: dict[str, Any], matrix: tuple[int, int]) -> None:
    rows, columns = matrix
    for name, (infix, sign_key) in FACTORED.items():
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
