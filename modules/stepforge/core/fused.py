"""The fused back pass: each parameter steps, and frees its gradient, as soon as backward has finished with it."""

import threading
from contextlib import ExitStack
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from stepforge.core.backward import BackwardEnd
from stepforge.core.library_countdown import Countdown
from stepforge.core.library_stalls import before_hooked_step
from stepforge.core.positions import Positions
from stepforge.core.sharding.flat_rules import OTHER_ENGINES
from stepforge.core.sharding.flattening import is_flattened, is_inside_zero
from stepforge.core.sharding.replicas import Replicas
from stepforge.core.sharding.withheld_gradients import refuse_unsynced_passes
from stepforge.errors import ConfigError, StepError
from stepforge.notices import note
from stepforge.options.training import TRAIN_OPTIONS

_installed: WeakSet["FusedBackPass"] = WeakSet()


def can_step_alone(optimizer: Optimizer) -> bool:
    """Whether the optimizer can update one parameter at a time."""
    return hasattr(optimizer, "step_parameter") and bool(getattr(optimizer, "supports_fused_back_pass", True))


def install_fused_back_pass(optimizer: Optimizer, accumulation_steps: int = 1) -> "FusedBackPass":
    """Step during every `accumulation_steps`-th `backward()`. Use the result in a `with`, or call its `remove()`.

    Calling `optimizer.step()` afterwards is harmless, and is not needed.
    """
    return FusedBackPass(optimizer, accumulation_steps)


