"""TRAC, OrthoGrad and Lookahead, around any optimizer. They follow pytorch_optimizer 4.1.0."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from stepforge.wrappers.base import Wrapper, innermost
from stepforge.wrappers.lookahead import Lookahead
from stepforge.wrappers.orthograd import OrthoGrad
from stepforge.wrappers.trac import TRAC

__all__ = ["TRAC", "Lookahead", "OrthoGrad", "Wrapper", "innermost", "wrap"]


def wrap(optimizer: Optimizer, settings: Mapping[str, Any]) -> Optimizer:
    """Add the wrappers that `settings` switch on, from the inside out: TRAC, OrthoGrad, Lookahead."""
    if settings["trac"]:
        optimizer = TRAC(optimizer, settings["trac_num_coefs"])
    if settings["orthograd"]:
        optimizer = OrthoGrad(optimizer)
    if settings["lookahead"]:
        optimizer = Lookahead(optimizer, settings["lookahead_k"], settings["lookahead_alpha"])
    return optimizer
