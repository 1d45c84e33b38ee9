"""SinkSGD.

Update rule:
    m = momentum m + (1 - momentum) g
    u = m, with its rows and its columns scaled in turn to an RMS of 1, sinkhorn_iterations times
    w = w - lr (u + weight_decay w)
    A vector takes sign(m) as u.

Paper: Scetbon et al., "Gradient Multi-Normalization for Stateless and Scalable LLM Training", arXiv 2502.06742.
"""

import math

import torch

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base_rate import DecayRate
from stepforge.registry import advanced
from stepforge.stages.context import StepContext
from stepforge.stages.lines import COLUMNS, ROWS, Lines
from stepforge.stages.maths import is_tall, mean
from stepforge.stages.momentum import MOMENTUM_BUFFER, momentum
from stepforge.stages.projected import ProjectionSettings, projected_momentum
from stepforge.stages.rule import Rule
from stepforge.stages.signs import Sign, SignDecay
from stepforge.stages.slots import Shape
from stepforge.stages.stage import WholeTensorStage


class SinkSGDSettings(ProjectionSettings):
    sinkhorn_iterations: int
    orthogonal_sinkhorn: bool


class Sinkhorn(WholeTensorStage):
    """Scale rows and columns in turn to an RMS of 1. With `orthogonal`, each is made orthogonal to the weight's."""

    needs_rows = True
    reads_weight = True

    iterations: int
    tall: bool
    orthogonal: bool

    def apply(self, step: StepContext) -> None:
        update = step.update
        for lines in Lines.long_first(self.tall) * self.iterations:
            target = lines.root_length(update)
            update = lines.scaled(update, target)
            if self.orthogonal:
                update = lines.across(step.weight, update, target)
        step.update = update


class SinkhornDecay(WholeTensorStage):
    """Geometric decay: stronger in the rows and columns that have grown large, with a mean of 1."""

    needs_rows = True

    def apply(self, step: StepContext) -> None:
        rows, columns = ROWS.norms(step.weight).sqrt(), COLUMNS.norms(step.weight).sqrt()
        if step.variance:
            rows, columns = torch.atan2(rows, step.variance[0].sqrt()), torch.atan2(columns, step.variance[1].sqrt())
        scale = rows * columns
        step.decay_scale = scale / mean(scale).clamp(min=1e-12)


def sink_sgd(settings: SinkSGDSettings, shape: Shape) -> Rule:
    average = momentum(
        settings.momentum,
        nesterov=settings.nesterov,
        share=settings.nesterov_coef,
        slot=MOMENTUM_BUFFER,
        normed=settings.normed_momentum,
    )
    if settings.is_vector(shape):
        return projected_momentum(settings, shape, Sign(), average, SignDecay(math.prod(shape)), by_lines=False)
    balance = Sinkhorn(settings.sinkhorn_iterations, is_tall(shape), settings.orthogonal_sinkhorn)
    return projected_momentum(settings, shape, balance, average, SinkhornDecay(), by_lines=True)


class SinkSGD_adv(CoreOptimizer, declaration=advanced.SINKSGD_ADV):
    """Steps by a gradient or a momentum whose rows and columns are balanced by Sinkhorn's iteration.

    State: at the default momentum of 0, 0 bytes a weight in fp32 and 0 in bf16. Any other keeps m, in 4 and 2.
    """

    settings_type = SinkSGDSettings
    rule = sink_sgd
    trackers = (DecayRate,)
