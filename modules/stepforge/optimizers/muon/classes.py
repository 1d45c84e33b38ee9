"""Muon.

Update rule, for a weight seen as a matrix of its outputs by everything else:
    m = beta m + (1 - beta) g, where beta is beta1 or momentum
    o = beta m + (1 - beta) g with Nesterov momentum, and otherwise m
    o = o with its singular values moved towards 1 by Newton-Schulz iterations
    w = w - lr (scale o + weight_decay w)
    Vectors, and matrices of one row or one column, take AdamW instead, with the settings whose names begin with
    adam_. So does every tensor in a group that has use_muon=False or optim_type="adam".

Papers: Keller Jordan's description of Muon, https://kellerjordan.github.io/posts/muon/. "NorMuon: Making Muon more
efficient and scalable", arXiv 2510.05491.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from stepforge.core.group_keys import ADAM_SHARE
from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.stalls import CoreWatch, steady_step
from stepforge.core.trackers.base import Tracker
from stepforge.core.trackers.base_rate import BaseRate, DecayRate
from stepforge.core.trackers.kourkoutas import Kourkoutas
from stepforge.engine.batch import Member
from stepforge.errors import ConfigError
from stepforge.optimizers.adamw import AdamSettings, adamw
from stepforge.optimizers.muon.rates import following_share
from stepforge.optimizers.muon.rules import ADAMS_RMS, jordan_muon, muon
from stepforge.optimizers.muon.settings import JordanMuonSettings, MuonSettings, SplitSettings
from stepforge.options.auxiliary import AUXILIARY
from stepforge.registry import advanced, classic
from stepforge.stages.maths import matrix_shape
from stepforge.stages.rule import Rule
from stepforge.stages.slots import Shape


class _OptimType(Tracker):
    """Lets the settings read "optim_type", OneTrainer's label for a group, and AdamW's share of the group's rate."""

    group_keys = ("optim_type", ADAM_SHARE)

    def admit(self, groups: Groups, group: Group) -> None:
        if group.get("optim_type") not in (None, "muon", "adam"):
            raise ConfigError(f"optim_type must be 'muon' or 'adam', not {group['optim_type']!r}.")


class _AuxiliaryKourkoutas(Kourkoutas):
    """Kourkoutas-beta for the tensors that AdamW steps."""

    switch = f"{AUXILIARY}kourkoutas_beta"

    def settings_of(self, groups: Groups, group: Group) -> AdamSettings:
        settings: SplitSettings = groups.settings_of(group)
        return settings.auxiliary

    def adapting(self, groups: Groups, group: Group) -> list[Member]:
        settings: SplitSettings = groups.settings_of(group)
        return [each for each in super().adapting(groups, group) if not settings.goes_to_muon(each.owner.shape)]

    def choice(self, groups: Groups, group: Group) -> Hashable:
        settings: SplitSettings = groups.settings_of(group)
        return settings.use_muon, settings.optim_type


class _MuonWatch(CoreWatch[SplitSettings]):
    def step_over_rate(self, param: Tensor, weights: Tensor, settings: SplitSettings) -> float:
        if param.dim() < 2 or settings.use_muon is False or settings.optim_type == "adam":
            return super().step_over_rate(param, weights, settings)
        return steady_step(ADAMS_RMS if settings.rms_rescaling else matrix_shape(param.shape)[1] ** -0.5)


class MuonWithAdamW(CoreOptimizer):
    """Steps matrices by a subclass's `matrix_rule`, and every other tensor by AdamW.

    `role_of` gives "muon" or "adamw". `try_step` takes `muon_lr` and `adamw_lr`, which hold for that step only.
    """

    matrix_rule: ClassVar[Callable[[Any, Shape], Rule]]
    trackers = (_OptimType, BaseRate, DecayRate, _AuxiliaryKourkoutas)
    stall_watch = _MuonWatch
    step_rates = ("muon_lr", "adamw_lr")

    @classmethod
    def rule(cls, settings: SplitSettings, shape: Shape) -> Rule:  # type: ignore[override]
        if settings.goes_to_muon(shape):
            rate = settings.muon_lr
            return cls.matrix_rule(settings if rate is None else replace(settings, lr=rate), shape)
        auxiliary, rate = settings.auxiliary, settings.adamw_lr
        return adamw(auxiliary if rate is None else replace(auxiliary, lr=rate), shape)

    @classmethod
    def role(cls, settings: SplitSettings, shape: Shape) -> str:
        return "muon" if settings.goes_to_muon(shape) else "adamw"


class Muon(MuonWithAdamW, declaration=classic.MUON):
    """Keller Jordan's Muon with its auxiliary AdamW. It uses Nesterov momentum and five iterations.

    Its scale is sqrt(max(1, a / b)), where a and b are the tensor's last two sizes. For a convolution, those are the
    height and width of its kernel. Muon's rate is far too high for AdamW, so that takes a share of it which suits the
    matrices' widths. To choose its rate, put its tensors in a group with an lr of their own.

    State: a matrix keeps m, which takes 4 bytes a weight in fp32 and 2 in bf16. AdamW's tensors take twice that.
    """

    settings_type = JordanMuonSettings
    matrix_rule = jordan_muon

    def __init__(self, *values: Any, **keywords: Any) -> None:
        self._joined: list[tuple[Group, bool]] = []  # rates are set at the end, as AdamW's group may come first
        super().__init__(*values, **keywords)
        for group, has_rate in vars(self).pop("_joined"):
            self._share_rate(group, has_rate=has_rate)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and param_group.get("use_muon") is False and "weight_decay" in param_group:
            param_group.setdefault("adam_weight_decay", param_group["weight_decay"])
        has_rate = isinstance(param_group, dict) and "lr" in param_group
        super().add_param_group(param_group)
        if "_joined" in vars(self):
            self._joined.append((param_group, has_rate))
        else:
            self._share_rate(param_group, has_rate=has_rate)

    def _share_rate(self, group: Group, *, has_rate: bool) -> None:
        """Lower the rate of the group's AdamW tensors, unless they have a group and a rate of their own."""
        own = self._matrices_in(group)
        if len(own) == len(group["params"]) or (has_rate and not own):
            return
        share = following_share(
            self.defaults, own or [each for g in self.param_groups for each in self._matrices_in(g)]
        )
        if own or isinstance(group["lr"], Tensor):  # a scheduler writes to a tensor, so it must stay
            group[ADAM_SHARE] = share
        elif share != 1:
            group["lr"] = group["lr"] * share
            self._stepper.stalls.admit(group)

    def _matrices_in(self, group: Group) -> list[Shape]:
        settings: SplitSettings = self._core_groups.settings_of(group)
        return [param.shape for param in group["params"] if settings.goes_to_muon(param.shape)]


class Muon_adv(MuonWithAdamW, declaration=advanced.MUON_ADV):
    """Muon with adv_optm's options. With `rms_rescaling` its scale gives the step an RMS of 0.2 lr, about AdamW's.

    State: a matrix keeps m, which takes 4 bytes a weight in fp32 and 2 in bf16. AdamW's tensors take twice that.
    """

    settings_type = MuonSettings
    matrix_rule = muon
