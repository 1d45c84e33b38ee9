"""Adafactor.

Update rule:
    r and c are running means of g^2 + eps along each row and each column, which take it in at t^decay_rate
    v = r c / mean(r). A vector keeps all of v.
    u = g / sqrt(v), scaled down to an RMS of at most clip_threshold
    a = lr, or with relative_step min(0.01, 1 / sqrt(t)). scale_parameter multiplies it by max(eps2, RMS(w)).
    w = w - a (u + weight_decay w). With beta1, a momentum of a u takes the place of a u.

Paper: Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", arXiv 1804.04235.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.sharding import local_part
from stepforge.core.stalls import CoreWatch, sample_rms
from stepforge.core.trackers.base import Tracker
from stepforge.engine.kernel import working_dtype
from stepforge.errors import ConfigError
from stepforge.registry import classic
from stepforge.stages.context import StepContext
from stepforge.stages.factored import ClipRms, normalise_factored
from stepforge.stages.maths import rms
from stepforge.stages.momentum import Momentum
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Shape
from stepforge.stages.stage import ApplyGain, Number, WholeTensorStage

_HIGHEST_RELATIVE_RATE = 0.01


class AdafactorSettings(Settings):
    eps: float
    eps2: float
    clip_threshold: float
    decay_rate: float
    beta1: float
    scale_parameter: bool
    relative_step: bool
    warmup_init: bool


class AdafactorRate(WholeTensorStage):
    """Work out the rate, and multiply the update by it. With `warms_up`, the relative rate's cap is t / 10^6."""

    eps2: Number
    relative: bool
    warms_up: bool
    scaled: bool

    def apply(self, step: StepContext) -> None:
        if self.relative:
            count = (step.steps_done + 1).to(step.update.dtype)
            highest = count * 1e-6 if self.warms_up else torch.full_like(count, _HIGHEST_RELATIVE_RATE)
            step.replace_rate(count.rsqrt().clamp(max=highest))
        if self.scaled:
            step.lr = step.lr * torch.maximum(rms(step.weight), step.numbers["eps2"])
        step.amplify(step.lr)


def _rate_stage(settings: AdafactorSettings) -> AdafactorRate:
    return AdafactorRate(settings.eps2, settings.relative_step, settings.warmup_init, settings.scale_parameter)


def adafactor(settings: AdafactorSettings, shape: Shape) -> Rule:
    return assemble(
        settings,
        normalise_factored(shape, settings.eps, settings.decay_rate, by_step=True),
        ClipRms(settings.clip_threshold),
        _rate_stage(settings),
        *((ApplyGain(), Momentum(settings.beta1)) if settings.beta1 else ()),
        has_rate=True,
    )


class RateReport(Tracker):
    """Serves transformers' `AdafactorSchedule`, which asks for each group's rate and writes it, or None, back."""

    def __init__(self) -> None:
        self._sizes_before: dict[int, Tensor] = {}  # by a group's id: its first tensor's RMS as the step began
        self._is_watched = True

    def tidy(self, groups: Groups, edited: Iterable[Group]) -> None:
        for group in edited:
            if group["lr"] is None and group["relative_step"]:
                group["lr"] = groups.defaults["lr"]
            if group["beta1"] is None:
                group["beta1"] = 0.0

    def begin_step(self, groups: Groups) -> None:
        # This costs a pass over a tensor, so it stops when a step goes by with no call of `last_rate`.
        self._sizes_before = {
            id(group): _size_of(first)
            for group in (groups if self._is_watched else ())
            for first in group["params"][:1]
            if group["scale_parameter"] and first.grad is not None
        }
        self._is_watched = False

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        self._sizes_before, self._is_watched = {}, True

    def last_rate(self, groups: Groups, group: Group, steps_taken: float) -> float:
        """The last step's rate for the group's first tensor, computed by the same stage as in a step."""
        self.tidy(groups, [group])
        self._is_watched = True
        settings: AdafactorSettings = groups.settings_of(group)
        size = self._sizes_before.get(id(group))
        if size is None:
            size = _size_of(group["params"][0]) if settings.scale_parameter else torch.ones((), device="cpu")
        step, numbers = StepContext(), [size.item(), max(steps_taken - 1, 0), settings.lr, settings.eps2]
        batch_of_one = torch.tensor(numbers, dtype=torch.float64, device="cpu").view(-1, 1, 1, 1)
        step.weight, step.steps_done, step.lr, eps2 = batch_of_one
        step.update, step.numbers = step.weight, {"eps2": eps2}
        _rate_stage(settings).apply(step)
        return step.lr.item()


def _size_of(param: Tensor) -> Tensor:
    """The RMS of this rank's rows. It is only reported, so it is not worth a collective call."""
    own = local_part(param)
    size: Tensor = torch.linalg.vector_norm(own, dtype=working_dtype(own.dtype)) / max(own.numel(), 1) ** 0.5
    return size


class _AdafactorWatch(CoreWatch[AdafactorSettings]):
    def own_rate(self, settings: AdafactorSettings) -> float | None:
        return _HIGHEST_RELATIVE_RATE if settings.relative_step else None

    def step_over_rate(self, param: Tensor, weights: Tensor, settings: AdafactorSettings) -> float:
        return max(sample_rms(weights), settings.eps2) if settings.scale_parameter else 1.0


class Adafactor(CoreOptimizer, declaration=classic.ADAFACTOR):
    """Adafactor as in transformers. With `relative_step`, `lr` is not used. It also takes `eps` as (eps, eps2).

    `lr=None` is transformers' form, and brings its defaults: `relative_step` and `scale_parameter` are then on.

    State: one number a row and one a column, which for a large matrix is about 0 bytes a weight in fp32 and 0 in bf16.
    `beta1` adds a momentum, in 4 and 2.
    """

    settings_type = AdafactorSettings
    rule = adafactor
    trackers = (RateReport,)
    stall_watch = _AdafactorWatch

    @classmethod
    def complete_arguments(cls, arguments: dict[str, Any]) -> None:
        arguments["beta1"] = arguments.get("beta1") or 0.0
        if "lr" not in arguments or arguments["lr"] is not None:
            return
        del arguments["lr"]
        arguments.setdefault("scale_parameter", True)
        if not arguments.setdefault("relative_step", True):
            arguments["params"] = list(arguments["params"])
            if not all(isinstance(group, dict) and "lr" in group for group in arguments["params"]):
                raise ConfigError("lr=None needs relative_step=True, or an lr in every group.")

    def _get_lr(self, param_group: Group, param_state: dict[str, Any]) -> float:
        """`AdafactorSchedule` calls it by this name."""
        report = self._stepper.trackers.find(RateReport)
        assert report is not None
        return report.last_rate(self._core_groups, param_group, float(param_state.get("step", 0)))
