"""CAME.

Update rule:
    v is a running mean of g^2 + eps at beta2, kept as rows and columns as in Adafactor
    n = g / sqrt(v), scaled down to an RMS of at most clip_threshold
    m = beta1 m + (1 - beta1) n
    s is a running mean of (n - m)^2 + eps2 at beta3, also kept as rows and columns
    w = w - lr (m / sqrt(s) + weight_decay w)
    A vector keeps all of v, and steps by m alone.

Paper: Luo et al., "CAME: Confidence-guided Adaptive Memory Efficient Optimization", ACL 2023,
https://aclanthology.org/2023.acl-long.243/.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.stalls import CoreWatch
from stepforge.errors import ConfigError
from stepforge.registry import classic
from stepforge.stages.context import StepContext
from stepforge.stages.factored import (
    RESIDUAL_COLUMNS,
    RESIDUAL_ROWS,
    ClipRms,
    LineMeans,
    normalise_factored,
    stacked_sizes,
)
from stepforge.stages.maths import TINY
from stepforge.stages.momentum import Cautious, Momentum
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Shape, Slot
from stepforge.stages.stage import ApplyGain, Number

_LARGEST_EPS = 1e-6


class CameSettings(Settings):
    beta1: float
    beta2: float
    beta3: float
    eps: float
    eps2: float
    clip_threshold: float
    cautious_mask: bool
    factor_matrices_only: bool = False


class Confidence(LineMeans):
    """Run `momentum`, and divide the result by the running RMS of how far u lies from it."""

    rows = RESIDUAL_ROWS
    columns = RESIDUAL_COLUMNS

    momentum: Momentum
    beta: Number
    eps: Number

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (*super().slots, *self.momentum.slots)

    def numbers(self) -> dict[str, float]:
        return {"residual_rate": 1 - self.beta, "residual_eps": max(self.eps, TINY), **self.momentum.numbers()}

    def apply(self, step: StepContext) -> None:
        fresh = step.update
        self.momentum.apply(step)
        squares = (fresh - step.update).square_().add_(step.numbers["residual_eps"])
        step.update = self.divided(step, step.update, squares, step.numbers["residual_rate"])


def came(settings: CameSettings, shape: Shape) -> Rule:
    average = Momentum(settings.beta1)
    if settings.factor_matrices_only and len(shape) > 2:
        shape = shape[:2] if tuple(shape[2:]) == (1, 1) else (math.prod(shape),)
    return assemble(
        settings,
        normalise_factored(shape, settings.eps, 1 - settings.beta2, by_step=False),
        ClipRms(settings.clip_threshold),
        ApplyGain(),
        Confidence(stacked_sizes(shape), average, settings.beta3, settings.eps2) if len(shape) > 1 else average,
        Cautious() if settings.cautious_mask else None,
    )


class _CameWatch(CoreWatch[CameSettings]):
    def blow_ups(self, params: list[Tensor], settings: CameSettings) -> Iterator[tuple[str, str]]:
        if settings.beta1 == 0 and settings.eps2 < 1e-4 and any(param.dim() > 1 for param in params):
            message = (
                "CAME divides its step by the gradient's distance from the momentum. With beta1=0 only eps2 is left of "
                "that, so the weights will blow up. Raise beta1, or use Adafactor, which needs no momentum."
            )
            yield "momentum", message


class CAME(CoreOptimizer, declaration=classic.CAME):
    """Adafactor with momentum, slowed where the two disagree.

    It also takes beta3 as a third number in `betas`, and `eps` as (eps, eps2).

    State: m, which takes 4 bytes a weight in fp32 and 2 in bf16, and two numbers a row and a column.
    """

    settings_type = CameSettings
    rule = came
    stall_watch = _CameWatch

    @classmethod
    def complete_arguments(cls, arguments: dict[str, Any]) -> None:
        betas = arguments.get("betas")
        if isinstance(betas, tuple | list) and all(
            isinstance(each, float) and 0 < each <= _LARGEST_EPS for each in betas
        ):
            raise ConfigError(
                f"betas={betas!r} looks like eps, which comes third in came_pytorch. Here betas do, so name it."
            )
