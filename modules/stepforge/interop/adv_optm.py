"""adv_optm. Checkpoints of its releases 1.0 to 2.2.3 are read, and those of 2.2.3 are written.

Our `*_adv` classes take its arguments by position, so their declarations are the list of its arguments and defaults.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stepforge.errors import StateError
from stepforge.interop.checkpoint_format import CheckpointFormat, Export, Shape, Values, present
from stepforge.notices import warn
from stepforge.options.defaults import EXECUTION_DEFAULTS

if TYPE_CHECKING:
    from torch import Tensor

# Our classes take these, and adv_optm 2.2.3's do not.
_NEWER = """state_precision factored_2nd fisher_wd centered_wd centered_wd_mode nesterov_coef normed_momentum snr_cond
geometric_wd stochastic_sign auto_projection adam_amsgrad adam_state_precision adam_factored_2nd adam_fisher_wd
adam_nesterov adam_nesterov_coef adam_spectral_normalization polar_express scaled_wd spectral_scaling k_gradual_warmup
adam_k_gradual_warmup"""

# Its checkpoints name no algorithm, but each class has keys that every release puts in a group. The first match holds.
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
)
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

# For each of our averages, the infix in the keys of its two factors there, and the key of its sign bits.
_FACTORED = {
    "exp_avg": ("m", "sign"),
    "exp_avg_slow": ("m_slow", "sign_slow"),
    "exp_avg_sq": ("v", None),
    "momentum_buffer": ("mbuf", "sign_buf"),
    "second_momentum_buffer": ("vbuf", None),
}
_DEFAULT_BOUND = 1e-4


def has_class(entry_name: str) -> bool:
    """Whether adv_optm has a class for this entry."""
    return entry_name.endswith("_ADV") or entry_name == "SIMPLIFIED_AdEMAMix"


def lacking_arguments(entry_name: str) -> list[str]:
    """The arguments of our class that adv_optm's class of the same name does not take."""
    if entry_name == "SINKSGD_ADV":  # 2.2.3 does not have this class
        return list(EXECUTION_DEFAULTS)
    only_in_muons = [] if "MUON" in entry_name else ["nesterov", "spectral_normalization"]
    return [*EXECUTION_DEFAULTS, *_NEWER.split(), *only_in_muons, *(["kappa_p"] if entry_name == "ADAMUON_ADV" else [])]


def algorithm_of(group: Mapping[str, Any]) -> str | None:
    """The name of the adv_optm class that saved a group, or None."""
    if "state_precision" in group or "centered_wd" in group:
        return "a release of adv_optm after 2.2.3"
    return next((name for keys, name in _FINGERPRINTS if {*keys.split()} <= group.keys()), None)


def completed(saved: Values, held: Sequence[Values], current: Values) -> dict[str, Any]:
    """The saved group, with the settings that release 1.x left out. `held` is the state of its tensors."""
    algorithm = algorithm_of(saved)
    if ("n_layers" if "ns_steps" in saved else "nnmf_factor") in saved:  # the layout of 2.2.3
        return dict(saved)
    saved = {name: value for name, value in _NOT_YET.items() if name in current} | dict(saved)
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


def translate_group(saved: Values, current: Values) -> dict[str, Any]:
    """The saved group, with the values whose meaning differs here replaced."""
    group = dict(saved)
    if group.get("cns_a_bound") == _DEFAULT_BOUND:
        del group["cns_a_bound"]
    if group.get("use_muon") and "adam_kourkoutas_beta" in current:
        # adv_optm switches this off in Muon groups, but here their vectors go to AdamW.
        group["adam_kourkoutas_beta"] = current["adam_kourkoutas_beta"]
    return group


