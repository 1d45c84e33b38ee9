"""The settings of the Muon classes, and which tensors they leave to AdamW."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import Self

from stepforge.core.group_keys import ADAM_SHARE
from stepforge.optimizers.adamw import AdamSettings
from stepforge.options.auxiliary import AUXILIARY
from stepforge.stages.maths import matrix_shape
from stepforge.stages.settings import ShapingSettings
from stepforge.stages.slots import Shape
from stepforge.stages.tags import Tags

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


def is_matrix(shape: Shape) -> bool:
    """Whether Muon can step this shape, which takes more than one row and more than one column."""
    return len(shape) >= 2 and min(matrix_shape(shape)) > 1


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
