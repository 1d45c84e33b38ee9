"""bitsandbytes' Adam, AdEMAMix and Lion, with 32-bit state or with blocks of 8-bit codes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.core.checkpoint.foreign.layout import Layout, Values
from stepforge.errors import StateError
from stepforge.stages.slots import Shape

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)  # the second before 0.44
_ONE_STATE = "step state1 qmap1 absmax1 max1 new_max1"
_TWO_STATES = f"{_ONE_STATE} state2 qmap2 absmax2 max2 new_max2"
_MIXING = "alpha t_alpha t_beta3"


def decoded(codes: Any, table: Any, peaks: Any, shape: Shape) -> Tensor:
    """A value is its code's entry in the table, times the peak of its block of the flattened tensor."""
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


def _average(state: Values, number: int, shape: Shape) -> Tensor:
    peaks = state.get(f"absmax{number}", state.get(f"max{number}"))  # without block_wise, the tensor is one block
    return decoded(state[f"state{number}"], state.get(f"qmap{number}"), peaks, shape)


class _Bitsandbytes(Layout):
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
        for name in ("t_alpha", "t_beta3"):
            if group.get(name):
                raise StateError(f"The checkpoint has a warm-up ({name}={group[name]}), which this optimizer has not.")
        *betas, slow = group["betas"]
        return {**group, "betas": tuple(betas), "beta3": slow}

    def slots(self, state: dict[str, Any], group: Values, shape: Shape) -> dict[str, Any]:
        peaks = state.get("absmax1", (None, None))
        fast, slow = (
            decoded(codes, state.get("qmap1"), peak, shape) for codes, peak in zip(state["state1"], peaks, strict=True)
        )
        return {"step": state["step"], "exp_avg": fast, "exp_avg_slow": slow, "exp_avg_sq": _average(state, 2, shape)}


_GROUP = "betas eps weight_decay"
BNB_ADAM = _Adam("bitsandbytes' Adam or AdamW", _GROUP, _TWO_STATES, dropped=_MIXING)
BNB_LION = _Lion("bitsandbytes' Lion", _GROUP, _ONE_STATE, dropped="eps")
BNB_ADEMAMIX = _AdEMAMix("bitsandbytes' AdEMAMix", _GROUP, _TWO_STATES, "alpha", "t_alpha t_beta3")
