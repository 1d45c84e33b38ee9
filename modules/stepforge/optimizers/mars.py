"""MARS.

Update rule:
    c = g + mars_gamma beta1 / (1 - beta1) (g - previous g), scaled down to a norm of at most 1
    m = beta1 m + (1 - beta1) c
    w = w - lr (u + weight_decay w), where mars_type chooses u:
        "adamw": Adam's bias-corrected m / (sqrt(v) + eps), with v = beta2 v + (1 - beta2) c^2
        "lion": sign(m)
        "shampoo": m orthogonalised as in Muon. A vector takes "adamw" instead.
    Unless optimize_1d is on, vectors take plain AdamW with the settings whose names end in _1d.

Paper: Yuan et al., "MARS: Unleashing the Power of Variance Reduction for Training Large Models", arXiv 2411.10438.
"""

from dataclasses import replace

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base_rate import BaseRate
from stepforge.registry import classic
from stepforge.stages.bias import StepBias
from stepforge.stages.gradient import ClipGradient, MarsCorrection
from stepforge.stages.momentum import Cautious, Momentum
from stepforge.stages.newton_schulz import aspect_scale, jordan_iteration
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.second_moment import Normalise, SecondMoment
from stepforge.stages.settings import Settings
from stepforge.stages.signs import Sign
from stepforge.stages.slots import Shape
from stepforge.stages.stage import Stage

_FLOOR = 1e-15  # under the root of v, as in pytorch_optimizer


class MarsSettings(Settings):
    beta1: float
    beta2: float
    eps: float
    mars_gamma: float
    mars_type: str
    cautious: bool
    optimize_1d: bool
    lr_1d: float
    beta1_1d: float
    beta2_1d: float
    weight_decay_1d: float
    base_lr: float

    def for_vectors(self) -> "MarsSettings":
        """The settings of the AdamW that steps vectors. `lr_1d` follows the schedule of `lr`."""
        rate = self.lr * (self.lr_1d / (self.base_lr or 1))
        return replace(self, lr=rate, beta1=self.beta1_1d, beta2=self.beta2_1d, weight_decay=self.weight_decay_1d)


def mars(settings: MarsSettings, shape: Shape) -> Rule:
    if len(shape) < 2 and not settings.optimize_1d:
        return _with_adamw(settings.for_vectors())
    correction = (
        MarsCorrection(settings.mars_gamma, settings.beta1, keeps_grad=True),
        ClipGradient(1.0, keeps_grad=True),
    )
    if settings.mars_type == "lion":
        return assemble(settings, *correction, *_averaging(settings), Sign())
    if settings.mars_type == "shampoo" and len(shape) > 1:
        orthogonalise = jordan_iteration(settings.eps * (1 - settings.beta1), damped=False)
        return assemble(settings, *correction, *_averaging(settings), orthogonalise, scale=aspect_scale(*shape[:2]))
    return _with_adamw(settings, *correction)


def _averaging(settings: MarsSettings) -> tuple[Stage, Stage | None]:
    return Momentum(settings.beta1), Cautious(extra_kept=1) if settings.cautious else None


def _with_adamw(settings: MarsSettings, *correction: Stage) -> Rule:
    return assemble(
        settings,
        *correction,
        SecondMoment(settings.beta2, floor=_FLOOR),
        *_averaging(settings),
        Normalise(settings.eps),
        StepBias(settings.beta1, settings.beta2),
    )


class MARS(CoreOptimizer, declaration=classic.MARS):
    """AdamW, Lion or Shampoo on a gradient that is corrected by its last change, as in pytorch_optimizer.

    State: m, v and the previous g, which take 12 bytes a weight in fp32 and 6 in bf16. A tensor keeps v only if it
    takes the "adamw" rule.
    """

    settings_type = MarsSettings
    rule = mars
    trackers = (BaseRate,)
