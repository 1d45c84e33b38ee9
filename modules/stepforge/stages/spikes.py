"""Kourkoutas-beta's spike: how far a gradient's last norm stands above its usual level (arXiv 2508.12996)."""

import torch
from torch import Tensor

from stepforge.stages.context import StepContext
from stepforge.stages.lines import COLUMNS, ROWS
from stepforge.stages.maths import TINY
from stepforge.stages.slots import Kind, Slot
from stepforge.stages.stage import Number, WholeTensorStage

_BY_ROWS = (Slot("usual_row_norms", Kind.ROW), Slot("last_row_norms", Kind.ROW))
_BY_COLUMNS = (Slot("usual_column_norms", Kind.COLUMN), Slot("last_column_norms", Kind.COLUMN))


def spike(last: Tensor, usual: Tensor, tiny: Tensor) -> Tensor:
    return last / (last + usual + tiny).clamp(min=TINY)


def warmed(steps: Tensor, warm_up: Tensor, gradual: Tensor) -> Tensor:
    """The share of a spike that acts after so many steps. `gradual` is 1 or 0."""
    return torch.where(steps >= warm_up, 1.0, gradual * steps / warm_up.clamp(min=1))


class LineSpikes(WholeTensorStage):
    """A spike for each rank of a LoRA's matrix, or each of OFT's blocks. It is that of the step before."""

    needs_rows = True

    by_rows: bool
    k_gradual_warmup: Number
    ema_alpha: Number
    tiny_spike: Number
    k_warmup_steps: Number

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _BY_ROWS if self.by_rows else _BY_COLUMNS

    def next_spikes(self, step: StepContext) -> Tensor:
        (usual, last), numbers = self.slots, step.numbers
        share = warmed(step.steps_done.to(step.grad.dtype), numbers["k_warmup_steps"], numbers["k_gradual_warmup"])
        spikes = spike(step[last], step[usual], numbers["tiny_spike"]) * share
        step[last] = (ROWS if self.by_rows else COLUMNS).dot(step.grad, step.grad).sqrt()
        step[usual].lerp_(step[last], 1 - numbers["ema_alpha"])
        return spikes
