"""Keeps the replicas of a DistributedDataParallel equal when parameters step during the backward pass.

DDP delivers the mean gradients only as that pass ends. To step sooner, we switch its averaging off and do our own.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from stepforge.core.backward import BackwardEnd
from stepforge.engine.shards import HOST, Collectives, carrier
from stepforge.errors import ConfigError, StepError
from stepforge.notices import note_once
from stepforge.utils.commands import own_command
from stepforge.utils.models import instances_of
from stepforge.utils.ranks import has_ranks

_PRIME = 2**31 - 1


def refuse_own_hooks(params: Iterable[Tensor]) -> None:
    """Raise `StepError` in a gradient hook, if DDP has yet to average these parameters' gradients."""
    if torch._C._current_autograd_node() is None or not has_ranks():
        return
    ids = set(map(id, params))
    for ddp in _in_pass(torch._C._current_graph_task_id()):
        # A communication hook may step with gradients that it has averaged.
        if ddp.require_backward_grad_sync and not ddp._comm_hooks and not ids.isdisjoint(map(id, _synced_by(ddp))):
            raise StepError(
                "A gradient hook steps the optimizer before DDP has averaged the gradients, so each GPU would train a "
                "model of its own. Step after the backward pass, or use stepforge.install_fused_back_pass. For "
                f"kohya's scripts, run `{own_command('attach', 'sd-scripts')}`, or the same for musubi-tuner."
            )


@lru_cache(maxsize=1)
def _in_pass(_task: int) -> WeakSet[Any]:
    """Searched once in a backward pass, since a trainer may have an optimizer for each tensor."""
    return WeakSet(instances_of(DistributedDataParallel))


def replicating(params: Iterable[Tensor]) -> list[Any]:
    """The DDP modules that hold any of these parameters. It searches the whole program."""
    ids, found = set(map(id, params)), instances_of(DistributedDataParallel) if has_ranks() else []
    return [ddp for ddp in found if not ids.isdisjoint(map(id, _synced_by(ddp)))]


def _synced_by(ddp: Any) -> list[Tensor]:
    params: list[Tensor] = ddp._module_parameters
    return params


