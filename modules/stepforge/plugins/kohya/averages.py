"""Has sd-scripts sample and save the averaged weights, and swaps them in only when it really does.

Some scripts call `eval()` after every step, where swapping would cost more than the step. The others never call it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from stepforge.plugins.attaching.averages import has_average, train
from stepforge.utils.models import models_of


class LazyAverages:
    """Delays `eval()` until the next forward pass or `state_dict()` needs the averaged weights."""

    def __init__(self) -> None:
        self._optimizers: list[Any] = []
        self._waiting: RemovableHandle | None = None
        self._sees_saves = True
        self._script_asks = False

    @property
    def exist(self) -> bool:
        return bool(self._optimizers)

    def add(self, optimizer: Any) -> None:
        if not has_average(optimizer):
            return
        self._optimizers.append(optimizer)
        params = {id(param): param for group in optimizer.param_groups for param in group["params"]}
        models = models_of(params.values())
        self._sees_saves &= params.keys() <= {id(param) for model in models for param in model.parameters()}
        for module in (module for model in models for module in model.modules()):
            if not params.keys().isdisjoint(map(id, module.parameters(recurse=False))):
                module.register_state_dict_pre_hook(lambda *_: self._show())  # a lambda, so deepcopy does not copy self

    def eval_for_script(self) -> None:
        """From its first call on, the script switches, and may edit the weights before. LECO's never call it."""
        self._script_asks = True
        self.eval()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Hold the training weights in the model during a training step."""
        self.train()
        yield
        if not self._script_asks:
            self.eval()

    def eval(self) -> None:
        if self.exist and self._waiting is None:
            self._waiting = register_module_forward_pre_hook(lambda *_: self._show())
            if not self._sees_saves:
                self._show()

    def train(self) -> None:
        self._stop_waiting()
        train(self._optimizers)

    def _show(self) -> None:
        if self._waiting is not None:
            self._stop_waiting()
            for optimizer in self._optimizers:
                optimizer.eval()

    def _stop_waiting(self) -> None:
        if self._waiting is not None:
            self._waiting.remove()
            self._waiting = None
