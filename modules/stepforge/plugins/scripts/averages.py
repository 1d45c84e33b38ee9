"""`save_averages`: whatever saves a model gets the optimizer's average, and the run goes on from its training weights.

Libraries and scripts all save what `Module.state_dict()` gives them, so that gives copies of the averages. Swapping
them into the model would not do: nothing tells when a script has finished saving, or whether it is in mid-step.
"""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.sharding.dtensors import is_dtensor, local_part
from stepforge.core.trackers.averages import Event
from stepforge.core.trackers.paging import card_memory
from stepforge.errors import ConfigError
from stepforge.notices import note_once
from stepforge.plugins.attaching.averages import has_average
from stepforge.plugins.scripts import frameworks
from stepforge.plugins.scripts.samples import WeightSamples
from stepforge.utils.models import places_of
from stepforge.utils.ranks import is_first_process

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)

_UNUSED = (
    "The run has ended, and nothing used its averaged weights, so whatever it saved holds the training weights. Save "
    "the model's state_dict(), or save inside `with optimizer.averaged_weights():`."
)
_REPLACED = (
    "The script has put other weights into the model since the last step, such as those of an EMA of its own. They "
    "are used as they are, and not stepforge's average."
)

# Held for as long as their models live, since a script may drop its optimizer before it saves.
_savers: list["AverageSaver"] = []