class Replicas:
    """The DDP modules that hold some parameters. Without any, every method does nothing."""

    def __init__(self) -> None:
        self.modules: list[Any] = []
        self._switched_off: list[Any] = []
        self._numbers: dict[int, int] = {}  # by a parameter's id, and alike on all ranks
        self._digest = 0  # of the order in which this pass's gradients came
        self._is_first_pass = True
        self._collectives = Collectives()

    @property
    def averages_early(self) -> bool:
        """Whether a hook may use `average`. If not, it must wait for the end of the pass."""
        return len(self._switched_off) == len(self.modules) and not self.ddp_averages

    @property
    def ddp_averages(self) -> bool:
        """Whether DDP averages any gradients in this pass."""
        return any(ddp.require_backward_grad_sync for ddp in self.modules)

    @property
    def ddp_averages_all(self) -> bool:
        return bool(self.modules) and all(ddp.require_backward_grad_sync for ddp in self.modules)

    def find(self, params: Sequence[Tensor]) -> None:
        """Search the program for the modules."""
        self.modules = replicating(params)
        if len({tuple(dist.get_process_group_ranks(ddp.process_group)) for ddp in self.modules}) > 1:
            raise ConfigError("These parameters are replicated over different ranks. Give each part its own optimizer.")
        synced = {id(param) for ddp in self.modules for param in _synced_by(ddp)}
        self._numbers = {id(param): number for number, param in enumerate(params, 1) if id(param) in synced}
        self._numbers |= dict.fromkeys(synced - self._numbers.keys(), 0)  # the optimizer may get them later

    def _objection(self, hooked: Collection[int]) -> str | None:
        """Why DDP must go on averaging, if only the parameters with these ids have our hooks."""
        for ddp in self.modules:
            reasons = {
                "static_graph": ddp.static_graph,
                "find_unused_parameters": ddp.find_unused_parameters,
                "a communication hook": ddp._comm_hooks,
                "Join": ddp._join_config.enable,
                "parameters that this optimizer does not train": any(
                    param.requires_grad and id(param) not in hooked for param in _synced_by(ddp)
                ),
            }
            if reason := next(filter(reasons.get, reasons), None):
                return reason
        return None

    def take_over_if_safe(self, hooked: Collection[int]) -> None:
        """Call it between passes."""
        if (reason := self._objection(hooked)) is None:
            self.take_over()
        else:
            self.hand_back()
            note_once(f"DDP has {reason}, so the fused back pass must wait for it, and saves no memory.")

    def take_over(self) -> None:
        """Switch DDP's averaging off. It still broadcasts its buffers."""
        self._switched_off = self.modules
        for ddp in self.modules:
            ddp.require_backward_grad_sync, ddp.require_forward_param_sync = False, True

    def hand_back(self) -> None:
        for ddp in self._switched_off:
            ddp.require_backward_grad_sync = True
        self._switched_off = []

    def average(self, param: Tensor) -> None:
        """Replace the gradient by its mean over the ranks. All must come with their parameters in the same order."""
        if (number := self._numbers.get(id(param))) is not None:
            self._digest = (self._digest * 65599 + number) % _PRIME
            if self._is_first_pass:  # it waits for the device, so later passes are checked only as they end
                self._highest([], param.device, is_last=False)
            self._average(param)

    def finish(self, params: Sequence[Tensor]) -> None:
        """End a pass, and average the gradients that these parameters still have on any rank."""
        if self.modules:
            own, device = [p for p in params if id(p) in self._numbers], _synced_by(self.modules[0])[0].device
            if self._is_first_pass:
                self._highest([], device, is_last=True)
            found = self._highest([param.grad is not None for param in own], device, is_last=True)
            self._digest, self._is_first_pass = 0, False
            for param in (param for param, is_found in zip(own, found, strict=True) if is_found):
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad
                self._average(param)

    @torch.no_grad()
    def _average(self, param: Tensor) -> None:
        grad, group = param.grad, self.modules[0].process_group
        assert grad is not None
        if (mean := self._collectives.sum(grad.mul_(1 / group.size()), group)) is not grad:
            grad.copy_(mean)

    def _highest(self, flags: list[bool], device: torch.device, *, is_last: bool) -> list[int]:
        """Whether any rank has set each flag. Raises `StepError` unless all have had the same gradients so far."""
        group, digest = self.modules[0].process_group, 2 * self._digest + is_last
        values = torch.tensor([digest, -digest, *flags], device=carrier(group, HOST, device))
        dist.all_reduce(values, dist.ReduceOp.MAX, group=group)
        highest, lowest, *found = values.tolist()
        if highest != -lowest:
            raise StepError(
                "The ranks got their gradients in different orders, or for different parameters, so these cannot be "
                "averaged one by one. Give DDP find_unused_parameters=True, or switch the fused back pass off."
                + ("" if self._is_first_pass else " This pass has spoiled the weights, so resume from a checkpoint.")
            )
        return found


class AveragingHooks:
    """For a trainer whose own hooks clip and step. Ours are registered before them, so they see the mean gradient."""

    def __init__(self) -> None:
        self._replicas, self._params = Replicas(), list[Tensor]()
        self._end = BackwardEnd(lambda: self._replicas.finish([]))
        self._has_searched = False

    def add(self, params: Iterable[Tensor]) -> None:
        for param in params if has_ranks() else ():
            if param.requires_grad:
                self._params.append(param)
                param.register_post_accumulate_grad_hook(self._on_gradient)

    def before_forward(self) -> None:
        if self._params and not self._has_searched:
            self._replicas.find(self._params)
            if any(ddp.static_graph for ddp in self._replicas.modules):
                raise ConfigError(
                    "DDP's static_graph cannot go with steps in the backward pass. Switch one of them off."
                )
            self._has_searched = True
        self._replicas.take_over()

    def _on_gradient(self, param: Tensor) -> None:
        self._end.watch()
        self._replicas.average(param)
