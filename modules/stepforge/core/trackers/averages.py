"""Puts averaged weights into the model for sampling and saving, and the training weights back."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from stepforge.core.group_keys import BY_SAVER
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
from stepforge.notices import note_once
from stepforge.stages.additions import WEIGHT_AVERAGE
from stepforge.stages.schedule_free import BLEND, ITERATE, average_from, blend_of
from stepforge.stages.slots import Kind, Slot

# The training weights, while the model holds the averages. It is a bool if another library saved no copy of them.
SET_ASIDE = Slot("training_weights", Kind.COPY).name
TRAIN_MODE = "train_mode"  # trainers read it in the groups of schedule-free optimizers
_SHOWN = Slot("shown_weights", Kind.COPY).name  # the average, if the loaded state no longer gives it


Event = Literal["before step", "step", "eval", "train", "load"]  # a needless train() is none


class Saver(Protocol):
    """Puts the averages into the model's saved files while the model itself holds the training weights."""

    @property
    def leaves_mode_to_script(self) -> bool:
        """Whether the script has set the present mode. Otherwise a checkpoint takes the form of eval mode."""

    def follow(self, event: Event) -> None: ...

    def edited(self) -> Collection[int]:
        """The ids of the parameters that the script has changed since the last step. They have no average."""


class Averages(Tracker):
    """Keeps a copy of the training weights in host memory, because recomputing them would not be exact."""

    def __init__(self) -> None:
        self.are_shown = False
        self.saver: Saver | None = None
        self.kept: dict[Tensor, State] = {}  # until the next step, for a model that is yet to load its averages
        self._mode = True

    def show(self, groups: Groups) -> None:
        """Put the averages into the model, for `eval()`."""
        # With a saver, keep what has been loaded since the last eval(), such as the Trainer's best model.
        if not (self.are_shown and self.saver):
            self.hide(groups)
            averaged = _averaged(groups, self.saver.edited() if self.saver else ())
            self.are_shown = bool(averaged)
            self._tell_mode(groups, False)
            _set_aside(averaged)  # all before any is written, since some may share memory
            for param, state in averaged:
                param.copy_(_average(state, param.device))
            if averaged:
                groups.sharding.drop_gathered_weights()
        if self.are_shown:
            self._tell_saver("eval")

    def hide(self, groups: Groups) -> None:
        """Put the training weights back, for `train()`."""
        if self.are_shown:
            self._swap_back(groups, _taken_as_average)
            self._tell_saver("train")
        self._tell_mode(groups, True)

    def _swap_back(self, groups: Groups, if_edited: Callable[[Tensor, State], Tensor]) -> None:
        swapped = [(param, state) for param, state in _stepped(groups) if SET_ASIDE in state]
        _require_storage(swapped)
        for param, state in swapped:
            param.copy_(_training_weights(param, state, if_edited))
            del state[SET_ASIDE]
            state.pop(_SHOWN, None)
        groups.sharding.drop_gathered_weights()
        self.are_shown = False

    @contextmanager
    def as_saved(self, groups: Groups) -> Iterator[None]:
        """Give the state the form of eval mode while it is saved, if the saved model holds the averages."""
        if self.saver is None or self.saver.leaves_mode_to_script:
            yield
            return
        averaged, mode = [] if self.are_shown else _averaged(groups), self._mode
        try:
            _set_aside(averaged)
            if averaged or self.are_shown:
                self._tell_mode(groups, False)
                for group in groups:
                    group[BY_SAVER] = True
            yield
        finally:
            for _, state in averaged:
                state.pop(SET_ASIDE, None)
            for group in groups:
                group.pop(BY_SAVER, None)
            self._tell_mode(groups, mode)

    def before_load(self, groups: Groups, incoming: Mapping[Any, Any]) -> None:
        """Leave eval mode for a checkpoint that was saved in train mode. Weights that the trainer has loaded stay."""
        for owner, state in groups.optimizer.state.items() if self.are_shown else ():
            if isinstance(state, dict) and SET_ASIDE in state and SET_ASIDE not in incoming.get(owner, ()):
                param = groups.sharding.local(owner, with_grad=False).detach()
                _require_storage([(param, state)])
                param.copy_(_training_weights(param, state, _as_loaded))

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
        self._tell_saver("before step")
        self.kept = {}

    def end_step(self, groups: Groups, results: StepResults) -> None:
        self._tell_saver("step")

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        self.are_shown, self.kept = shows_averages(groups), {}
        marks = [group.pop(BY_SAVER, False) for group in groups]
        if any(marks):
            for owner, state in groups.optimizer.state.items():
                if isinstance(state, dict) and SET_ASIDE in state:
                    self.kept[owner] = {key: state[key] for key in (SET_ASIDE, _SHOWN) if key in state}
            self._swap_back(groups, _as_loaded)
        self._tell_mode(groups, not self.are_shown)
        self._tell_saver("load")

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