def translate_state(saved: Values, shape: Shape) -> dict[str, Any]:
    """One tensor's saved state under our keys, with its factors and sign bits converted."""
    from torch import Tensor

    from stepforge.stages.maths import matrix_shape
    from stepforge.storage.formats import near_square

    state = {key: value for key, value in saved.items() if key not in ("factored", "effective_shape", "is_muon")}
    count = math.prod(shape)
    if {"momentum_buffer", "mu_mbuf_nmf"} & saved.keys():
        if "is_muon" not in saved:
            raise StateError("it is from one of adv_optm's first Muons, which summed their momentum")
        if len(shape) < 2 and not saved.get("factored"):
            raise StateError("adv_optm 1.x trained this vector with SGD, and here it would start afresh with AdamW")
    if saved.get("factored"):
        if tuple(saved.get("effective_shape", ())) != near_square(count):
            raise StateError(f"it was saved for {math.prod(saved.get('effective_shape', (0,)))} elements")
        _translate_factors(state, near_square(count))
        # adv_optm keeps these two for the reshaped matrix. So NorMuon's rows start at their mean, and the other afresh.
        if isinstance(state.get("normuon_v"), Tensor):
            state["normuon_v"] = state["normuon_v"].float().mean().repeat(matrix_shape(shape)[0])
        state.pop("spectral_v", None)
    if "kourkoutas_r_ema" in state:  # the last norm was not saved, and the usual one is the best guess
        state["kourkoutas_norm"] = state["kourkoutas_r_ema"]
        state["kourkoutas_steps"] = state.get("step", 0)
    return state


def _translate_factors(state: dict[str, Any], matrix: tuple[int, int]) -> None:
    import torch

    from stepforge.storage.addressing import pack_signs

    rows, columns = matrix
    for name, (infix, sign_key) in _FACTORED.items():
        if f"mu_{infix}_nmf" not in state:
            continue
        state[f"{name}_row"] = state.pop(f"mu_{infix}_nmf")
        state[f"{name}_col"] = state.pop(f"mv_{infix}_nmf", None)
        if sign_key is not None:
            packed = state.pop(sign_key, None)
            if not isinstance(packed, torch.Tensor) or packed.shape != (rows, -(-columns // 8)):
                raise StateError(f"its {sign_key!r} is missing or has the wrong shape")
            # Theirs are packed along rows, lowest bit first.
            shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
            bits = (packed.to(torch.uint8)[:, :, None] >> shifts) & 1
            state[f"{name}_sign"] = pack_signs(bits.view(1, rows, -1)[:, :, :columns].float())[0]


def _factors(name: str, matrix: Tensor) -> dict[str, Tensor]:
    """Factor one average as adv_optm does."""
    import torch

    from stepforge.storage.formats import Factored

    infix, sign_key = _FACTORED[name]
    sums = Factored(name, signed=False).encode(matrix.abs()[None], None)
    factors = {f"mu_{infix}_nmf": sums[f"{name}_row"].flatten(), f"mv_{infix}_nmf": sums[f"{name}_col"].flatten()}
    if sign_key is not None:  # along rows, lowest bit first
        bits = torch.nn.functional.pad((matrix > 0).int(), (0, -matrix.shape[1] % 8)).unflatten(1, (-1, 8))
        factors[sign_key] = (bits << torch.arange(8, device="cpu")).sum(2).to(torch.uint8)
    return factors


class _Release2(CheckpointFormat):
    """Only for writing. An export's `arguments` must name every argument of the class."""

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        own = present(export.group, " ".join(export.arguments))
        own |= {key: bool(value) for key, value in own.items() if key.endswith("orthogonal_gradient")}
        if "use_muon" in own:
            own["use_muon"] = export.group["optim_type"] == "muon"
            own["cns_a_bound"] = own["cns_a_bound"] or _DEFAULT_BOUND
        return own | present(export.group, "d d_max d_numerator k")

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any]:
        from stepforge.storage.formats import near_square

        state = present(values, f"{' '.join(_FACTORED)} step s p0 last_grad normuon_v kourkoutas_r_ema")
        is_auxiliary = "use_muon" in export.arguments and "momentum_buffer" not in state
        if "use_muon" in export.arguments:
            state["is_muon"] = not is_auxiliary
        factors = export.group["adam_nnmf_factor" if is_auxiliary else "nnmf_factor"]
        state["factored"] = bool(factors and len(shape) > 1)
        if state["factored"]:
            state["effective_shape"] = matrix = near_square(math.prod(shape))
            for name in _FACTORED.keys() & state.keys():
                state |= _factors(name, state.pop(name).float().reshape(matrix))
            if "normuon_v" in state:  # there it follows the rows of that matrix
                state["normuon_v"] = state["normuon_v"].mean().repeat(matrix[0])
        return state


FORMAT = _Release2("adv_optm 2.2.3", "", "")
