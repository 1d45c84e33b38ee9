"""Puts the averages into the model where a framework validates, samples or merges it. None of them is imported."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from torch import nn

from stepforge.utils.models import instances_of, with_subclasses

_WRAPPED = "_stepforge_shows_averages"


class Switch(Protocol):
    """What `AverageSaver` offers here."""

    @property
    def optimizer(self) -> Any: ...
    def trains(self, model: nn.Module) -> bool: ...
    def show(self) -> bool: ...
    def hide(self) -> None: ...
    def end_scripts_turn(self) -> None: ...
    def shown(self) -> AbstractContextManager[None]: ...


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside our wrappers, accelerate's and Lightning's."""
    own = getattr(optimizer, "__dict__", {})
    inner = own.get("optimizer", own.get("_optimizer"))
    return optimizer if inner is None else unwrapped(inner)


def show_in_trainers(switch: Switch) -> None:
    """Add a callback to the Trainer that is stepping this optimizer, if it is transformers' or Lightning's."""
    if transformers := sys.modules.get("transformers.trainer"):
        for trainer in instances_of(transformers.Trainer):
            if unwrapped(vars(trainer).get("optimizer")) is switch.optimizer:
                trainer.add_callback(_callback(_InTransformers, transformers.TrainerCallback, switch))
    for lightning in filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning"))):
        for trainer in instances_of(lightning.Trainer):
            if _is_stepped_by(trainer, switch):
                trainer.callbacks.append(_callback(_InLightning, lightning.Callback, switch))


def _is_stepped_by(trainer: Any, switch: Switch) -> bool:
    return any(unwrapped(each) is switch.optimizer for each in getattr(trainer, "optimizers", ()))


def _callback(hooks: type, base: type, switch: Switch) -> Any:
    """A pickled Trainer gets a callback that does nothing in its place."""
    return type("StepforgeAverages", (hooks, base), {"switch": switch, "__reduce__": lambda _: (base, ())})()


class _InTransformers:
    """The Trainer itself calls `eval()` before it evaluates, and `train()` before each batch."""

    switch: Switch

    def on_step_end(self, *_: object, **__: object) -> None:
        self.switch.end_scripts_turn()

    def on_train_end(self, *_: object, **__: object) -> None:
        self.switch.show()  # the model is now the run's result, however the script uses it


class _InLightning:
    switch: Switch
    _has_switched = False

    def on_train_start(self, trainer: Any, *_: object) -> None:
        if _is_stepped_by(trainer, self.switch):
            self.switch.hide()

    def on_fit_end(self, trainer: Any, *_: object) -> None:
        if _is_stepped_by(trainer, self.switch):
            self.switch.show()

    def on_validation_start(self, *_: object) -> None:
        self._has_switched = self.switch.show()

    def on_validation_end(self, *_: object) -> None:
        if self._has_switched:
            self.switch.hide()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end


def show_in_diffusers_and_peft(switches: Sequence[Switch]) -> None:
    """Have pipelines sample the averages, and PEFT merge them or save their prompt. `switches` may still change."""
    if (pipelines := sys.modules.get("diffusers.pipelines.pipeline_utils")) is not None:
        base = pipelines.DiffusionPipeline
        _show_in(with_subclasses(base), "__call__", switches)
        base.__init_subclass__ = classmethod(lambda cls: _show_in([cls], "__call__", switches))
    if (tuners := sys.modules.get("peft.tuners.tuners_utils")) is not None:
        _show_in(with_subclasses(tuners.BaseTuner), "merge_and_unload", switches)
    if (models := sys.modules.get("peft.peft_model")) is not None:
        _show_in([models.PeftModel], "get_prompt_embedding_to_save", switches)


def _show_in(kinds: Iterable[type], name: str, switches: Sequence[Switch]) -> None:
    for kind in kinds:
        if name in vars(kind) and not hasattr(vars(kind)[name], _WRAPPED):
            setattr(kind, name, _with_averages(vars(kind)[name], switches))


def _with_averages(stock: Callable[..., Any], switches: Sequence[Switch]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, *values: Any, **keywords: Any) -> Any:
        models = [each for each in (self, *vars(self).values()) if isinstance(each, nn.Module)]
        with ExitStack() as stack:
            for switch in (each for each in switches if any(map(each.trains, models))):
                stack.enter_context(switch.shown())
            return stock(self, *values, **keywords)

    setattr(method, _WRAPPED, True)
    return method
