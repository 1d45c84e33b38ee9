"""The fused back pass: each parameter steps, and frees its gradient, as soon as backward has finished with it."""

import threading
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepforge.errors import ConfigError, StepError
from stepforge.options.training import TRAIN_OPTIONS

_hooked: WeakSet[Optimizer] = WeakSet()


def can_step_alone(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "step_parameter") and bool(getattr(optimizer, "supports_fused_back_pass", True))


def install_fused_back_pass(optimizer: Optimizer, accumulation_steps: int = 1) -> "FusedBackPass":
    """Step during every `accumulation_steps`-th `backward()`. Use the result in a `with`, or call its `remove()`.

    Calling `optimizer.step()` afterwards is harmless, and is not needed.
    """
    return FusedBackPass(optimizer, accumulation_steps)


class FusedBackPass:
    def __init__(self, optimizer: Optimizer, accumulation_steps: int) -> None:
        if not can_step_alone(optimizer):
            raise ConfigError(f"{type(optimizer).__name__} cannot step one parameter at a time.")
        if optimizer in _hooked:
            raise ConfigError("This optimizer already has a fused back pass. Remove that one first.")
        self._optimizer: Any = optimizer
        self._accumulation_steps: int = TRAIN_OPTIONS["accumulation"].check(accumulation_steps, "accumulation_steps")
        self._passes_done = 0
        self._watched_tasks: set[int] = set()
        self._stepped: set[int] = set()
        self._lock = threading.Lock()
        self._handles: dict[int, Any] = {}
        self._hook_new_parameters()
        _hooked.add(optimizer)

    def flush(self) -> None:
        """Step now with whatever has accumulated, as at the end of an epoch. Also starts the count afresh."""
        for group in self._optimizer.param_groups:
            for place, param in enumerate(group["params"]):
                if param.grad is not None:
                    self._step(group, place, param)
        if hasattr(self._optimizer, "finish_step"):
            self._optimizer.finish_step()
        self._passes_done = 0
        self._stepped.clear()
        self._watched_tasks.clear()

    def remove(self) -> None:
        """Gradients that have accumulated stay, for `optimizer.step()` to use."""
        for handle in self._handles.values():
            handle.remove()
        self._handles.clear()
        _hooked.discard(self._optimizer)

    def __enter__(self) -> "FusedBackPass":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _hook_new_parameters(self) -> None:
        for group in self._optimizer.param_groups:
            for place, param in enumerate(group["params"]):
                if param.requires_grad and id(param) not in self._handles:
                    hook = partial(self._on_gradient, group, place)
                    self._handles[id(param)] = param.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, group: dict[str, Any], place: int, param: Tensor) -> None:
        self._watch_backward()
        if self._passes_done + 1 < self._accumulation_steps:
            return
        if id(param) in self._stepped:
            raise StepError(
                f"A parameter of shape {tuple(param.shape)} got a second gradient after it had stepped. Weights that "
                "checkpointed parts share need use_reentrant=False. After a backward() that failed, call flush()."
            )
        self._stepped.add(id(param))
        self._step(group, place, param)

    def _step(self, group: dict[str, Any], place: int, param: Tensor) -> None:
        self._optimizer.step_parameter(param, group, place)
        param.grad = None

    def _watch_backward(self, *_: object) -> None:
        task = torch._C._current_graph_task_id()
        with self._lock:
            if task not in self._watched_tasks:
                self._watched_tasks.add(task)
                torch.autograd.Variable._execution_engine.queue_callback(self._on_backward_end)

    def _on_backward_end(self) -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:  # reentrant checkpointing runs a backward inside the real one
            enclosing.register_hook(self._watch_backward)
            return
        self._watched_tasks.clear()
        self._passes_done += 1
        if self._passes_done == self._accumulation_steps:
            self.flush()  # for parameters that the last pass did not reach, or that have no hook yet
        self._hook_new_parameters()
