"""The groups and the state that OneTrainer's own builds continue from, written from ours.

On resume it takes a saved group in place of the new one, so a group must have every key that its optimizer reads.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepforge.core.checkpoint import foreign, legacy
from stepforge.core.checkpoint.foreign.came import LINE_KEYS
from stepforge.core.checkpoint.foreign.layout import Values, picked
from stepforge.core.checkpoint.foreign.schedule_free import PLUS_VERSION
from stepforge.hosts.onetrainer.keys import REPLACED, needs_plain_kernels
from stepforge.hosts.onetrainer.takeover import USUAL_BACK_ENDS
from stepforge.registry.algorithm import Algorithm
from stepforge.stages.distance import PROBE_SLOTS
from stepforge.stages.scaled_moments import MEAN_WEIGHTS, factored_dims, mean_slots
from stepforge.stages.schedule_free import PEAK_RATE, TOTAL_WEIGHT
from stepforge.stages.slots import Shape
from stepforge.storage.formats import Factored, near_square
from stepforge.utils.packages import require

_BNB_BLOCK = 256


@dataclass(frozen=True)
class Writer:
    """For one group. `block` is the optimizer's block in OneTrainer's config."""

    name: str
    record: Algorithm
    group: Values
    block: Values

    counts_by_group = False

    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        """`scalars` are the single numbers in the state of each tensor that has any."""
        raise NotImplementedError

    def state(self, values: Values, shape: Shape) -> dict[str, Any] | None:
        """From each slot's dense values. None if the tensor must start afresh."""
        raise NotImplementedError

    def configured(self, key: str, default: Any) -> Any:
        return default if self.block.get(key) is None else self.block[key]


def _present(values: Values, names: str) -> dict[str, Any]:
    return {name: values[name] for name in names.split() if name in values}


def _with_lines(values: Values) -> dict[str, Any]:
    lines = {theirs: values[ours] for ours, theirs in LINE_KEYS.items() if ours in values}
    return {**_present(values, "step exp_avg exp_avg_sq"), **lines, "RMS": 0}  # which each step works out anew


class _TorchAdam(Writer):
    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        is_patched = needs_plain_kernels(self.block)
        kernels = {key: bool(self.block.get(key)) and not is_patched for key in ("foreach", "fused", "capturable")}
        own = picked(self.group, "betas eps weight_decay amsgrad maximize")
        return {**own, **kernels, "differentiable": False, "decoupled_weight_decay": self.name == "ADAMW"}

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        step = torch.tensor(values["step"], dtype=torch.float32, device="cpu")
        return {"step": step, **_present(values, "exp_avg exp_avg_sq max_exp_avg_sq"), **_first(values, shape)}


def _first(values: Values, shape: Shape) -> dict[str, Tensor]:
    """We keep no momentum at a beta1 of 0."""
    return {"exp_avg": values["exp_avg"] if "exp_avg" in values else torch.zeros(shape, device="cpu")}


class _Adafactor(Writer):
    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        group = self.group
        own = picked(group, foreign.TRANSFORMERS_ADAFACTOR.group_keys)
        return {**own, "eps": (group["eps"], group["eps2"]), "beta1": group["beta1"] or None}

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        return _with_lines(values)


class _Came(Writer):
    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        group = self.group
        own = picked(group, "clip_threshold weight_decay")
        own |= {"betas": (*group["betas"], group["beta3"]), "eps": (group["eps"], group["eps2"])}
        if self.name == "CAME":
            return own
        return {**own, **picked(group, "stochastic_rounding"), "use_cautious": False, **self._sizes}

    @property
    def _sizes(self) -> dict[str, int]:
        return {key: self.configured(key, USUAL_BACK_ENDS[key]) for key in ("min_8bit_size", "quant_block_size")}

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        state = _with_lines(values)
        if self.name == "CAME_8BIT" and "exp_avg_sq" not in state and math.prod(shape) > self._sizes["min_8bit_size"]:
            state["exp_avg"] = list(map(self._coded, state["exp_avg"].float().split(self._sizes["quant_block_size"])))
        return state

    @staticmethod
    def _coded(rows: Tensor) -> dict[str, Tensor]:
        least, most = rows.aminmax()
        scale = (most - least) / 255
        return {"value": ((rows - least) / scale).nan_to_num_().round_().to(torch.uint8), "scale": scale, "min": least}


