"""Lion-K: the family between the sign of an update and its direction."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepforge.rules.stage import TINY, Settings, Shape, Stage, WholeTensorStage, Work, rms, total


def signed_power(values: Tensor, kappa: float) -> Tensor:
    """sign(x) |x|^(kappa - 1)"""
    if kappa == 1:
        return values.sign()
    return values if kappa == 2 else values.abs().pow_(kappa - 1).mul_(values.sign())


def automatic_kappa(shape: Shape) -> float:
    return 2.0 if len(shape) >= 4 else 1.0


@dataclass(frozen=True)
class LionK(Stage):
    """The signed power of u, at an RMS of 1 like the plain sign."""

    kappa: float

    @property
    def elementwise(self) -> bool:
        return self.kappa == 1

    def apply(self, work: Work) -> None:
        work.update = signed_power(work.update, self.kappa)
        if self.kappa != 1:
            work.amplify(1 / rms(work.update).clamp(min=1e-18))


@dataclass(frozen=True)
class Project(WholeTensorStage):
    """AdaMuon's signed power of the momentum. Between 1 and 2 it is scaled to a dual norm of 1."""

    kappa: float

    def apply(self, work: Work) -> None:
        powered = signed_power(work.update, self.kappa)
        if self.kappa not in (1, 2):
            powered = powered / total(powered * work.update).pow(1 - 1 / self.kappa).clamp(min=TINY)
        work.update = powered


@dataclass(frozen=True)
class ProjectByShape(Stage):
    """`Project` with the automatic kappa. The choice is a number, so both kinds of tensor share a graph."""

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        return {"kappa": automatic_kappa(shape)}

    def apply(self, work: Work) -> None:
        work.update = torch.where(work.numbers["kappa"] == 1, work.update.sign(), work.update)
