"""Puts averaged weights into the model for sampling and saving, and the training weights back."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from stepforge.core.groups import Groups
from stepforge.core.results import StepResults
from stepforge.core.trackers.base import Tracker
from stepforge.engine.ambient import lasting_tensors
from stepforge.engine.batch import State
from stepforge.engine.freed import require_storage
from stepforge.engine.kernel import working_dtype
from stepforge.engine.state import master_in
from stepforge.engine.state_keys import own_keys
from stepforge.errors import StateError, StepError
from stepforge.stages.additions import WEIGHT_AVERAGE
from stepforge.stages.schedule_free import BLEND, ITERATE, average_from, blend_of
from stepforge.stages.slots import Kind, Slot

# The training weights, while the model holds the averages. It is a bool if another library saved no copy of them.
SET_ASIDE = Slot("training_weights", Kind.COPY).name
TRAIN_MODE = "train_mode"  # trainers read it in the groups of schedule-free optimizers
_SHOWN = Slot("shown_weights", Kind.COPY).name  # the average, if the loaded state no longer gives it


Event = Literal["step", "eval", "train", "load in eval", "load in train"]  # a needless train() is none


class Saver(Protocol):
    """Puts the averages into the model's saved files while the model itself holds the training weights."""

    gives_averages: bool  # if so, a checkpoint must hold the training weights

    def follow(self, event: Event) -> None: ...


class Averages(Tracker):
    """Keeps a copy of the training weights in host memory, because recomputing them would not be exact."""

    def __init__(self) -> None:
        self.are_shown = False
        self.saver: Saver | None = None
        self._mode = True

    def show(self, groups: Groups) -> None:
        """Put the averages into the model, for `eval()`."""
        if self.are_shown and self.saver:  # keep what has been loaded since, such as the Trainer's best model
            self._tell_saver("eval")
            return
        self.hide(groups)
        averaged = _averaged(groups)
        self.are_shown = bool(averaged)
        self._tell_mode(groups, False)
        _set_aside(averaged)  # all before any is written, since some may share memory
        for param, state in averaged:
            param.copy_(_average(state, param.device))
        if averaged:
            groups.sharding.drop_gathered_weights()
            self._tell_saver("eval")

    def hide(self, groups: Groups) -> None:
        """Put the training weights back, for `train()`."""
        if self.are_shown:
            swapped = [(param, state) for param, state in _stepped(groups) if SET_ASIDE in state]
            _require_storage(swapped)
            for param, state in swapped:
                param.copy_(_training_weights(param, state, _taken_as_average))
                del state[SET_ASIDE]
                state.pop(_SHOWN, None)
            groups.sharding.drop_gathered_weights()
            self.are_shown = False
            self._tell_saver("train")
        self._tell_mode(groups, True)

    @contextmanager
    def as_saved(self, groups: Groups) -> Iterator[None]:
        """Give the state the form of eval mode while it is saved, if the saved model holds the averages."""
        is_needed = self.saver is not None and self.saver.gives_averages and not self.are_shown
        averaged, mode = _averaged(groups) if is_needed else [], self._mode
        try:
            _set_aside(averaged)
            self._tell_mode(groups, mode and not averaged)
            yield
        finally:
            for _, state in averaged:
                state.pop(SET_ASIDE, None)
            self._tell_mode(groups, mode)

    def before_load(self, groups: Groups, incoming: Mapping[Any, Any]) -> None:
        """Leave eval mode for a checkpoint that was saved in train mode. Weights that the trainer has loaded stay."""
        for owner, state in groups.optimizer.state.items() if self.are_shown else ():
            if isinstance(state, dict) and SET_ASIDE in state and SET_ASIDE not in incoming.get(owner, ()):
                param = groups.sharding.local(owner, with_grad=False).detach()
                _require_storage([(param, state)])
                param.copy_(_training_weights(param, state, lambda loaded, _: loaded))

    def begin_step(self, groups: Groups) -> None:
        if self.are_shown and shows_averages(groups):
            raise StepError(
                "The model holds the averaged weights, so no step was taken. Call optimizer.train() and "
                "zero_grad(), and compute the gradient again. train() is needed after optimizer.eval(), and after "
                "loading what was saved in that mode."
            )
        self.are_shown = False
        if not self._mode:
            self._tell_mode(groups, True)

    def end_step(self, groups: Groups, results: StepResults) -> None:
        self._tell_saver("step")

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        self.are_shown = shows_averages(groups)
        self._tell_mode(groups, not self.are_shown)
        self._tell_saver("load in eval" if self.are_shown else "load in train")

    def unpickle(self, groups: Groups, pickled: None) -> None:
        self.load(groups, {})

    def _tell_saver(self, event: Event) -> None:
        if self.saver is not None:
            self.saver.follow(event)

    def _tell_mode(self, groups: Groups, is_training: bool) -> None:
        self._mode = is_training
        for group in groups:
            if TRAIN_MODE in group:
                group[TRAIN_MODE] = is_training


def shows_averages(groups: Groups) -> bool:
    """Whether the model holds averaged weights in place of the training weights."""
    return any(SET_ASIDE in state for _, state in _stepped(groups))


