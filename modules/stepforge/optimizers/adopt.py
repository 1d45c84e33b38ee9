"""ADOPT.

Update rule:
    The first step only sets v = g^2. With use_atan2 it also moves the weights. Each later step does:
    n = clip(g / (sqrt(v) + eps), clip_lambda(t - 1)), or with use_atan2 n = atan2(g, sqrt(v)) 4 / pi
    m = beta1 m + (1 - beta1) n
    w = w - lr (m + weight_decay w)
    v = beta2 v + (1 - beta2) g^2

Paper: Taniguchi et al., "ADOPT: Modified Adam Can Converge with Any beta2 with the Optimal Rate", arXiv 2411.02853.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepforge.core.groups import Groups
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base import Tracker
from stepforge.core.trackers.base_rate import DecayRate
from stepforge.core.trackers.kourkoutas import Kourkoutas
from stepforge.engine.batch import Batch
from stepforge.engine.numbers import to_device
from stepforge.registry import advanced
from stepforge.stages.context import StepContext
from stepforge.stages.gradient import orthogonal_gradient
from stepforge.stages.moments import MomentSettings, first_moment, normalise, second_moment, step_scale
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.second_moment import EXP_AVG_SQ, SecondMoment
from stepforge.stages.slots import Shape
from stepforge.stages.spectral import spectral_scaling
from stepforge.stages.stage import Stage

_BOUNDS_AHEAD = 1024


class SeedSecondMoment(Stage):
    """v starts at the first gradient's square."""

    def apply(self, step: StepContext) -> None:
        seed = step.as_stored(EXP_AVG_SQ, step.grad * step.grad)
        step[EXP_AVG_SQ] = torch.where(step.steps_done == 0, seed, step[EXP_AVG_SQ])


class DelayedSecondMoment(SecondMoment):
    """The root is that of v before this gradient. With `waits`, the first step moves nothing."""

    def apply(self, step: StepContext) -> None:
        if self.waits:
            started = step.steps_done > 0
            step.lr = step.lr * started
            if self.kourkoutas:
                step.tally["grad_sq"] = step.tally["grad_sq"] * started
        step.root = step[self.slot].sqrt()
        self.take_in(step)


class ClipUpdate(Stage):
    """Clamp each element to this step's bound."""

    wants = ("bound",)

    def apply(self, step: StepContext) -> None:
        bound = step.given["bound"]
        step.update = torch.minimum(step.update, bound).clamp_(min=-bound)


def adopt(settings: MomentSettings, shape: Shape) -> Rule:
    return assemble(
        settings,
        SeedSecondMoment(),
        orthogonal_gradient(settings, shape),
        DelayedSecondMoment(**vars(second_moment(settings, waits=not settings.use_atan2))),
        normalise(settings),
        None if settings.use_atan2 else ClipUpdate(),
        *first_moment(settings),
        spectral_scaling(settings, shape),
        scale=step_scale(settings),
    )


class ClipBounds(Tracker):
    """Tabulates `clip_lambda` ahead, because the step counts that it depends on live on the device."""

    supplies = "bound"

    def __init__(self) -> None:
        self._most_steps: int | None = None  # an upper bound on every parameter's step count
        self._tabulated: Callable[[int], float] | None = None
        self._bounds = [0.0]  # the first step only seeds the second moment
        self._tables: dict[torch.device, Tensor] = {}

    def begin_step(self, groups: Groups) -> None:
        optimizer = groups.optimizer
        assert isinstance(optimizer, Adopt_adv)
        if self._most_steps is None:
            states = [each for each in optimizer.state.values() if isinstance(each, dict)]
            self._most_steps = max((int(each.get("step", 0)) for each in states), default=0)
        self._most_steps += 1
        if self._tabulated is not optimizer.clip_lambda:
            self._tabulated, self._bounds = optimizer.clip_lambda, [0.0]
        if len(self._bounds) <= self._most_steps:
            bound = self._tabulated or (lambda _: math.inf)
            self._bounds += [float(bound(step)) for step in range(len(self._bounds), self._most_steps + _BOUNDS_AHEAD)]
            self._tables = {}

    def supply(self, groups: Groups, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        if batch.device not in self._tables:
            table = torch.tensor(self._bounds, dtype=torch.float32, device="cpu")
            self._tables[batch.device] = to_device(table, batch.device).view(-1, 1, 1)
        return self._tables[batch.device].index_select(0, steps_done().view(-1))

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        self._most_steps = None


class Adopt_adv(CoreOptimizer, declaration=advanced.ADOPT_ADV):
    """ADOPT divides the gradient by the previous second moment, and averages afterwards.

    `clip_lambda` must depend on the step alone. By default it is the fourth root.

    State: m and v, which take 8 bytes a weight in fp32 and 4 in bf16. `use_AdEMAMix` adds a third such average, and
    `state_precision` shrinks them all.
    """

    settings_type = MomentSettings
    rule = adopt
    trackers = (Kourkoutas, ClipBounds, DecayRate)

    clip_lambda: Callable[[int], float] | None
