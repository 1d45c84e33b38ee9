"""Well-known optimizers on our core. docs/reference.md explains each argument."""

from typing import Any

from typing_extensions import Unpack

from stepforge.optimizers.groups import BASE_RATE, Execution, Group
from stepforge.optimizers.legacy import TORCH_ADAM
from stepforge.optimizers.shell import CoreOptimizer, Params
from stepforge.rules import chains, classic
from stepforge.rules.stage import Settings


class Adam(CoreOptimizer):
    """`torch.optim.Adam`: decay is added to the gradient."""

    algorithm = "Adam"
    continues = (TORCH_ADAM,)
    rule = staticmethod(classic.adam)

    def __init__(
        self,
        params: Params,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        state_precision: str = "auto",
        stochastic_rounding: bool = False,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())


class AdamW(CoreOptimizer):
    """`torch.optim.AdamW`."""

    algorithm = "AdamW"
    continues = (TORCH_ADAM,)
    rule = staticmethod(chains.adamw)

    def __init__(
        self,
        params: Params,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        state_precision: str = "auto",
        stochastic_rounding: bool = False,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())


class AdEMAMix(CoreOptimizer):
    """Adam with a second, very slow momentum."""

    algorithm = "AdEMAMix"
    rule = staticmethod(classic.ademamix)

    def __init__(
        self,
        params: Params,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        *,
        beta3: float = 0.9999,
        alpha: float = 5.0,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        decoupled_decay: bool = True,
        cautious: bool = False,
        state_precision: str = "auto",
        stochastic_rounding: bool = True,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())


class Lion(CoreOptimizer):
    """Lion, with pytorch_optimizer's extras."""

    algorithm = "Lion"
    closed_betas = True
    rule = staticmethod(chains.lion)

    def __init__(
        self,
        params: Params,
        lr: float = 0.0001,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        use_gc: bool = False,
        adanorm: bool = False,
        adanorm_r: float = 0.95,
        cautious: bool = False,
        state_precision: str = "auto",
        stochastic_rounding: bool = True,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())


class Adafactor(CoreOptimizer):
    """Adafactor as in transformers. With `relative_step`, `lr` is not used."""

    algorithm = "Adafactor"
    shardable = False
    rule = staticmethod(classic.ada_factor)

    def __init__(
        self,
        params: Params,
        lr: float = 0.0001,
        *,
        eps: float = 1e-30,
        eps2: float = 1e-3,
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = False,
        relative_step: bool = False,
        warmup_init: bool = False,
        state_precision: str = "auto",
        stochastic_rounding: bool = True,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        beta1 = beta1 or 0.0
        super().__init__(locals())


class CAME(CoreOptimizer):
    """Adafactor with momentum, slowed where the two disagree."""

    algorithm = "CAME"
    shardable = False
    rule = staticmethod(classic.came)

    def __init__(
        self,
        params: Params,
        lr: float = 0.0001,
        betas: tuple[float, float] = (0.9, 0.999),
        *,
        beta3: float = 0.9999,
        eps: float = 1e-30,
        eps2: float = 1e-16,
        clip_threshold: float = 1.0,
        weight_decay: float = 0.0,
        cautious_mask: bool = False,
        state_precision: str = "auto",
        stochastic_rounding: bool = True,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())


class MARS(CoreOptimizer):
    """AdamW, Lion or Shampoo on a gradient that is corrected by its last change."""

    algorithm = "MARS"
    group_keys = (BASE_RATE,)
    rule = staticmethod(classic.mars)

    def __init__(
        self,
        params: Params,
        lr: float = 0.003,
        betas: tuple[float, float] = (0.95, 0.99),
        *,
        mars_gamma: float = 0.025,
        mars_type: str = "adamw",
        optimize_1d: bool = False,
        lr_1d: float = 0.003,
        betas_1d: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.0,
        weight_decay_1d: float = 0.1,
        cautious: bool = False,
        eps: float = 1e-8,
        state_precision: str = "auto",
        stochastic_rounding: bool = True,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())

    def _admit(self, group: Group) -> None:
        super()._admit(group)
        self._base_rate(group)

    def _derive(self, group: Group, settings: dict[str, Any]) -> Settings:
        return {**settings, "base_lr": self._base_rate(group)}
