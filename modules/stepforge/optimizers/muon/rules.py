"""The stages and rules by which Muon steps a matrix."""

import math
from dataclasses import replace

from stepforge.optimizers.muon.settings import AdvancedMuonSettings, JordanMuonSettings, MuonSettings
from stepforge.stages.context import StepContext
from stepforge.stages.descent import ATAN_SCALE
from stepforge.stages.gradient import MarsCorrection, orthogonal_gradient
from stepforge.stages.maths import TINY, matrix_shape, norm
from stepforge.stages.momentum import MOMENTUM_BUFFER, SummedMomentum, momentum
from stepforge.stages.newton_schulz import Orthogonalise, aspect_scale, jordan_iteration
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.spectral import power_iteration, scaling_for
from stepforge.stages.stage import Number, Stage, WholeTensorStage

_ROW_SQUARES = Slot("normuon_v", Kind.ROW)
_RIGHT_VECTOR = Slot("spectral_v", Kind.COLUMN)
ADAMS_RMS = 0.2  # about that of AdamW's update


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


def jordan_muon(settings: JordanMuonSettings, shape: Shape) -> Rule:
    """Keller Jordan's rule. The scale comes from the last two dimensions, which in a convolution are its kernel."""
    return assemble(
        settings,
        momentum(settings.momentum, nesterov=True, slot=MOMENTUM_BUFFER),
        jordan_iteration(1e-7, damped=True, polar_express=settings.polar_express),
        scale=aspect_scale(*shape[-2:]),
    )


def advanced_muon(
    settings: AdvancedMuonSettings, shape: Shape, before: Stage | None, *after: Stage | None, atan2: bool = False
) -> Rule:
    """adv_optm's rule, with the stages `before` and `after` on either side of the orthogonalisation."""
    (rows, columns), spectral, beta = matrix_shape(shape), settings.spectral_normalization, settings.beta1
    average: Stage = momentum(beta, nesterov=settings.nesterov, share=settings.nesterov_coef, slot=MOMENTUM_BUFFER)
    if settings.Simplified_AdEMAMix:
        average = SummedMomentum(beta, settings.alpha_grad, MOMENTUM_BUFFER)
    target = ADAMS_RMS * math.sqrt(rows * columns) if settings.rms_rescaling else aspect_scale(rows, columns)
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
