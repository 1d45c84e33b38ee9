"""AdaMuon.

Update rule, for a weight seen as a matrix of its outputs by everything else:
    m = beta1 m + (1 - beta1) g
    o = sign(m), with its singular values moved towards 1 by Newton-Schulz iterations
    v = beta2 v + (1 - beta2) o^2
    u = o / (sqrt(v) + eps), scaled to an RMS of 0.2
    w = w - lr (u + weight_decay w)
    With auto_projection, a convolution takes m in place of its sign. Vectors take AdamW, as they do in Muon_adv.

Paper: "AdaMuon: Adaptive Muon Optimizer", arXiv 2507.11005.
"""

import math

import torch

from stepforge.optimizers.muon.classes import MuonWithAdamW
from stepforge.optimizers.muon.rules import NorMuon, advanced_muon
from stepforge.optimizers.muon.settings import AdvancedMuonSettings
from stepforge.registry import advanced
from stepforge.stages.context import StepContext
from stepforge.stages.maths import TINY, matrix_shape, total
from stepforge.stages.rule import Rule
from stepforge.stages.second_moment import Normalise, SecondMoment
from stepforge.stages.signs import automatic_kappa, signed_power
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage, WholeTensorStage

_SQUARES = Slot("second_momentum_buffer", Kind.POSITIVE)


class AdaMuonSettings(AdvancedMuonSettings):
    beta2: float
    eps: float
    use_atan2: bool
    auto_projection: bool
    kappa_p: float


class Project(WholeTensorStage):
    """The signed power of the momentum. Between 1 and 2 it is scaled to a dual norm of 1."""

    kappa: float

    def apply(self, step: StepContext) -> None:
        powered = signed_power(step.update, self.kappa)
        if self.kappa not in (1, 2):
            powered = powered / total(powered * step.update).pow(1 - 1 / self.kappa).clamp(min=TINY)
        step.update = powered


class ProjectByShape(Stage):
    """`Project` with a kappa of 1 or 2. The choice is a number, so both kinds of tensor share a kernel."""

    kappa: Number

    def apply(self, step: StepContext) -> None:
        step.update = torch.where(step.numbers["kappa"] == 1, step.update.sign(), step.update)


def adamuon(settings: AdaMuonSettings, shape: Shape) -> Rule:
    project = ProjectByShape(automatic_kappa(shape)) if settings.auto_projection else Project(settings.kappa_p)
    rows, columns = matrix_shape(shape)
    eps = 1 / math.sqrt(rows * columns) / settings.n_layers if settings.spectral_normalization else settings.eps
    if settings.normuon_variant:
        return advanced_muon(settings, shape, project, NorMuon(settings.beta2, settings.eps))
    after = SecondMoment(settings.beta2, _SQUARES), Normalise(eps, settings.use_atan2)
    return advanced_muon(settings, shape, project, *after, atan2=settings.use_atan2)


class AdaMuon_adv(MuonWithAdamW, declaration=advanced.ADAMUON_ADV):
    """Muon on the momentum's sign, with a second moment after the orthogonalisation.

    State: a matrix keeps m and v, which take 8 bytes a weight in fp32 and 4 in bf16. With `normuon_variant`, v is one
    number a row.
    """

    settings_type = AdaMuonSettings
    matrix_rule = adamuon
