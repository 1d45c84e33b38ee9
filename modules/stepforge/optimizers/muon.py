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

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, ClassVar

from torch import Tensor
from typing_extensions import Self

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
from stepforge.options.auxiliary import AUXILIARY
from stepforge.registry import advanced, classic
from stepforge.stages.context import StepContext
from stepforge.stages.descent import ATAN_SCALE
from stepforge.stages.gradient import MarsCorrection, orthogonal_gradient
from stepforge.stages.maths import TINY, matrix_shape, norm
from stepforge.stages.momentum import MOMENTUM_BUFFER, SummedMomentum, momentum
from stepforge.stages.newton_schulz import Orthogonalise, aspect_scale, jordan_iteration
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.settings import ShapingSettings
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.spectral import power_iteration, scaling_for
from stepforge.stages.stage import Number, Stage, WholeTensorStage
from stepforge.stages.tags import Tags

_ROW_SQUARES = Slot("normuon_v", Kind.ROW)
_RIGHT_VECTOR = Slot("spectral_v", Kind.COLUMN)
_ADAMS_RMS = 0.2  # about that of AdamW's update
_SHARED_WITH_ADAM = (
    "lr",
    "cautious_wd",
    "stochastic_rounding",
    "vector_reshape",
    "compiled_optimizer",
    "master_weights",
    "kahan_sum",
    "centered_wd",
    "centered_wd_mode",
    "scaled_wd",
    "decay_lr",
)


# Settings


def is_matrix(shape: Shape) -> bool:
    return len(shape) >= 2 and min(matrix_shape(shape)) > 1


def following_share(settings: Mapping[str, Any], matrices: Iterable[Shape]) -> float:
    """AdamW's rate over Muon's, at which its steps are about as large as Muon's on these matrices.

    A step of AdamW has an RMS of 0.2 to 1 times its rate. `rms_rescaling` is made for equal rates.
    """
    sizes = [_step_rms(settings, shape) for shape in matrices]
    return 1.0 if settings.get("rms_rescaling") or not sizes else float(f"{2 * geometric_mean(sizes):.2g}")


def _step_rms(settings: Mapping[str, Any], shape: Shape) -> float:
    """At a rate of 1, without `rms_rescaling`."""
    rows, columns = matrix_shape(shape)
    orthogonal = 1 / math.sqrt(max(rows, columns))
    if settings.get("spectral_normalization") or settings.get("spectral_scaling"):
        return math.sqrt(rows / columns) * orthogonal
    if "ns_steps" not in settings:
        return aspect_scale(*shape[-2:]) * orthogonal
    is_normalised = settings["normuon_variant"] or "beta2" in settings
    return aspect_scale(rows, columns) * (1.0 if is_normalised else orthogonal)


class SplitSettings(ShapingSettings):
    """Which tensors go to Muon, and the settings of the AdamW that takes the rest."""

    use_muon: bool | None
    optim_type: str | None
    auxiliary: AdamSettings
    rms_rescaling: bool = False
    polar_express: bool = False
    muon_lr: float | None = None  # these two are given to `try_step`
    adamw_lr: float | None = None

    @classmethod
    def reads(cls, name: str) -> bool:
        return AdamSettings.reads(name.removeprefix(AUXILIARY)) if name.startswith(AUXILIARY) else super().reads(name)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        auxiliary = {key.removeprefix(AUXILIARY): value for key, value in values.items() if key.startswith(AUXILIARY)}
        auxiliary |= {key: values[key] for key in _SHARED_WITH_ADAM if key in values}
        auxiliary["lr"] *= values.get(ADAM_SHARE) or 1.0
        return super().read({**values, "auxiliary": AdamSettings.read(auxiliary)})

    def for_tensor(self, shape: Shape, tags: Tags) -> Self:
        auxiliary = self.auxiliary.for_tensor(shape, tags)
        return self if auxiliary is self.auxiliary else replace(super().for_tensor(shape, tags), auxiliary=auxiliary)

    @property
    def is_muon_group(self) -> bool:
        return self.optim_type != "adam" if self.use_muon is None else self.use_muon

    def goes_to_muon(self, shape: Shape) -> bool:
        return self.is_muon_group and is_matrix(shape)


class JordanMuonSettings(SplitSettings):
    momentum: float


class AdvancedMuonSettings(SplitSettings):
    """What Muon_adv and AdaMuon_adv have in common."""

    beta1: float
    nesterov: bool
    nesterov_coef: float | None
    Simplified_AdEMAMix: bool
    alpha_grad: float
    approx_mars: bool
    mars_gamma: float
    ns_steps: int
    ns_eps: float
    ns_coeffs: list[float]
    accelerated_ns: bool
    cns_a_bound: float | None
    low_rank_ortho: bool
    ortho_rank: int
    normuon_variant: bool
    n_layers: int
    spectral_scaling: bool = False
    base_lr: float


class MuonSettings(AdvancedMuonSettings):
    beta2_normuon: float
    normuon_eps: float


# Stages


