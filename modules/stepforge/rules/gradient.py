"""Stages that change the gradient before a rule sees it."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from stepforge.rules.stage import Kind, Settings, Shape, Slot, Stage, WholeTensorStage, Work, norm, total


@dataclass(frozen=True)
class ClipGradient(WholeTensorStage):
    """g * min(1, threshold / |g|)"""

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        return {"clip_threshold": settings["clip_threshold"]}

    def apply(self, work: Work) -> None:
        shrink = (work.numbers["clip_threshold"] / norm(work.grad)).clamp(max=1)
        work.grad = work.update = work.grad * shrink


@dataclass(frozen=True)
class OrthoGrad(WholeTensorStage):
    """g - w (w.g) / (w.w), scaled back to g's norm."""

    reads_weight: ClassVar[bool] = True

    def apply(self, work: Work) -> None:
        weight, grad = work.weight, work.grad
        along = total(weight * grad) / (total(weight * weight) + 1e-30)
        across = torch.addcmul(grad, weight, -along)
        length = norm(across)
        # Nothing is left of a gradient that is parallel to the weight, and the ratio would overflow.
        work.grad = work.update = across.mul_(torch.where(length > 0, norm(grad) / length, 0.0))


@dataclass(frozen=True)
class MarsCorrection(Stage):
    """g + gamma beta / (1 - beta) (g - previous g). Summed momentum already carries the 1 / (1 - beta)."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("last_grad", Kind.COPY),)

    def numbers(self, settings: Settings, shape: Shape) -> dict[str, float]:
        beta = settings["beta1"]
        return {"mars": settings["mars_gamma"] * beta / (1 if settings["Simplified_AdEMAMix"] else 1 - beta)}

    def apply(self, work: Work) -> None:
        previous, grad = work.state["last_grad"], work.grad
        work.grad = work.update = (grad - previous).mul_(work.numbers["mars"]).add_(grad)
        previous.copy_(grad)