class FusedBackPass:
    """The gradient hooks that `install_fused_back_pass` has put on an optimizer's parameters."""

    def __init__(self, optimizer: Optimizer, accumulation_steps: int) -> None:
        if not can_step_alone(optimizer):
            is_prepared = type(optimizer).__module__.startswith("accelerate.")
            cure = " Pass the optimizer as it was before accelerator.prepare." if is_prepared else ""
            raise ConfigError(f"{type(optimizer).__name__} cannot step one parameter at a time.{cure}")
        if any(each._optimizer is optimizer for each in _installed):
            raise ConfigError("This optimizer already has a fused back pass. Remove that one first.")
        self._optimizer: Any = optimizer
        self._accumulation_steps: int = TRAIN_OPTIONS["accumulation"].check(accumulation_steps, "accumulation_steps")
        self._passes_done = 0
        self._end = BackwardEnd(self._on_backward_end)
        self._stepped: set[int] = set()
        self._lock = threading.Lock()
        self._positions = Positions()
        self._handles: dict[int, tuple[Tensor, Any]] = {}  # with the parameter, so that its id is not used again
        _refuse_flattened(self._params(), is_inside_zero(optimizer))
        _watch_wrapping()
        self._replicas, self._seeks_engine, self._fsdp2_guard = Replicas(), True, ExitStack()
        self._find_engine()
        self._countdown = Countdown.inside(optimizer)
        self._optimizer_handles = [
            optimizer.register_state_dict_pre_hook(self._on_save),
            optimizer.register_load_state_dict_post_hook(self._on_load),
            *(self._countdown.ignore_empty_steps() if self._countdown else ()),
        ]
        self._between_passes()
        _installed.add(self)

    def flush(self) -> None:
        """Step now with whatever has accumulated, as at the end of an epoch. Also starts the count afresh."""
        self._average_the_rest()
        self._step_the_rest()

    def _step_the_rest(self) -> None:
        listed = [
            (group, position, param)
            for group in self._optimizer.param_groups
            for position, param in enumerate(group["params"])
        ]
        for group, position, param in listed:
            if param.grad is not None:
                self._step(group, position, param)
        if self._countdown:
            self._countdown.run_out(listed)
        if hasattr(self._optimizer, "finish_step"):
            self._optimizer.finish_step()
        self._start_afresh()
        if self._optimizer_handles:
            self._between_passes()

    def remove(self) -> None:
        """Take the hooks off. Gradients that have accumulated stay, for `optimizer.step()` to use."""
        self._average_the_rest()
        self._replicas.hand_back()
        self._replicas = Replicas()
        self._fsdp2_guard.close()
        for handle in (*(handle for _, handle in self._handles.values()), *self._optimizer_handles):
            handle.remove()
        self._handles.clear()
        self._optimizer_handles.clear()
        _installed.discard(self)

    def __enter__(self) -> "FusedBackPass":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _params(self) -> list[Tensor]:
        return list({id(p): p for group in self._optimizer.param_groups for p in group["params"]}.values())

    def _find_engine(self) -> None:
        self._replicas.find(self._params())
        if self._accumulation_steps > 1:
            self._fsdp2_guard.close()
            self._fsdp2_guard = refuse_unsynced_passes(self._params())

    def _follow_wrapping(self, parent: object, name: str, module: torch.nn.Module) -> None:
        """Called as any module gains a submodule."""
        if name == "_fsdp_wrapped_module":  # no hook would fire again, so a loop without step() would learn nothing
            _refuse_flattened([param for param in module.parameters() if id(param) in self._handles])
        self._seeks_engine |= isinstance(parent, DistributedDataParallel)

    def _average_the_rest(self) -> None:
        if self._replicas.modules and (self._passes_done or self._stepped):
            self._replicas.finish(self._params())

    def _between_passes(self) -> None:
        self._catch_up()
        self._replicas.take_over_if_safe(self._handles)

    def _start_afresh(self) -> None:
        self._passes_done = 0
        self._stepped.clear()
        self._end.forget()

    def _on_save(self, _: Optimizer) -> None:
        if self._passes_done:
            note(
                f"The checkpoint leaves out the gradients of {self._passes_done} of this step's "
                f"{self._accumulation_steps} backward passes. A run that loads it begins the step again."
            )

    def _on_load(self, _: Optimizer) -> None:
        """Drop a step that was under way, since its gradients are from before the load."""
        if self._passes_done or self._end.is_awaited or self._stepped:
            self._optimizer.zero_grad()
            self._start_afresh()
            if self._countdown:
                self._countdown.reset()

    def _catch_up(self) -> None:
        """Have a hook on each of the optimizer's parameters, and on no other."""
        params = {id(param): param for param in self._params()}
        with self._lock:
            for key in self._handles.keys() - params.keys():
                self._handles.pop(key)[1].remove()
            for key in params.keys() - self._handles.keys():
                self._hook(params[key])

    def _hook(self, param: Tensor) -> None:
        """Frozen parameters get a hook too, because a later pass may reach only those that the trainer has unfrozen."""
        is_trained = param.requires_grad
        if is_trained or (param.is_floating_point() and not param.is_inference()):
            handle = param.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
            param.requires_grad_(is_trained)
            self._handles[id(param)] = param, handle

    def _on_gradient(self, param: Tensor) -> None:
        self._end.watch()
        if self._seeks_engine:  # the model may have been wrapped since the hooks were installed
            self._seeks_engine = False
            _refuse_flattened([param])
            self._find_engine()
        replicas = self._replicas
        if self._passes_done + 1 < self._accumulation_steps or (replicas.modules and not replicas.averages_early):
            return
        groups = self._optimizer.param_groups  # a load or the trainer may have replaced them
        position = self._positions.find(param, groups)
        if position is None:
            self._catch_up()
            return
        if id(param) in self._stepped:
            raise StepError(
                f"A parameter of shape {tuple(param.shape)} got a second gradient after it had stepped. Weights that "
                "checkpointed parts share need use_reentrant=False. After a backward() that failed, call flush()."
            )
        if not self._stepped:
            before_hooked_step(self._optimizer)
        self._stepped.add(id(param))
        if replicas.modules:
            replicas.average(param)
        try:
            self._step(groups[position.group], position.in_group, param)
        except StepError:  # it was refused, and has not moved
            self._stepped.discard(id(param))
            raise

    def _step(self, group: dict[str, Any], position: int, param: Tensor) -> None:
        self._optimizer.step_parameter(param, group, position)
        param.grad = None

    def _on_backward_end(self) -> None:
        if self._replicas.ddp_averages:  # it finishes in a callback that is queued already
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)
        else:
            self._end_pass()

    def _end_pass(self) -> None:
        self._passes_done += 1
        if self._passes_done < self._accumulation_steps:
            self._between_passes()
        elif self._replicas.ddp_averages_all:
            self._step_the_rest()
        else:
            self.flush()  # for parameters that the last pass did not reach, or that have no hook yet


@cache
def _watch_wrapping() -> None:
    def on_submodule(parent: object, name: str, module: torch.nn.Module) -> None:
        for each in _installed:
            each._follow_wrapping(parent, name, module)

    register_module_module_registration_hook(on_submodule)


def _refuse_flattened(params: list[Tensor], are_flat_copies: bool = False) -> None:
    if are_flat_copies or any(map(is_flattened, params)):
        raise ConfigError(
            "The older FSDP and DeepSpeed's ZeRO hold back the gradients, so a fused back pass cannot step with them. "
            f"Switch it off, or {OTHER_ENGINES}."
        )


class TrainerHookedPass(FusedBackPass):
    """For a trainer that has gradient hooks of its own, and calls neither `step()` nor `zero_grad()` after them."""

    def step_param(self, param: Tensor, group: object = None) -> None:
        self._on_gradient(param)

    def _catch_up(self) -> None:
        pass

    def _find_engine(self) -> None:
        """The trainer's hooks clip first, so `AveragingHooks` must come before them."""