class _Lion(Writer):
    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        return picked(self.group, foreign.LION_PYTORCH.group_keys)

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        return picked(values, "exp_avg")


class _Prodigy(Writer):
    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        return picked(self.group, f"{foreign.PRODIGYOPT.group_keys} slice_p")

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        return _present(values, foreign.PRODIGYOPT.state_keys)


class _Muon(Writer):
    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        if self.group["optim_type"] == "muon":
            return {"use_muon": True, **picked(self.group, "momentum weight_decay")}
        return {"use_muon": False, **{key: self.group[f"adam_{key}"] for key in ("betas", "eps", "weight_decay")}}

    def state(self, values: Values, shape: Shape) -> dict[str, Any] | None:
        if self.group["optim_type"] == "muon":
            return _present(values, "momentum_buffer") or None
        return {**picked(values, "step exp_avg_sq"), **_first(values, shape)}


class _Bitsandbytes(Writer):
    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        group = self.group
        own = {"eps": 0.0, **_present(group, "betas eps weight_decay alpha")}
        mixing = {"betas": (*group["betas"], group.get("beta3")), "t_alpha": None, "t_beta3": None}
        return own | mixing if "alpha" in group else own

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        momenta = [each.float() for each in (_first(values, shape) | _present(values, "exp_avg_slow")).values()]
        state = {"step": values["step"], **self._kept(1, momenta)}
        return state | self._kept(2, [values["exp_avg_sq"].float()]) if "exp_avg_sq" in values else state

    def _kept(self, number: int, averages: list[Tensor]) -> dict[str, Tensor]:
        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.stack(list(parts)) if len(parts) > 1 else parts[0]

        has_codes = self.block.get("optim_bits") == 8 if self.name == "AdEMAMix" else self.name != "ADAM_8BIT"
        if not has_codes or averages[0].numel() < self.configured("min_8bit_size", 4096):
            return {f"state{number}": joined(averages)}
        require(f"Converting {self.name}", {"bitsandbytes": "bitsandbytes"})
        from bitsandbytes.functional import create_dynamic_map

        table = create_dynamic_map(signed=number == 1)
        in_blocks = "alpha" in self.group or self.configured("block_wise", True)
        size = _BNB_BLOCK if in_blocks else averages[0].numel()
        codes, peaks = map(joined, zip(*(_nearest_codes(each, table, size) for each in averages), strict=True))
        whole = {f"max{number}": peaks, f"new_max{number}": torch.zeros_like(peaks)}
        return {f"state{number}": codes, f"qmap{number}": table, **({f"absmax{number}": peaks} if in_blocks else whole)}


