"""Optimizers that step by a sign. docs/reference.md explains each argument."""

from typing_extensions import Unpack

from stepforge.optimizers.groups import Execution
from stepforge.optimizers.shell import CoreOptimizer, Params
from stepforge.rules import chains


class Lion_adv(CoreOptimizer):
    """Lion: the sign of a blend of momentum and gradient."""

    algorithm = "Lion_adv"
    closed_betas = True
    rule = staticmethod(chains.lion)

    def __init__(
        self,
        params: Params,
        lr: float = 0.0001,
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
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())


class SignSGD_adv(CoreOptimizer):
    """The sign of a decaying sum of gradients."""

    algorithm = "SignSGD_adv"
    rule = staticmethod(chains.sign_sgd)

    def __init__(
        self,
        params: Params,
        lr: float = 0.0001,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        cautious_wd: bool = False,
        stochastic_rounding: bool = True,
        orthogonal_gradient: bool | str = False,
        kappa_p: float = 1.0,
        auto_kappa_p: bool = True,
        alpha_grad: float = 1.0,
        Simplified_AdEMAMix: bool = False,
        nnmf_factor: bool = False,
        vector_reshape: bool = False,
        compiled_optimizer: bool = False,
        **execution: Unpack[Execution],
    ) -> None:
        super().__init__(locals())
