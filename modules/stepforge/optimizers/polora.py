"""PoLoRA.

Update rule, for each of a LoRA's two matrices. Both are seen with the rank first, as A and B transposed. A prime marks
the other matrix's value, and |x| is the largest singular value of x:
    m = beta1 m + (1 - beta1) g
    n = beta1 m + (1 - beta1) g
    M = diag(c / max(c) + 1e-4)
    R = (w' M' w'^T + 1e-4 |w' M' w'^T| I)^(-1/2)
    D = R polar(R n M^(-1/2)) M^(-1/2), where polar moves each singular value to 1
    w = w - lr (D / (|D| (|w| + |w'|) scale) + weight_decay w), where scale is the adapter's, alpha / rank
    c = beta2 c + (1 - beta2) (the mean of (R g)^2 over the rank), from 1e-12
    Every other tensor takes AdamW, with the same betas and decay, at auxiliary_lr_ratio times the rate.
    That ratio is 1 in a group that has no pair and a rate of its own below 0.01.

Paper: Ghosh, Parshakova and Gower, "PoLoRA: A Preconditioned Orthogonalized LoRA Optimizer", arXiv 2607.17620.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.stalls import CoreWatch, steady_step
from stepforge.engine.kernel import GRAD_SQ_LIMIT
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.optimizers.adamw import AdamSettings, adamw
from stepforge.registry import classic
from stepforge.stages.context import StepContext
from stepforge.stages.grams import DAMPING, gram, inverse_root, over_trace, spectral_norm
from stepforge.stages.maths import TINY, log_of, matrix_shape
from stepforge.stages.momentum import MOMENTUM_BUFFER, momentum
from stepforge.stages.paired import Factors, PairStage, Preparation, jointly
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number

_INPUTS_CURVATURE = Slot("input_curvature", Kind.COLUMN, is_average=True)
_OUTPUTS_CURVATURE = Slot("output_curvature", Kind.ROW, is_average=True)
_SQUARES = "pair_squares"
_RATIO = "auxiliary_lr_ratio"
_LEAST = 1e-12  # c's first value, and the floor of whatever is 0 while B is


class PoLoRASettings(AdamSettings):
    auxiliary_lr_ratio: float
    adapter_scale: float | None

    @property
    def scale(self) -> float:
        return self.adapter_scale or self.tags.pair_scale or 1.0


class PreconditionPair(PairStage):
    """u = D / (|D| (|w| + |w'|) scale), so that a step changes the adapted weight by about the rate at the most."""

    wants = (_SQUARES,)

    is_rank_last: bool
    beta: Number
    scale: Number

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (_OUTPUTS_CURVATURE if self.is_rank_last else _INPUTS_CURVATURE,)

    def numbers(self) -> dict[str, float]:
        return {"curvature_rate": 1 - self.beta, "log_curvature_beta": log_of(self.beta), "per_scale": 1 / self.scale}

    def prepare(self, factors: Factors) -> Preparation:
        spread, plain, weighted, per_scale = self._read_weights(factors.stored())
        length = yield jointly(spectral_norm, plain)
        length = length + (yield factors.partners(length))
        root = yield factors.partners((yield jointly(partial(inverse_root, least_damping=_LEAST), weighted)))
        unit_root = yield jointly(over_trace, root)  # D ignores R's size, and squares of the true one could overflow
        squares, wide = self._read_gradient(factors.incoming(), root, unit_root)
        # One damped root leaves the small singular values small. A second one, from a new Gram matrix, raises them.
        first = yield jointly(inverse_root, gram(wide.mul_(spread)))
        wide = _product(first, wide)
        second = yield jointly(_times_inverse_root, unit_root, gram(wide))
        wide.mul_(spread)
        direction = _product(second, wide).mT if self.is_rank_last else second @ wide
        del wide
        divisor = yield jointly(_divisor, gram(self._rank_first(direction)), length)
        return direction.mul_(per_scale / divisor), {_SQUARES: self._rank_first(squares)}

    def apply(self, step: StepContext) -> None:
        step[self.slots[0]].lerp_(step.given[_SQUARES], step.numbers["curvature_rate"])

    def _rank_first(self, stack: Tensor) -> Tensor:
        return stack.mT if self.is_rank_last else stack

    def _read_weights(self, step: StepContext) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """M^(-1/2) scaled to at most 1, w w^T, w M w^T, and 1 / scale."""
        start = torch.exp(step.steps_done * step.numbers["log_curvature_beta"]) * _LEAST  # the slot itself starts at 0
        curvature = self._rank_first(step[self.slots[0]]) + start.clamp_(min=TINY)
        root_metric = curvature.div_(curvature.amax(2, keepdim=True)).add_(DAMPING).sqrt_()
        weight = self._rank_first(step.weight)
        return DAMPING**0.5 / root_metric, gram(weight), gram(weight.mul_(root_metric)), step.numbers["per_scale"]

    def _read_gradient(self, step: StepContext, root: Tensor, unit_root: Tensor) -> tuple[Tensor, Tensor]:
        squares = (root @ self._rank_first(step.grad)).square_().mean(1, keepdim=True)
        return squares.clamp_(max=GRAD_SQ_LIMIT), _product(unit_root, self._rank_first(step.update))


def _product(small: Tensor, wide: Tensor) -> Tensor:
    """small @ wide, with the rank last in memory, which is faster."""
    return (wide.mT @ small.mT).mT


def _times_inverse_root(left: Tensor, grams: Tensor) -> Tensor:
    return left @ inverse_root(grams)


def _divisor(grams: Tensor, length: Tensor) -> Tensor:
    return spectral_norm(grams).clamp_(min=_LEAST) * length.clamp(min=_LEAST)


def polora(settings: PoLoRASettings, shape: Shape) -> Rule:
    if not settings.tags.is_paired:
        return adamw(replace(settings, lr=settings.lr * settings.auxiliary_lr_ratio), shape)
    return assemble(
        settings,
        momentum(settings.beta1, nesterov=True, slot=MOMENTUM_BUFFER),  # not AdamW's, so a change of role starts afresh
        PreconditionPair(settings.tags.rank_axis == 1, settings.beta2, settings.scale),
    )


def _full_rate(group: Group) -> float:
    return float(group.get("initial_lr") or group["lr"])


class _PairWatch(CoreWatch[PoLoRASettings]):
    def step_over_rate(self, param: Tensor, weights: Tensor, settings: PoLoRASettings) -> float:
        if not settings.tags.is_paired:
            return settings.auxiliary_lr_ratio
        return steady_step(max(matrix_shape(param.shape)) ** -0.5 / settings.scale)  # |A| + |B| starts near 1


class PoLoRA(CoreOptimizer, declaration=classic.POLORA):
    """Steps the two matrices of each LoRA or DoRA together. It finds them by their modules, names or tags.

    The rate is about the most that a step changes a layer's weight, in spectral norm, whatever the rank and alpha.
    `role_of` gives "polora" or "adamw".

    State: a pair keeps m, which takes 4 bytes a weight in fp32 and 2 in bf16, and c, which adds one part in the rank.
    AdamW's tensors take twice as much.
    """

    settings_type = PoLoRASettings
    rule = polora
    stall_watch = _PairWatch

    def __init__(self, *values: Any, **keywords: Any) -> None:
        self._is_being_built = True  # its groups' rates are judged at the end, as a pair's group may come last
        super().__init__(*values, **keywords)
        del self._is_being_built
        groups = self._core_groups
        if groups.pairs.all[0].cancels():  # one start serves all layers
            raise ConfigError(
                "PoLoRA would hardly move this LoRA, because its matrices start so that they cancel, as with PEFT's "
                "init_lora_weights='orthogonal'. Start from B = 0 as usual, or choose another optimizer."
            )
        self._keep_own_rates(self.param_groups)
        tensors: list[PoLoRASettings] = [groups.settings_for(member.owner) for member in groups.index.members]
        if others := [each.lr * each.auxiliary_lr_ratio for each in tensors if not each.tags.is_paired]:
            rates = ", ".join(dict.fromkeys(f"{rate:g}" for rate in sorted(others)))
            note(f"PoLoRA gets {len(tensors) - len(others)} tensors; AdamW gets {len(others)} at rate {rates}.")
        if any(each.tags.is_paired and not (each.adapter_scale or each.tags.pair_scale) for each in tensors):
            note("PoLoRA cannot read a LoRA's alpha, and takes it to equal the rank. If not, set adapter_scale.")

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if "_is_being_built" not in vars(self):
            self._keep_own_rates([param_group])

    def _keep_own_rates(self, added: Iterable[Group]) -> None:
        """Give AdamW the whole rate of a group that has no pair and a rate of its own, as an embedding's has."""
        groups = self._core_groups
        paired = [group for group in groups if any(groups.tags_of(param).is_paired for param in group["params"])]
        theirs = {_full_rate(group) for group in paired}
        for group in added:
            rate = _full_rate(group)
            if rate not in theirs and rate < classic.LEAST_PAIRS_RATE and group[_RATIO] == self.defaults[_RATIO]:
                group[_RATIO] = 1.0

    @classmethod
    def role(cls, settings: PoLoRASettings, shape: Shape) -> str:
        return "polora" if settings.tags.is_paired else "adamw"