def _nearest_codes(values: Tensor, table: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The reverse of `foreign.bitsandbytes.decoded`. As there, no value but 0 loses its sign, which Lion steps by."""
    blocks = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % size)).view(-1, size)
    peaks = blocks.abs().amax(1)
    shares = (blocks / peaks[:, None]).nan_to_num_().flatten()[: values.numel()]
    codes = torch.bucketize(shares, (table[1:] + table[:-1]) / 2, out_int32=True)
    codes += torch.where(table[codes] == 0, shares.sign(), 0).int()
    return codes.to(torch.uint8).view(values.shape), peaks


class _ScheduleFree(Writer):
    counts_by_group = True

    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        group, furthest = self.group, _furthest(scalars)
        steps, peak = furthest.get("step", 0), furthest.get(PEAK_RATE.name, 0.0)
        total = furthest.get(TOTAL_WEIGHT.name, 0.0) * max(steps, 1) ** group["r"] * peak ** group["weight_lr_power"]
        own = _present(group, "betas eps momentum weight_decay warmup_steps r weight_lr_power train_mode")
        progress = {"k": steps, "lr_max": peak, "scheduled_lr": peak, "weight_sum": total}
        return {**own, **progress, "foreach": bool(self.block.get("foreach"))}

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        return _present(values, "z exp_avg_sq")


def _furthest(scalars: Sequence[Values]) -> Values:
    return max(scalars, key=lambda each: each["step"], default={})


class _ProdigyPlus(Writer):
    counts_by_group = True

    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        group, furthest, layout = self.group, _furthest(scalars), foreign.PRODIGY_PLUS
        total = furthest.get(TOTAL_WEIGHT.name, 0.0) * furthest.get(PEAK_RATE.name, 0.0) ** 2
        return {
            **_present(group, f"{layout.group_keys} {layout.optional_keys} fused_back_pass"),
            # Its constructor switches these off, which a resumed group does not go through.
            "use_stableadamw": group["use_stableadamw"] and group["eps"] is not None,
            "use_grams": group["use_grams"] and not group["use_cautious"],
            "factored": group["factored"] and not group["use_focus"],
            **{key: torch.zeros((), device="cpu") for key in ("running_d_numerator", "running_d_denom")},
            **dict.fromkeys(("weight_sum", "running_weight_sum"), total),
            "optimiser_version": PLUS_VERSION,
        }

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        group = self.group
        state = _present(values, " ".join(["z exp_avg exp_avg_sq", *(slot.name for slot in PROBE_SLOTS)]))
        if "exp_avg" in state and group["use_adopt"]:
            state["exp_avg"] = state["exp_avg"] * group["d"]
        if group["use_focus"]:
            state["exp_avg_sq"] = values[MEAN_WEIGHTS.name]
        elif group["factored"] and (dims := factored_dims(shape)):
            for slot, dim, key in zip(mean_slots(dims, shape[2:]), dims, ("row", "col"), strict=True):
                state[f"exp_avg_sq_{key}"] = values[slot.name].reshape(*shape[:dim], 1, *shape[dim + 1 :])
            state["exp_avg_sq_metadata"] = dims
        return state


class _AdvOptm(Writer):
    """Release 2.2.3, whose arguments are those that our classes take by position."""

    def settings(self, scalars: Sequence[Values]) -> dict[str, Any]:
        own = _present(self.group, " ".join(self.record.positional))
        own |= {key: bool(value) for key, value in own.items() if key.endswith("orthogonal_gradient")}
        if "use_muon" in own:
            own["use_muon"] = self.group["optim_type"] == "muon"
            own["cns_a_bound"] = own["cns_a_bound"] or legacy.OLD_DEFAULT_BOUND
        return own | _present(self.group, "d d_max d_numerator k")

    def state(self, values: Values, shape: Shape) -> dict[str, Any]:
        state = _present(values, f"{' '.join(legacy.FACTORED)} step s p0 last_grad normuon_v kourkoutas_r_ema")
        is_auxiliary = "use_muon" in self.record.defaults and "momentum_buffer" not in state
        if "use_muon" in self.record.defaults:
            state["is_muon"] = not is_auxiliary
        factors = self.group["adam_nnmf_factor" if is_auxiliary else "nnmf_factor"]
        state["factored"] = bool(factors and len(shape) > 1)
        if state["factored"]:
            state["effective_shape"] = matrix = near_square(math.prod(shape))
            for name in legacy.FACTORED.keys() & state.keys():
                state |= _factors(name, state.pop(name).float().reshape(matrix))
            if "normuon_v" in state:  # there it follows the rows of that matrix
                state["normuon_v"] = state["normuon_v"].mean().repeat(matrix[0])
        return state


def _factors(name: str, matrix: Tensor) -> dict[str, Tensor]:
    infix, sign_key = legacy.FACTORED[name]
    sums = Factored(name, signed=False).encode(matrix.abs()[None], None)
    factors = {f"mu_{infix}_nmf": sums[f"{name}_row"].flatten(), f"mv_{infix}_nmf": sums[f"{name}_col"].flatten()}
    if sign_key is not None:  # along rows, lowest bit first
        bits = torch.nn.functional.pad((matrix > 0).int(), (0, -matrix.shape[1] % 8)).unflatten(1, (-1, 8))
        factors[sign_key] = (bits << torch.arange(8, device="cpu")).sum(2).to(torch.uint8)
    return factors


WRITERS: Mapping[str, type[Writer]] = {
    **dict.fromkeys(("ADAM", "ADAMW"), _TorchAdam),
    **dict.fromkeys(("ADAM_8BIT", "ADAMW_8BIT", "AdEMAMix", "AdEMAMix_8BIT", "LION_8BIT"), _Bitsandbytes),
    **dict.fromkeys(("CAME", "CAME_8BIT"), _Came),
    **dict.fromkeys(("SCHEDULE_FREE_ADAMW", "SCHEDULE_FREE_SGD"), _ScheduleFree),
    **dict.fromkeys(REPLACED, _AdvOptm),
    "ADAFACTOR": _Adafactor,
    "LION": _Lion,
    "MUON": _Muon,
    "PRODIGY": _Prodigy,
    "PRODIGY_PLUS_SCHEDULE_FREE": _ProdigyPlus,
}
