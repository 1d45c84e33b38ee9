"""bitsandbytes. Its checkpoints hold 32-bit state, or blocks of 8-bit codes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stepforge.errors import StateError
from stepforge.interop.checkpoint_format import CheckpointFormat, Export, Shape, Values, momentum_or_zeros, present
from stepforge.interop.library_class import BACK_ENDS, LibraryClass, taking
from stepforge.utils.packages import require

if TYPE_CHECKING:
    from torch import Tensor

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)  # the second before 0.44
_GROUP = "betas eps weight_decay"
_ONE_STATE = "step state1 qmap1 absmax1 max1 new_max1"
_TWO_STATES = f"{_ONE_STATE} state2 qmap2 absmax2 max2 new_max2"
NO_WARM_UPS = {"t_alpha": None, "t_beta3": None}  # AdEMAMix's
_MIXING = " ".join(["alpha", *NO_WARM_UPS])
_STATE = {"optim_bits": 32, "min_8bit_size": BACK_ENDS["min_8bit_size"]}
_32_BIT: dict[str, Any] = {"usual": {**_STATE, "percentile_clipping": 100}, "state_type": "fp32"}
_8_BIT = {"args": None, "percentile_clipping": 100, "block_wise": True}

_ADAMW = LibraryClass(**taking("ADAMW", "betas eps weight_decay"), **_32_BIT, ignored={"amsgrad": False})
ADEMAMIX = LibraryClass(
    **taking("AdEMAMix", f"{_MIXING} eps weight_decay", betas=("beta1", "beta2", "beta3")),
    usual=_STATE,
    state_type="fp32",
    back_ends=("min_8bit_size",),
)
# Its 8-bit Adams take optim_bits only at 32, and keep 8 bits all the same.
ADAM_8BIT = LibraryClass(
    "ADAM_8BIT",
    usual={**_8_BIT, "amsgrad": False, "optim_bits": 32},
    positions="amsgrad optim_bits args min_8bit_size",
)
ADAMW_8BIT = replace(ADAM_8BIT, entry_name="ADAMW_8BIT", rate=1e-3)
LION_8BIT = LibraryClass("LION_8BIT", defaults={"beta2": 0.99}, usual=_8_BIT, positions="args min_8bit_size")
ADEMAMIX_8BIT = replace(
    ADEMAMIX,
    entry_name="AdEMAMix_8BIT",
    usual={},
    state_type=None,
    positions=f"{_MIXING} eps weight_decay min_8bit_size is_paged",
)


def _classes() -> dict[str, LibraryClass]:
    families = {
        "AdamW": (_ADAMW, ADAMW_8BIT),
        "Adam": (
            _ADAMW.but("bitsandbytes' Adam decouples its decay, so it is ADAMW here.", weight_decay=0.0),
            ADAM_8BIT,
        ),
        "Lion": (LibraryClass(**taking("LION", "betas weight_decay"), **_32_BIT), LION_8BIT),
        "AdEMAMix": (ADEMAMIX, ADEMAMIX_8BIT),
    }
    sgd = taking("SGD", "momentum dampening weight_decay nesterov")
    found = {"SGD": LibraryClass(**sgd, **_32_BIT, ignored={"dampening": 0.0, "nesterov": False})}
    for name, (plain, eight_bit) in families.items():
        paged = plain.but(f"{plain.remark} Paging is left out: offload_state does that job here.".strip())
        found |= {name: plain, f"{name}8bit": eight_bit, f"Paged{name}": paged, f"Paged{name}32bit": paged}
        found[f"Paged{name}8bit"] = replace(eight_bit, lacking=("is_paged",)).forcing(is_paged=True)
    found |= {f"{name}32bit": found[name] for name in (*families, "SGD")}
    others = ("Adagrad", "LAMB", "LARS", "RMSprop")
    return found | {f"{name}32bit": LibraryClass(name.upper(), lacking=("optim_bits",)) for name in others}


CLASSES = _classes()


def decoded(codes: Any, table: Any, peaks: Any, shape: Shape) -> Tensor:
    """Decode 8-bit state. Each value is its code's entry in the table, times the peak of its block."""
    import torch

    if tuple(codes.shape) != shape:
        raise StateError(f"it was saved for shape {tuple(codes.shape)}")
    if torch.cuda.is_available():
        # Its CUDA kernels fill the state's memory in the order of contiguous weights, whatever the state's strides.
        codes = codes.permute(sorted(range(len(shape)), key=lambda dim: -codes.stride(dim))).reshape(shape)
    if table is None and peaks is None and codes.is_floating_point():
        return torch.as_tensor(codes)
    if codes.dtype is not torch.uint8 or table is None or peaks is None or table.shape != (256,):
        raise StateError("its 8-bit codes, their table or their blocks' peaks are missing or have been converted")
    count = math.prod(shape)
    block = next((size for size in (*_BLOCK_SIZES, count) if peaks.shape == (-(-count // size),)), None)
    if block is None:
        raise StateError(f"its {peaks.numel()} peaks do not cover blocks of a known size")
    shares = table.to("cpu", torch.float32).index_select(0, codes.cpu().reshape(-1).int())
    values: Tensor = shares.mul_(peaks.to("cpu", torch.float32).repeat_interleave(block)[:count])
    return values.view(shape)


def _nearest_codes(values: Tensor, table: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Encode 8-bit state. As in the library, no value loses its sign, because Lion steps by that."""
    import torch

    blocks = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % size)).view(-1, size)
    peaks = blocks.abs().amax(1)
    shares = (blocks / peaks[:, None]).nan_to_num_().flatten()[: values.numel()]
    codes = torch.bucketize(shares, (table[1:] + table[:-1]) / 2, out_int32=True)
    codes += torch.where(table[codes] == 0, shares.sign(), 0).int()
    return codes.to(torch.uint8).view(values.shape), peaks


def _average(state: Values, number: int, shape: Shape) -> Tensor:
    peaks = state.get(f"absmax{number}", state.get(f"max{number}"))  # without block_wise, the tensor is one block
    return decoded(state[f"state{number}"], state.get(f"qmap{number}"), peaks, shape)


def _saved_averages(number: int, averages: list[Tensor], export: Export) -> dict[str, Tensor]:
    """The library's first or second state. AdEMAMix keeps two momenta in its first."""
    import torch

    def joined(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(parts)) if len(parts) > 1 else parts[0]

    built_with = {**_STATE, **_8_BIT, **export.arguments}
    if built_with["optim_bits"] != 8 or averages[0].numel() < built_with["min_8bit_size"]:
        return {f"state{number}": joined(averages)}
    require("Writing bitsandbytes' 8-bit state", {"bitsandbytes": "bitsandbytes"})
    from bitsandbytes.functional import create_dynamic_map

    table = create_dynamic_map(signed=number == 1)
    in_blocks = "alpha" in export.group or built_with["block_wise"]
    size = _BLOCK_SIZES[0] if in_blocks else averages[0].numel()
    codes, peaks = map(joined, zip(*(_nearest_codes(each, table, size) for each in averages), strict=True))
    whole = {f"max{number}": peaks, f"new_max{number}": torch.zeros_like(peaks)}
    return {f"state{number}": codes, f"qmap{number}": table, **({f"absmax{number}": peaks} if in_blocks else whole)}


class _Bitsandbytes(CheckpointFormat):
    """All of its optimizers have the same keys in a group, and only the betas and the state tell them apart."""

    def recognises(self, group: Values, states: Sequence[Values]) -> bool:
        betas = group.get("betas")
        is_theirs = super().recognises(group, states) and all("state1" in self.flattened(each) for each in states)
        has_second = ["state2" in self.flattened(each) for each in states]
        return is_theirs and isinstance(betas, list | tuple) and self.fits(betas, group["eps"], has_second)

    def fits(self, betas: Sequence[float], eps: float, has_second: list[bool]) -> bool:
        raise NotImplementedError

    def flattened(self, state: Values) -> dict[str, Any]:
        nested = state.get(_NESTED)
        if not isinstance(nested, Mapping):
            return dict(state)
        return {key: value for key, value in state.items() if key != _NESTED} | dict(nested)

    def export_group(self, export: Export, scalars: Sequence[Values]) -> dict[str, Any]:
        group = export.group
        own = {"eps": 0.0, **present(group, f"{_GROUP} {_MIXING}")}
        return {**NO_WARM_UPS, **own, "betas": (*group["betas"], group["beta3"])} if "alpha" in group else own

    def export_state(self, export: Export, values: Values, shape: Shape) -> dict[str, Any]:
        momenta = momentum_or_zeros(values, shape) | present(values, "exp_avg_slow")
        state = {"step": values["step"], **_saved_averages(1, [each.float() for each in momenta.values()], export)}
        return state | _saved_averages(2, [values["exp_avg_sq"].float()], export) if "exp_avg_sq" in values else state


class _Adam(_Bitsandbytes):
    def fits(self, betas: Sequence[float], eps: float, has_second: list[bool]) -> bool:
        return len(betas) == 2 and (all(has_second) if has_second else bool(betas[1]))

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        return {**group, "decoupled_weight_decay": True}

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        return {"step": state["step"], "exp_avg": _average(state, 1, shape), "exp_avg_sq": _average(state, 2, shape)}


class _Lion(_Bitsandbytes):
    def fits(self, betas: Sequence[float], eps: float, has_second: list[bool]) -> bool:
        # SGD too has one state and no eps, and has its dampening in the second beta's place.
        return len(betas) == 2 and not eps and not any(has_second) and isinstance(betas[1], float) and betas[1] >= 0.5

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        return {"step": state["step"], "exp_avg": _average(state, 1, shape)}


class _AdEMAMix(_Bitsandbytes):
    def fits(self, betas: Sequence[float], eps: float, has_second: list[bool]) -> bool:
        return len(betas) == 3

    def settings(self, group: dict[str, Any]) -> dict[str, Any]:
        *betas, slow = group["betas"]
        return {**group, "betas": tuple(betas), "beta3": slow}

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        peaks = state.get("absmax1", (None, None))
        fast, slow = (
            decoded(codes, state.get("qmap1"), peak, shape) for codes, peak in zip(state["state1"], peaks, strict=True)
        )
        return {"step": state["step"], "exp_avg": fast, "exp_avg_slow": slow, "exp_avg_sq": _average(state, 2, shape)}


ADAM_FORMAT = _Adam("bitsandbytes' Adam or AdamW", _GROUP, _TWO_STATES, dropped=_MIXING)
LION_FORMAT = _Lion("bitsandbytes' Lion", _GROUP, _ONE_STATE, dropped="eps")
ADEMAMIX_FORMAT = _AdEMAMix("bitsandbytes' AdEMAMix", _GROUP, _TWO_STATES, _MIXING)