class NorMuon(WholeTensorStage):
    """Divide each row by the root of its running mean square."""

    needs_rows = True
    slots = (_ROW_SQUARES,)

    beta: Number
    eps: Number

    def numbers(self) -> dict[str, float]:
        return {"row_rate": 1 - self.beta, "row_eps": max(self.eps, TINY)}

    def apply(self, step: StepContext) -> None:
        squares = (step.update * step.update).mean(2, keepdim=True)
        average = step[_ROW_SQUARES].lerp_(squares, step.numbers["row_rate"])
        step.update = step.update * (1 / (average.sqrt() + step.numbers["row_eps"]))


class Rescale(WholeTensorStage):
    """Multiply the update by `target`, or with `to_norm` set its norm to that."""

    target: Number
    to_norm: bool

    def apply(self, step: StepContext) -> None:
        target = step.numbers["target"]
        step.amplify(target / norm(step.update).clamp(min=1e-8) if self.to_norm else target)


class SpectralRescale(WholeTensorStage):
    """Set the update's spectral norm to root(rows / columns), estimated by one power iteration a step."""

    multiplies_matrices = True
    needs_rows = True
    slots = (_RIGHT_VECTOR,)

    def apply(self, step: StepContext) -> None:
        update = step.update.to(step[_RIGHT_VECTOR].dtype)
        rows, columns = update.shape[1:]
        power_iteration(step, _RIGHT_VECTOR, lambda vector: vector @ update.mT @ update, least=0.5)
        step.update = update * (math.sqrt(rows / columns) / norm(step[_RIGHT_VECTOR] @ update.mT).clamp(min=1e-12))


# Rules


def jordan_muon(settings: JordanMuonSettings, shape: Shape) -> Rule:
    """The scale comes from the last two dimensions, so a convolution's is that of its kernel."""
    return assemble(
        settings,
        momentum(settings.momentum, nesterov=True, slot=MOMENTUM_BUFFER),
        jordan_iteration(1e-7, damped=True, polar_express=settings.polar_express),
        scale=aspect_scale(*shape[-2:]),
    )


def advanced_muon(
    settings: AdvancedMuonSettings, shape: Shape, before: Stage | None, *after: Stage | None, atan2: bool = False
) -> Rule:
    """`before` and `after` go round the orthogonalisation."""
    (rows, columns), spectral, beta = matrix_shape(shape), settings.spectral_normalization, settings.beta1
    average: Stage = momentum(beta, nesterov=settings.nesterov, share=settings.nesterov_coef, slot=MOMENTUM_BUFFER)
    if settings.Simplified_AdEMAMix:
        average = SummedMomentum(beta, settings.alpha_grad, MOMENTUM_BUFFER)
    target = _ADAMS_RMS * math.sqrt(rows * columns) if settings.rms_rescaling else aspect_scale(rows, columns)
    rescale: Stage = (
        scaling_for(shape, settings.tags) if settings.spectral_scaling else Rescale(target, settings.rms_rescaling)
    )
    if spectral:
        # Decay follows the schedule but not the rate's size, and epsilon follows the layer's size.
        decay = settings.weight_decay / columns / (settings.base_lr or 1)
        settings = replace(settings, weight_decay=decay, ns_eps=math.sqrt(columns / rows) / settings.n_layers)
    a, b, c = settings.ns_coeffs
    return assemble(
        settings,
        MarsCorrection(settings.mars_gamma, beta, settings.Simplified_AdEMAMix) if settings.approx_mars else None,
        orthogonal_gradient(settings, shape),
        average,
        before,
        Orthogonalise(
            steps=settings.ns_steps,
            coefficients=None if settings.accelerated_ns else (a, b, c),
            eps=settings.ns_eps,
            damped=spectral,
            least=settings.cns_a_bound,
            rank=settings.ortho_rank if settings.low_rank_ortho else 0,
            polar_express=settings.polar_express,
        ),
        *after,
        SpectralRescale() if spectral else rescale,
        scale=ATAN_SCALE if atan2 and not settings.spectral_scaling else 1.0,
    )


def muon(settings: MuonSettings, shape: Shape) -> Rule:
    by_rows = NorMuon(settings.beta2_normuon, settings.normuon_eps) if settings.normuon_variant else None
    return advanced_muon(settings, shape, None, by_rows)


# The split between Muon and AdamW


class _OptimType(Tracker):
    """OneTrainer's label for a group, and the share of its rate that AdamW takes."""

    group_keys = ("optim_type", ADAM_SHARE)

    def admit(self, groups: Groups, group: Group) -> None:
        if group.get("optim_type") not in (None, "muon", "adam"):
            raise ConfigError(f"optim_type must be 'muon' or 'adam', not {group['optim_type']!r}.")


class _AuxiliaryKourkoutas(Kourkoutas):
    """Only AdamW's tensors have a beta2 to adapt."""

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
        return steady_step(_ADAMS_RMS if settings.rms_rescaling else matrix_shape(param.shape)[1] ** -0.5)


class MuonWithAdamW(CoreOptimizer):
    """A subclass gives the rule for matrices."""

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
        self._joined: list[tuple[Group, bool]] = []  # until all have come, as AdamW's group may be the first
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
        own = self._matrices_in(group)
        if len(own) == len(group["params"]) or (has_rate and not own):
            return
        share = following_share(
            self.defaults, own or [each for g in self.param_groups for each in self._matrices_in(g)]
        )
        if own or isinstance(group["lr"], Tensor):  # a tensor's owner goes on writing to it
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