def average_beside(param: Tensor, state: State) -> Tensor | None:
    """The average of training weights that stay in the model. It may be the state's own tensor."""
    if SET_ASIDE in state or not _has_average(state):
        return None
    _require_storage([(param, state)])
    return _average({**state, SET_ASIDE: param}, param.device)


def holds_average(keys: Collection[str]) -> bool:
    """Whether any of these keys of a parameter's state is needed for its averaged weights."""
    return WEIGHT_AVERAGE.name in keys or ITERATE.name in keys


def checked_set_aside(param: Tensor, saved: Any) -> Tensor:
    """A checkpoint's training weights, in host memory. They need no copy, as nothing writes to them."""
    is_weights = isinstance(saved, Tensor) and saved.is_floating_point() and saved.shape == param.shape
    if not (is_weights or (isinstance(saved, Tensor) and saved.dtype is torch.bool)):
        raise StateError(f"its {SET_ASIDE!r} does not hold weights of that shape")
    with lasting_tensors():
        on_host: Tensor = saved.detach().cpu()
    return on_host


def average_to_remember(saved: State, fitted: State) -> State:
    """The average that was shown, if converting the state changes it. `train()` needs it to detect edited weights."""
    if _SHOWN in saved:
        return {_SHOWN: saved[_SHOWN]}
    kept = saved.get(SET_ASIDE)
    is_same = all(key in fitted and fitted[key].dtype == value.dtype for key, value in _own_tensors(saved))
    if kept is None or kept.dtype is torch.bool or is_same or not _has_average(saved):
        return {}
    with lasting_tensors():
        return {_SHOWN: _average(saved, kept.device).to("cpu", kept.dtype, copy=True)}


def _averaged(groups: Groups) -> list[tuple[Tensor, State]]:
    averaged = [(param, state) for param, state in _stepped(groups) if _has_average(state)]
    _require_storage(averaged)
    return averaged


def _set_aside(averaged: list[tuple[Tensor, State]]) -> None:
    with lasting_tensors():
        for param, state in averaged:
            state[SET_ASIDE] = param.to("cpu", copy=True)


def _require_storage(stepped: list[tuple[Tensor, State]]) -> None:
    for param, state in stepped:
        require_storage(f"a parameter of shape {tuple(param.shape)}", {"weight": param, **state})


def _own_tensors(state: State) -> Iterator[tuple[str, Tensor]]:
    return ((key, value) for key, value in state.items() if key in own_keys() and isinstance(value, Tensor))


def _stepped(groups: Groups) -> Iterator[tuple[Tensor, State]]:
    """This rank's weights with their state, even if a trainer has since taken them out of the groups."""
    for param, state in groups.optimizer.state.items():
        if isinstance(param, Tensor) and isinstance(state, dict):
            yield groups.sharding.local(param, with_grad=False).detach(), state


def _is_schedule_free(state: State) -> bool:
    return ITERATE.name in state and BLEND.name in state and "step" in state


def _has_average(state: State) -> bool:
    return WEIGHT_AVERAGE.name in state or _is_schedule_free(state)


def _iterate_and_beta(state: State, device: torch.device) -> tuple[Tensor, Tensor]:
    iterate, beta = state[ITERATE.name].to(device), state[BLEND.name].to(device)
    return iterate.to(working_dtype(iterate.dtype)), torch.where(beta > 0, beta, 1.0)


def _average(state: State, device: torch.device) -> Tensor:
    if WEIGHT_AVERAGE.name in state:
        average: Tensor = state[WEIGHT_AVERAGE.name]
        return average
    training = state[SET_ASIDE].to(device)
    exact = master_in(training, state)
    blended = training.to(working_dtype(training.dtype)) if exact is None else exact
    return average_from(blended, *_iterate_and_beta(state, device))


def _training_weights(param: Tensor, state: State, if_edited: Callable[[Tensor, State], Tensor]) -> Tensor:
    """The weights that were set aside, except in the rows that the trainer has written to since."""
    kept: Tensor = state[SET_ASIDE].to(param.device)
    if kept.dtype is torch.bool:
        return if_edited(param, state)
    if kept.shape != param.shape:
        return param
    if not (_SHOWN in state or _has_average(state)) or torch.equal(param, kept.to(param.dtype)):
        return kept
    shown = (state[_SHOWN] if _SHOWN in state else _average(state, param.device)).to(kept)
    is_untouched = torch.zeros((), dtype=torch.bool, device=param.device)
    for dtype in (kept.dtype, torch.bfloat16, torch.float16):  # trainers cast the model to sample or to save
        same = torch.isclose(param, shown.to(dtype).to(param.dtype), rtol=0, atol=0, equal_nan=True)
        is_untouched = is_untouched | same.all(tuple(range(param.dim() > 1, param.dim())), keepdim=True)
        if is_untouched.all():
            return kept
    return torch.where(is_untouched, kept, if_edited(param, state))


def _taken_as_average(param: Tensor, state: State) -> Tensor:
    """The training weights that have `param` as their average."""
    if WEIGHT_AVERAGE.name in state or not _is_schedule_free(state):
        return param
    return blend_of(param.to(working_dtype(param.dtype)), *_iterate_and_beta(state, param.device))