def save_averages(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Have every save of the model hold this optimizer's averaged weights, and return the optimizer.

    Its checkpoints then also hold the training weights, and resume exactly. Call it before loading one. It does
    nothing for an optimizer that keeps no average.
    """
    core = frameworks.unwrapped(optimizer)
    if has_average(core):
        if not isinstance(core, CoreOptimizer):
            raise ConfigError(
                f"stepforge can only save the average of its own core, and {type(core).__name__} is a library's. "
                "Use a core entry, without use_library."
            )
        _patch_modules()
        core.saver = core.saver or AverageSaver(core)
    return optimizer


class AverageSaver:
    """Follows one optimizer. While the script sets its mode, the script's choice holds."""

    def __init__(self, optimizer: CoreOptimizer) -> None:
        self.optimizer = optimizer
        self.gives_averages = True
        self.has_given = False
        self._is_shown = self._is_switching = self._has_stepped = False
        self._samples = WeightSamples()
        self._owners: weakref.WeakSet[nn.Module] | None = None
        self._forward_hook: RemovableHandle | None = None
        self._unused: Finalize[None] | None = None

    @property
    def params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    @property
    def has_model(self) -> bool:
        return bool(self._owners)

    def follow(self, event: Event) -> None:
        self._stop_waiting()
        self._is_shown = event in ("eval", "load in eval")
        if self._owners is None:
            self._begin()
        if event == "step" and not self._has_stepped:
            self._first_step()
        if event in ("step", "train"):
            self._samples.take(self.params)
        elif event != "eval":
            self._samples.take([])
        if event == "load in eval":
            self._train_at_next_forward()  # not now, as the model may be loaded after the optimizer
        elif event == "eval":
            self._count_as_used()
        elif event == "train" and not self._is_switching:
            self._train_at_next_forward()
            self.gives_averages = False  # the script has asked for the training weights

    # What the patches of torch and of other libraries call

    def put_averages_into(self, entries: dict[str, Any]) -> None:
        """Replace this optimizer's weights in a model's `state_dict()`. Tied weights stay one tensor."""
        if self._is_shown or not self.gives_averages:
            return
        by_place = {place: param for param in self.params if (place := _place(param))}
        found = {key: by_place[place] for key, value in entries.items() if (place := _place(value)) in by_place}
        params = list({id(param): param for param in found.values()}.values())
        if not params or self._are_replaced(params):
            return
        crowded = _crowded_cards(params)
        copies = {id(param): self._copy_of_average(param, to_host=param.device in crowded) for param in params}
        entries.update({key: copies[id(param)] for key, param in found.items() if copies[id(param)] is not None})

    def before_model_loads(self, model: nn.Module) -> None:
        """Set the training weights aside. A script that loads back what it was given must not go on from that."""
        if self.has_given and self.gives_averages and self.trains(model) and self.show():
            self._train_at_next_forward(needs_gradient=True)

    def trains(self, model: nn.Module) -> bool:
        return not set(map(id, self.params)).isdisjoint(map(id, model.parameters()))

    def show(self) -> bool:
        """Put the averages into the model. Returns False if it holds them already, or holds the script's own."""
        if self._is_shown or self._are_replaced(self.params):
            return False
        with self._switching():
            self.optimizer.eval()
        return True

    def hide(self) -> None:
        with self._switching():
            self.optimizer.train()

    @contextmanager
    def shown(self) -> Iterator[None]:
        has_switched = self.show()
        try:
            yield
        finally:
            if has_switched:
                self.hide()

    # Its own work

    def _begin(self) -> None:
        self._owners = weakref.WeakSet(place.modules[-1] for place in places_of(self.params).values())
        own = set(map(id, self.params))
        for earlier in [each for each in _savers if not each.has_model or own.issuperset(map(id, each.params))]:
            earlier._stop_waiting()
            if earlier.has_model:  # this optimizer carries its run on
                earlier._count_as_used()
            _savers.remove(earlier)
        _savers.append(self)
        frameworks.show_in_diffusers_and_peft(_savers)

    def _first_step(self) -> None:
        self._has_stepped = True
        frameworks.show_in_trainers(self)
        if is_first_process():
            # Unlike atexit, this also runs in a spawned rank, and never in a forked data worker.
            self._unused = Finalize(None, _tell_unused, exitpriority=0)

    def _count_as_used(self) -> None:
        if self._unused is not None:
            self._unused.cancel()

    def _are_replaced(self, params: Sequence[Tensor]) -> bool:
        self.optimizer.finish_step()
        if are_replaced := self._samples.are_replaced(params):
            note_once(_REPLACED)
            self._count_as_used()  # that note has said it
        return are_replaced

    def _copy_of_average(self, param: Tensor, *, to_host: bool) -> Tensor | None:
        if (average := self.optimizer.average_of(param)) is None:
            return None
        self.has_given = True
        self._count_as_used()
        copy = torch.empty_like(param.detach(), device="cpu" if to_host and not is_dtensor(param) else None)
        local_part(copy).copy_(average)
        return copy

    @contextmanager
    def _switching(self) -> Iterator[None]:
        self._is_switching = True
        try:
            yield
        finally:
            self._is_switching = False

    def _train_at_next_forward(self, *, needs_gradient: bool = False) -> None:
        @torch.compiler.disable
        def before_forward(*_: object) -> None:
            if torch.is_grad_enabled() or not needs_gradient:
                self._stop_waiting()
                self.hide()

        self._forward_hook = register_module_forward_pre_hook(before_forward)

    def _stop_waiting(self) -> None:
        self.gives_averages = True
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None


def _tell_unused() -> None:
    if not hasattr(sys, "last_value"):  # set by an error that nobody caught, which the user must see last
        note_once(_UNUSED)


def _place(value: Any) -> tuple[object, ...] | None:
    """Where a tensor's values are. Wrappers rename the keys of a `state_dict()`, so names would not find them."""
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    if not (is_plain or is_dtensor(value)):
        return None
    local = local_part(value)
    return (local.device, local.data_ptr(), local.shape, local.stride()) if local.data_ptr() else None


def _crowded_cards(params: Sequence[Tensor]) -> set[torch.device]:
    """The cards that the copies might fill. A save must never run out of memory."""
    needed = Counter[torch.device]()
    for param in params:
        needed[param.device] += local_part(param).nbytes
    return {card for card, size in needed.items() if (memory := card_memory(card)) and memory[0] < 2 * size}


@functools.cache
def _patch_modules() -> None:
    """Hooks on the modules would be pickled with a model, which would then need stepforge to load."""
    module: Any = nn.Module
    stock_state_dict, stock_load = module.state_dict, module.load_state_dict

    @functools.wraps(stock_state_dict)
    def state_dict(self: nn.Module, *values: Any, **keywords: Any) -> Any:
        entries = stock_state_dict(self, *values, **keywords)
        is_outermost = not any(each is entries for each in (*values, *keywords.values()))
        for saver in _savers if is_outermost and not keywords.get("keep_vars") else ():
            saver.put_averages_into(entries)
        return entries

    @functools.wraps(stock_load)
    def load_state_dict(self: nn.Module, *values: Any, **keywords: Any) -> Any:
        for saver in _savers:
            saver.before_model_loads(self)
        return stock_load(self, *values, **keywords)

    module.state_dict, module.load_state_dict = state_dict, load_state_dict
