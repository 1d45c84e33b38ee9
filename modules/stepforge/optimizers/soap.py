"""SOAP.

Update rule, for a matrix. A tensor of more dimensions has a covariance and a basis for each:
    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) (P' g Q)^2, where ' transposes
    u = P ((P' m Q) / (sqrt(v) + eps)) Q', with Adam's bias correction for t - 1 steps
    w = (w - lr u) (1 - lr weight_decay)
    L = shampoo_beta L + (1 - shampoo_beta) g g', and R likewise with g' g
    P and Q are the eigenvectors of L and R. The first step only finds them, and one power iteration renews them
    every precondition_frequency steps.

Paper: Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", arXiv 2409.11321.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stepforge.core.groups import Groups
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base import Tracker
from stepforge.engine.batch import Batch
from stepforge.engine.recipe import Recipe
from stepforge.errors import StepError
from stepforge.registry import classic
from stepforge.stages.bias import StepBias
from stepforge.stages.context import StepContext
from stepforge.stages.maths import on_any_device, orthonormal, rms
from stepforge.stages.momentum import Momentum
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.second_moment import Normalise, SecondMoment
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage, WholeTensorStage

_MOST_DIMENSIONS = 8
_COVARIANCES = [Slot(f"covariance_{dim}", Kind.SHAPED) for dim in range(_MOST_DIMENSIONS)]
_BASES = [Slot(f"basis_{dim}", Kind.SHAPED, needs_first_step=True) for dim in range(_MOST_DIMENSIONS)]


class SoapSettings(Settings):
    beta1: float
    beta2: float
    eps: float
    shampoo_beta: float | None
    precondition_frequency: int
    max_precondition_dim: int
    merge_dims: bool
    precondition_1d: bool
    use_bias_correction: bool
    normalize_gradient: bool


class RotatedAdam(WholeTensorStage):
    """Adam's three stages, with m kept in the weights' space and v in the eigenbasis.

    Whether to find or renew a basis is decided on the CPU, from `known_steps`. That holds each tensor's step count, or
    -1 where neither can be due.
    """

    multiplies_matrices = True
    wants = ("known_steps",)

    momentum: Momentum
    second_moment: SecondMoment
    normalise: Normalise
    shampoo_beta: Number
    shape: Shape
    rotated: tuple[int, ...]  # the dimensions that have a basis
    interval: int

    @property
    def slots(self) -> tuple[Slot, ...]:
        squares = [
            replace(slots[dim], shape=(self.shape[dim],) * 2)
            for dim in self.rotated
            for slots in (_COVARIANCES, _BASES)
        ]
        return *self.momentum.slots, *self.second_moment.slots, *squares

    def numbers(self) -> dict[str, float]:
        adams = self.momentum.numbers() | self.second_moment.numbers() | self.normalise.numbers()
        return {**adams, "shampoo_rate": 1 - self.shampoo_beta}

    def apply(self, step: StepContext) -> None:
        step.update = self._turn(step, step.grad)
        self.second_moment.apply(step)
        step.update = step.grad
        self.momentum.apply(step)
        step.update = self._turn(step, step.update)
        self.normalise.apply(step)
        step.update = self._turn(step, step.update, back=True)
        self._follow_gradient(step)

    def _follow_gradient(self, step: StepContext) -> None:
        counts, squares = step.given["known_steps"].tolist(), step[self.second_moment.slot]
        for dim in self.rotated:
            lines = self._lines(step.grad, dim).flatten(2)
            covariance = self._square(step, _COVARIANCES, dim).lerp_(lines @ lines.mT, step.numbers["shampoo_rate"])
            basis = self._square(step, _BASES, dim)
            for member, count in enumerate(counts):
                if count >= 0 and count % self.interval == 0:
                    finite = covariance[member].nan_to_num(0, 0, 0)  # a skipped tensor's result is not stored
                    if count == 0:
                        basis[member] = on_any_device(_eigenvectors, finite)
                    else:
                        _renew(finite, basis[member], self._lines(squares, dim)[member])

    def _square(self, step: StepContext, slots: list[Slot], dim: int) -> Tensor:
        return step[slots[dim]].view(-1, self.shape[dim], self.shape[dim])

    def _lines(self, values: Tensor, dim: int) -> Tensor:
        """A view with `dim` just after the batch, and at least one dimension after that."""
        return values.view(-1, *self.shape, 1).movedim(dim + 1, 1)

    def _turn(self, step: StepContext, values: Tensor, *, back: bool = False) -> Tensor:
        for dim in self.rotated:
            basis, lines = self._square(step, _BASES, dim), self._lines(values, dim)
            turned = (basis if back else basis.mT) @ lines.flatten(2)
            values = turned.view(lines.shape).movedim(1, dim + 1).reshape(values.shape).contiguous()
        return values


def _eigenvectors(covariance: Tensor) -> Tensor:
    """In order of falling eigenvalue."""
    shifted = covariance + 1e-30 * torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
    try:
        vectors: Tensor = torch.linalg.eigh(shifted).eigenvectors
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        vectors = torch.linalg.eigh(shifted.double()).eigenvectors
    return vectors.flip(1)


def _renew(covariance: Tensor, basis: Tensor, squares: Tensor) -> None:
    """One orthogonal iteration, in place. The vectors are sorted by eigenvalue, and v is reordered to match."""
    product = covariance @ basis
    order = (basis * product).sum(0).argsort(descending=True, stable=True)
    squares.copy_(squares.index_select(0, order))
    basis.copy_(orthonormal(product.index_select(1, order)))


class SoapStep(Stage):
    """Leave the weights unchanged in the first step. SOAP decays after the update, so decay shrinks the update too."""

    normalises: bool

    @property
    def elementwise(self) -> bool:
        return not self.normalises

    def apply(self, step: StepContext) -> None:
        if self.normalises:
            step.amplify(1 / (rms(step.update) + step.numbers["eps"]))  # Normalise's
        step.lr = step.lr * (step.steps_done > 0)
        step.amplify(1 + step.lr * step.numbers["minus_decay"])  # Descend's


def _merged(shape: Shape, most: int) -> Shape:
    """Join neighbouring dimensions for as long as their product stays within `most`."""
    sizes = [1]
    for size in shape:
        if sizes[-1] == 1 or sizes[-1] * size <= most:
            sizes[-1] *= size
        else:
            sizes.append(size)
    return tuple(sizes)


def soap(settings: SoapSettings, shape: Shape) -> Rule:
    most, rotates = settings.max_precondition_dim, len(shape) > 1 or settings.precondition_1d
    sizes = _merged(shape, most) if settings.merge_dims else tuple(shape)
    if len(sizes) > _MOST_DIMENSIONS:
        raise StepError(f"SOAP takes tensors of up to {_MOST_DIMENSIONS} dimensions, not {tuple(shape)}.")
    return assemble(
        settings,
        RotatedAdam(
            Momentum(settings.beta1, waits=True),
            SecondMoment(settings.beta2, waits=True),
            Normalise(settings.eps),
            shampoo_beta=settings.beta2 if settings.shampoo_beta is None else settings.shampoo_beta,
            shape=sizes,
            rotated=tuple(dim for dim, size in enumerate(sizes) if rotates and 1 < size <= most),
            interval=settings.precondition_frequency,
        ),
        SoapStep(settings.normalize_gradient),
        StepBias(settings.beta1, settings.beta2, lag=1) if settings.use_bias_correction else None,
    )


class BasisSchedule(Tracker):
    """Reads step counts from the device only when a new basis may be due."""

    supplies = "known_steps"

    def __init__(self) -> None:
        # By parameter index, a lower bound on the calls until a basis is due. Skipped steps only delay that. It is
        # valid for one recipe and one tensor of steps, which a load, a reset or an edit of the groups replaces.
        self._not_due: dict[int, tuple[Recipe, Tensor, int]] = {}

    def supply(self, groups: Groups, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        own = batch.items[0].recipe
        interval = next(stage.interval for stage in own.stages if isinstance(stage, RotatedAdam))
        steps = {member.index: groups.state_in_step[member.owner]["step"] for member in batch.members}
        known = [self._not_due.get(index, (None, None, 0)) for index in steps]
        if all(
            recipe is own and seen is step and calls > 0
            for (recipe, seen, calls), step in zip(known, steps.values(), strict=True)
        ):
            counts, left = [-1] * len(known), [calls - 1 for *_, calls in known]
        else:
            counts = steps_done().view(-1).tolist()
            left = [max(0, -count % interval - 1) for count in counts]
        self._not_due |= {index: (own, steps[index], calls) for index, calls in zip(steps, left, strict=True)}
        return torch.tensor(counts, device="cpu")


class SOAP(CoreOptimizer, declaration=classic.SOAP):
    """Adam in the eigenbasis of Shampoo's covariances, as in pytorch_optimizer.

    State: for a square matrix, 24 bytes a weight in fp32 and 20 in bf16. That is m and v, and 8 n^2 bytes for each
    dimension of a length n up to `max_precondition_dim`.
    """

    settings_type = SoapSettings
    rule = soap
    trackers = (BasisSchedule,)
