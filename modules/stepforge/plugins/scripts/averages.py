"""`save_averages`: whatever saves a model gets the optimizer's average, and the run goes on from its training weights.

Libraries and scripts all save what `Module.state_dict()` gives them, so that gives copies of the averages. Swapping
them into the model would not do: nothing tells when a script has finished saving, or whether it is in mid-step.
"""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.sharding.dtensors import is_dtensor, local_part
from stepforge.core.trackers.averages import Event
from stepforge.core.trackers.paging import card_memory
from stepforge.errors import ConfigError
from stepforge.notices import note, note_once
from stepforge.plugins.attaching.averages import has_average
from stepforge.plugins.scripts import frameworks
from stepforge.plugins.scripts.copies import GivenCopies
from stepforge.plugins.scripts.samples import WeightSamples
from stepforge.utils.models import places_of
from stepforge.utils.ranks import is_first_process

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)

_UNUSED = (
    "The run has ended, and nothing used its averaged weights, so whatever it saved holds the training weights. Save "
    "the model's state_dict(), or save inside `with optimizer.averaged_weights():`."
)
_EDITED = (
    "The script has changed weights since the last step, as by loading, pruning or an EMA of its own. Those tensors "
    "are used as they are, and not stepforge's average of them."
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
        core.averages.tracker.saver = core.averages.tracker.saver or AverageSaver(core)
    return optimizer


class AverageSaver:
    """Follows one optimizer. While the script sets its mode, the script's choice holds."""

    def __init__(self, optimizer: CoreOptimizer) -> None:
        self.optimizer = optimizer
        self.leaves_mode_to_script = False
        self._is_switching = self._has_begun = False
        self._has_given = False  # since the last step
        self._samples, self._copies = WeightSamples(), GivenCopies(self._write)
        self._owners: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    @property
    def _is_shown(self) -> bool:
        return self.optimizer.averages.tracker.are_shown

    def follow(self, event: Event) -> None:
        if event == "before step":
            self._copies.refuse_late_writes()
        elif event in ("eval", "train"):
            self.leaves_mode_to_script = not self._is_switching
            _use.is_used = True
        else:
            if self not in _savers:
                self._begin()
            self.leaves_mode_to_script, self._has_given = self._is_shown, False
            self._take_samples(is_load=event == "load")

    def edited(self) -> set[int]:
        if edited := self._samples.edited():
            note_once(_EDITED)
            _use.is_used = True  # that note has said it
        return edited

    # What the patches of torch and of other libraries call

    def put_averages_into(self, entries: dict[str, Any]) -> None:
        """Replace this optimizer's weights in a model's `state_dict()`. Tied weights stay one tensor."""
        if self._is_shown or self.leaves_mode_to_script:
            return
        by_place = {place: param for param in self.params if (place := _place(param))}
        found = {key: by_place[place] for key, value in entries.items() if (place := _place(value)) in by_place}
        if not found:
            return
        self.optimizer.finish_step()
        self._copies.pass_on_writes()
        left_out, access = self.edited(), self.optimizer.averages
        params = {id(param): param for param in found.values() if id(param) not in left_out}
        crowded, copies = _crowded_cards(list(params.values())), {}
        for key, param in params.items():
            if (average := access.of(param)) is not None:
                copies[key] = self._copies.make(param, average, to_host=param.device in crowded)
                self._has_given = _use.is_used = True
        entries.update({key: copies[id(param)] for key, param in found.items() if id(param) in copies})

    @contextmanager
    def loading(self, model: nn.Module) -> Iterator[None]:
        """A model that loads the very average which was saved from it goes on from its training weights."""
        held, access = set(map(id, model.parameters())), self.optimizer.averages
        params = [] if self._is_shown else [param for param in self.params if id(param) in held]
        if self._has_given:
            edited = self._samples.edited()
            access.keep(param for param in params if id(param) not in edited)
        yield
        if params:
            self._copies.forget_writes()
            access.restore(params)

    def trains(self, model: nn.Module) -> bool:
        return not set(map(id, self.params)).isdisjoint(map(id, model.parameters()))

    def show(self) -> bool:
        """Put the averages into the model. Returns False if it holds them already, or another optimizer has it."""
        if self._is_shown or self not in _savers:
            return False
        self._switch(self.optimizer.eval)
        return True

    def hide(self) -> None:
        self._switch(self.optimizer.train)

    def end_scripts_turn(self) -> None:
        """For a Trainer, whose `train()` is no wish to save the training weights, even if no step follows it."""
        self.leaves_mode_to_script &= self._is_shown

    @contextmanager
    def shown(self) -> Iterator[None]:
        leaves_mode, has_switched = self.leaves_mode_to_script, self.show()
        try:
            yield
        finally:
            if has_switched:
                self.hide()
                self.leaves_mode_to_script = leaves_mode

    # Its own work

    def _begin(self) -> None:
        """Take over from any optimizer that trained these weights before. One that steps again comes back."""
        if not self._has_begun:
            self._has_begun, own = True, set(map(id, self.params))
            _savers[:] = [each for each in _savers if each._owners and own.isdisjoint(map(id, each.params))]
            self._owners.update(place.modules[-1] for place in places_of(self.params).values())
            frameworks.show_in_trainers(self)
            frameworks.show_in_diffusers_and_peft(_savers)
            _use.tell_at_exit()
        _savers.append(self)

    def _take_samples(self, *, is_load: bool) -> None:
        """After a load, the model may not have its weights yet. Only the checkpoint's own copy tells what they are."""
        trained, access = [param for param in self.params if param.requires_grad], self.optimizer.averages
        kept = [(param, values) for param in trained if is_load and (values := access.kept(param)) is not None]
        self._samples.take(kept if is_load else zip(trained, trained, strict=True))

    def _write(self, param: Tensor, values: Tensor) -> None:
        """As a load of one tensor. A broadcast writes the same average back, which must change nothing."""
        access, params = self.optimizer.averages, [] if self._is_shown else [param]
        access.keep(params)
        local_part(param).copy_(values)
        access.restore(params)

    def _switch(self, switch: Callable[[], None]) -> None:
        self._is_switching = True
        try:
            switch()
        finally:
            self._is_switching = False


class _Use:
    """Whether this process has used any average. A GAN, for one, may rightly save only one of its two."""

    is_used = False
    _is_waiting = False

    def tell_at_exit(self) -> None:
        if not self._is_waiting and is_first_process():
            # Unlike atexit, this also runs in a spawned rank, and never in a forked data worker.
            Finalize(None, self._tell, exitpriority=0)
        self._is_waiting = True

    def _tell(self) -> None:
        has_failed = hasattr(sys, "last_value")  # set by an error that nobody caught, which the user must see last
        if not (self.is_used or has_failed):
            note(_UNUSED)


_use = _Use()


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
        with ExitStack() as stack:
            for saver in _savers:
                stack.enter_context(saver.loading(self))
            return stock_load(self, *values, **keywords)

    module.state_dict, module.load_state_dict = state_dict, load_state_dict
