"""Stages that change the gradient before the rest of a rule sees it."""

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.lines import Lines
from stepforge.stages.maths import is_tall, norm, total, without_part_along
from stepforge.stages.settings import ShapingSettings
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage, WholeTensorStage

LAST_GRAD = Slot("last_grad", Kind.COPY)


class Negate(Stage):
    """-g, for `maximize`."""

    def apply(self, step: StepContext) -> None:
        step.grad = step.update = -step.grad


class CoupledDecay(Stage):
    """g + decay w"""

    reads_weight = True

    coupled_decay: Number

    def apply(self, step: StepContext) -> None:
        step.grad = step.update = torch.addcmul(step.grad, step.weight, step.numbers["coupled_decay"])


class Centralise(WholeTensorStage):
    """Take each output's mean out of its row."""

    needs_rows = True

    def apply(self, step: StepContext) -> None:
        step.grad = step.update = step.grad - step.grad.mean(2, keepdim=True)


class ClipGradient(WholeTensorStage):
    """u * min(1, max_norm / |u|). With `keeps_grad`, later masks compare with the unclipped gradient."""

    max_norm: Number
    keeps_grad: bool = False

    def apply(self, step: StepContext) -> None:
        step.update = step.update * (step.numbers["max_norm"] / norm(step.update)).clamp(max=1)
        if not self.keeps_grad:
            step.grad = step.update


def orthogonal_part(weight: Tensor, grad: Tensor) -> Tensor:
    """OrthoGrad: g - w (w.g) / (w.w), scaled back to the norm of g.

    The result is zero where only rounding error is left, as in a tensor of one element. The `OrthoGrad` wrapper and the
    stage below both use it.
    """
    least_share = 4 * torch.finfo(grad.dtype).eps
    across = without_part_along(weight, grad)
    length, whole = norm(across), norm(grad)
    return across.mul_(torch.where(length <= least_share * whole.nan_to_num(0, 0), 0.0, whole / length))


class ProjectOutWeights(WholeTensorStage):
    """Replace the gradient by its `orthogonal_part`, or with `of_update` the update alone."""

    reads_weight = True

    of_update: bool = False
    weights: Slot | None = None  # a second set of weights, to use in place of the model's

    def apply(self, step: StepContext) -> None:
        weight = step.weight if self.weights is None else step[self.weights]
        step.update = orthogonal_part(weight, step.update if self.of_update else step.grad)
        if not self.of_update:
            step.grad = step.update


class ProjectOutWeightsByLines(WholeTensorStage):
    """Iterative OrthoGrad: project the long lines and the short lines in turn, three times. Each keeps its norm."""

    needs_rows = True
    reads_weight = True

    tall: bool

    def apply(self, step: StepContext) -> None:
        grad = step.grad
        turns = [(lines, lines.norms(grad)) for lines in Lines.long_first(self.tall)]
        for lines, norms in turns * 3:
            grad = lines.across(step.weight, grad, norms, overshoot=1.01)
        step.grad = step.update = grad
        if "grad_sq" in step.tally:
            step.tally["grad_sq"] = total(grad * grad)


def orthogonal_gradient(settings: ShapingSettings, shape: Shape) -> Stage | None:
    """The stage that the `orthogonal_gradient` setting selects, if any."""
    if settings.orthogonal_gradient == "iterative" and not settings.is_vector(shape):
        return ProjectOutWeightsByLines(is_tall(shape))
    return ProjectOutWeights() if settings.orthogonal_gradient else None


class MarsCorrection(Stage):
    """g + gamma beta / (1 - beta) (g - previous g). A `summed` momentum already carries the 1 / (1 - beta)."""

    slots = (LAST_GRAD,)

    gamma: Number
    beta: Number
    summed: bool = False
    keeps_grad: bool = False

    def numbers(self) -> dict[str, float]:
        return {"mars": self.gamma * self.beta / (1 if self.summed else 1 - self.beta)}

    def apply(self, step: StepContext) -> None:
        previous, grad = step[LAST_GRAD], step.grad
        step.update = (grad - previous).mul_(step.numbers["mars"]).add_(grad)
        previous.copy_(grad)
        if not self.keeps_grad:
            step.grad = step.update