class AverageAccess(NamedTuple):
    """The averages of a model that holds its training weights. Parameters are the optimizer's own, sharded or not."""

    tracker: Averages
    groups: Groups

    def of(self, param: Tensor) -> Tensor | None:
        """This rank's average, if there is one. It may be the state's own tensor."""
        local, state = self._local(param), self.groups.optimizer.state.get(param, {})
        if not _has_average(state):
            return None
        _require_storage([(local, state)])
        return _average({**state, SET_ASIDE: local}, local.device)

    def kept(self, param: Tensor) -> Tensor | None:
        """The training weights that `keep` or a load has copied since the last step."""
        return self.tracker.kept.get(param, {}).get(SET_ASIDE)

    def keep(self, params: Iterable[Tensor]) -> None:
        """Copy training weights that are about to be overwritten."""
        kept, states = self.tracker.kept, self.groups.optimizer.state
        new = [param for param in params if param not in kept and _has_average(states.get(param, {}))]
        _set_aside([(self._local(param), kept.setdefault(param, {})) for param in new])

    def restore(self, params: Iterable[Tensor]) -> None:
        """Put the kept training weights into each row that holds their average."""
        for param in (each for each in params if each in self.tracker.kept):
            local, state = self._local(param), {**self.groups.optimizer.state[param], **self.tracker.kept[param]}
            local.copy_(_training_weights(local, state, _as_loaded))
        self.groups.sharding.drop_gathered_weights()

    def _local(self, param: Tensor) -> Tensor:
        return self.groups.sharding.local(param, with_grad=False).detach()


def shows_averages(groups: Groups) -> bool:
    """Whether the model holds averaged weights in place of the training weights."""
    return any(SET_ASIDE in state for _, state in _stepped(groups))


def holds_average(keys: Collection[str]) -> bool:
    """Whether any of these keys of a parameter's state is needed for its averaged weights."""
    return WEIGHT_AVERAGE.name in keys or ITERATE.name in keys


def without_average(state: State) -> State:
    """A saved state without an EMA that has not followed the run."""
    if WEIGHT_AVERAGE.name in state:
        note_once("The run has gone on without stepforge since its EMA was saved, so the EMA starts again.")
    return {key: value for key, value in state.items() if key not in (WEIGHT_AVERAGE.name, SET_ASIDE, _SHOWN)}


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


def _averaged(groups: Groups, left_out: Collection[int] = ()) -> list[tuple[Tensor, State]]:
    averaged = [(param, state) for param, state in _stepped(groups, left_out) if _has_average(state)]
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


def _stepped(groups: Groups, left_out: Collection[int] = ()) -> Iterator[tuple[Tensor, State]]:
    """This rank's weights with their state, even if a trainer has since taken them out of the groups."""
    for param, state in groups.optimizer.state.items():
        if isinstance(param, Tensor) and isinstance(state, dict) and id(param) not in left_out:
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


def _as_loaded(param: Tensor, state: State) -> Tensor:
    return param


def _taken_as_average(param: Tensor, state: State) -> Tensor:
    """The training weights that have `param` as their average."""
    if WEIGHT_AVERAGE.name in state or not _is_schedule_free(state):
        return param
    return blend_of(param.to(working_dtype(param.dtype)), *_iterate_and_beta(state, param.device))
