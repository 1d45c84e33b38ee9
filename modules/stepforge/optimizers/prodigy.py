"""Optimizers that estimate their own step size, d. docs/reference.md explains each argument."""

import math
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from stepforge.engine.numbers import to_device
from stepforge.notices import warn
from stepforge.optimizers.groups import Execution, Group
from stepforge.optimizers.ledger import Ledger
from stepforge.optimizers.shell import CoreOptimizer, LayerKeyFn, Params
from stepforge.rules import chains
from stepforge.rules.prodigy import beta3_of
from stepforge.rules.stage import Settings

_PROGRESS = ("d", "d_max", "d_numerator", "k")
_SHARED = ("beta3", "d0", "d_coef", "growth_rate", "prodigy_steps", "d_limiter", "fsdp_in_use")
_LIMITED_GROWTH = 2**0.25


def _is_frozen(group: Settings) -> bool:
    return bool(0 < group.get("prodigy_steps", 0) <= group["k"])


class _EstimatesDistance(CoreOptimizer):
    """All groups share one d, steered by the first group's settings. It stays a plain number, as hosts log it."""

    def init_step(self) -> None:
        """For loops written for adv_optm. The same as `finish_step`."""
        self.finish_step()

    def calculate_d(self) -> None:
        """For loops written for adv_optm. The same as `finish_step`."""
        self.finish_step()

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        first = self.param_groups[0]
        if group is first:
            group.update(d=group["d0"], d_max=group["d0"], d_numerator=0.0, k=0)
            return
        shared = [name for name in _SHARED if name in first]
        for name in shared:
            if group[name] not in (first[name], self.defaults[name]):
                warn(f"All groups share one d, so the first group's {name} ({first[name]}) replaces {group[name]}.")
        group.update({name: first[name] for name in (*shared, *_PROGRESS)})

    def _derive(self, group: Group, settings: dict[str, Any]) -> Settings:
        # The sums above and below d's fraction line must decay alike.
        first = self.param_groups[0]
        beta3 = beta3_of({"beta3": first["beta3"], "beta2": first["betas"][1]})
        return {**settings, "beta3": beta3, "frozen": _is_frozen(settings)}

    def _after_load(self) -> None:
        # A host may have put a new group among the saved ones.
        furthest = max(self.param_groups, key=lambda group: group["k"])
        for group in self.param_groups:
            group.update({name: furthest[name] for name in _PROGRESS})
        super()._after_load()

    def _advance_shared(self, ledger: Ledger) -> None:
        first = self.param_groups[0]
        progress = {"k": first["k"] + 1}
        if not _is_frozen(first):
            sums = self._read_sums(ledger)
            if sums is None:
                return
            progress |= _next_estimate(self._orders_for(first).settings, *sums)
        for group in self.param_groups:
            group.update(progress)

    def _read_sums(self, ledger: Ledger) -> tuple[float, float] | None:
        """The step's two sums, or None if every tensor skipped it."""
        names = ("d_numerator", "d_denominator", "ok")
        tables = torch.stack([ledger.table(name, len(self._roster.members), ledger.home) for name in names])
        sharding, sums = self._sharding, tables.sum(1)
        if sharding.group is not None:  # a tensor that every rank has whole counts once
            split = to_device(
                torch.tensor([bool(each.shard) for each in self._roster.members], device="cpu"), ledger.home
            )
            sums = sharding.peers.sum((tables * split).sum(1), sharding.group) + (tables * ~split).sum(1)
        elif self.param_groups[0]["fsdp_in_use"] and dist.is_available() and dist.is_initialized():
            sums = sharding.peers.sum(sums, None)
        numerator, denominator = torch.where(sums[2] > 0, sums[:2], -1.0).tolist()
        return (numerator, denominator) if denominator >= 0 and math.isfinite(numerator + denominator) else None


def _next_estimate(settings: Settings, numerator: float, denominator: float) -> dict[str, float]:
    numerator += settings["beta3"] * settings["d_numerator"]
    d, d_max = settings["d"], settings["d_max"]
    if denominator > 0:
        estimate = settings["d_coef"] * numerator / denominator
        if settings.get("d_limiter"):
            estimate = min(estimate, d * _LIMITED_GROWTH)
        if d == settings["d0"]:  # the first rise is free of growth_rate
            d = max(d, estimate)
        d_max = max(d_max, estimate)
        d = min(d_max, d * settings["growth_rate"])
    return {"d": d, "d_max": d_max, "d_numerator": numerator}


class Prodigy_adv(_EstimatesDistance):
    """Prodigy: Adam whose step size grows with the distance travelled. Leave `lr` at 1."""

    algorithm = "Prodigy_adv"
    rule = staticmethod(chains.prodigy_adam)

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        cautious_wd: bool = False,
        stochastic_rounding: bool = True,
        use_atan2: bool = False,
        cautious_mask: bool = False,
        grams_moment: bool = False,
        orthogonal_gradient: bool | str = False,
        use_AdEMAMix: bool = False,
        beta3_ema: float = 0.9999,
        alpha: float = 5.0,
        Simplified_AdEMAMix: bool = False,
        alpha_grad: float = 100.0,
        nnmf_factor: bool = False,
        vector_reshape: bool = False,
        compiled_optimizer: bool = False,
        beta3: float | None = None,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        safeguard_warmup: bool = False,
        fsdp_in_use: bool = False,
        slice_p: int = 11,
        prodigy_steps: int = 0,
        d_limiter: bool = False,
        kourkoutas_beta: bool = False,
        beta2_min: float = 0.9,
        ema_alpha: float = 0.95,
        tiny_spike: float = 1e-9,
        k_warmup_steps: float = 0,
        k_logging: int = 0,
        layer_key_fn: LayerKeyFn | None = None,
        *,
        fisher_wd: bool = False,
        nesterov: bool = False,
        nesterov_coef: float | None = None,
        spectral_normalization: bool = False,
        centered_wd: float = 0.0,
        centered_wd_mode: str = "float8",
        state_precision: str = "auto",
        factored_2nd: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())


class Lion_Prodigy_adv(_EstimatesDistance):
    """Lion with Prodigy's step size. Leave `lr` at 1."""

    algorithm = "Lion_Prodigy_adv"
    closed_betas = True
    rule = staticmethod(chains.lion)

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        cautious_wd: bool = False,
        stochastic_rounding: bool = True,
        orthogonal_gradient: bool | str = False,
        cautious_mask: bool = False,
        clip_threshold: float = 0.0,
        kappa_p: float = 1.0,
        auto_kappa_p: bool = False,
        nnmf_factor: bool = False,
        vector_reshape: bool = False,
        compiled_optimizer: bool = False,
        beta3: float | None = None,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        safeguard_warmup: bool = False,
        fsdp_in_use: bool = False,
        slice_p: int = 11,
        prodigy_steps: int = 0,
        d_limiter: bool = True,
        *,
        state_precision: str = "auto",
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())


class Prodigy(_EstimatesDistance):
    """Prodigy as in prodigyopt, with its bias correction and coupled decay. Leave `lr` at 1."""

    algorithm = "Prodigy"
    rule = staticmethod(chains.prodigy_adam)

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        state_precision: str = "auto",
        stochastic_rounding: bool = True,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())
