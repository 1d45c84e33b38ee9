"""The rate of the auxiliary AdamW, where it follows Muon's."""

import math
from collections.abc import Iterable, Mapping
from statistics import geometric_mean
from typing import Any

from stepforge.stages.maths import matrix_shape
from stepforge.stages.newton_schulz import aspect_scale
from stepforge.stages.slots import Shape


def following_share(settings: Mapping[str, Any], matrices: Iterable[Shape]) -> float:
    """AdamW's rate over Muon's, at which its steps are about as large as Muon's on these matrices.

    It takes the geometric mean of Muon's RMS over the matrices, and assumes that AdamW's is half of its rate. With
    `rms_rescaling`, Muon's steps already match AdamW's at equal rates.
    """
    sizes = [_step_rms(settings, shape) for shape in matrices]
    return 1.0 if settings.get("rms_rescaling") or not sizes else float(f"{2 * geometric_mean(sizes):.2g}")


def _step_rms(settings: Mapping[str, Any], shape: Shape) -> float:
    """The RMS of Muon's step on one matrix at a rate of 1, without `rms_rescaling`."""
    rows, columns = matrix_shape(shape)
    orthogonal = 1 / math.sqrt(max(rows, columns))
    if settings.get("spectral_normalization") or settings.get("spectral_scaling"):
        return math.sqrt(rows / columns) * orthogonal
    if "ns_steps" not in settings:  # Keller Jordan's Muon
        return aspect_scale(*shape[-2:]) * orthogonal
    is_normalised = settings["normuon_variant"] or "beta2" in settings  # NorMuon or AdaMuon
    return aspect_scale(rows, columns) * (1.0 if is_normalised else orthogonal)
