"""Stops a run in which another library's optimizer is about to be given our state, and names the cure.

It patches only torch, so it still holds after an update of the trainer has broken every seam.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepforge.errors import StateError
from stepforge.interop.stock_classes import classes_for, path_of
from stepforge.notices import note_once
from stepforge.plugins.leaving.finding import is_our_state, optimizer_states
from stepforge.plugins.leaving.places import ONETRAINER_STATE, SHARDED, is_sharded
from stepforge.utils.commands import own_command

_MARK = "_guards_resumes"
_last_read: Path | None = None  # the latest file that held our state


class ResumeStopped(BaseException):
    """Not an `Exception`. After one of those in a load, ai-toolkit trains on and SimpleTuner may delete the state."""


@contextmanager
def stop_as_error() -> Iterator[None]:
    """For a place above a trainer's handlers of a failed load, from where it can clean up as after any error."""
    try:
        yield
    except ResumeStopped as stop:
        raise StateError(str(stop)) from None


def convert_command(*options: object) -> str:
    """The command that converts the state which the trainer has just read."""
    return own_command("convert", _last_read or "PATH", *options)


def guard_resumes() -> None:
    """Guard every optimizer that this process builds from now on."""
    import torch

    stock_load, stock_init = torch.load, torch.optim.Optimizer.__init__
    if hasattr(stock_init, _MARK):
        return

    @functools.wraps(stock_load)
    def load(f: Any, *values: Any, **keywords: Any) -> Any:
        global _last_read
        content = stock_load(f, *values, **keywords)
        if any(map(is_our_state, optimizer_states(content))):
            name = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
            _last_read = Path(name).absolute() if isinstance(name, str | os.PathLike) else None
        return content

    @functools.wraps(stock_init)
    def init(self: Any, *values: Any, **keywords: Any) -> None:
        stock_init(self, *values, **keywords)
        # Guarding torch's method is not enough, as bitsandbytes' own neither calls that nor runs any hooks.
        owner: Any = next(kind for kind in type(self).__mro__ if "load_state_dict" in vars(kind))
        if not (_is_ours(self) or hasattr(owner.load_state_dict, _MARK)):
            _replace(owner, "load_state_dict", _guarded(owner.load_state_dict))

    _replace(torch, "load", load)
    _replace(torch.optim.Optimizer, "__init__", init)


def stop_for_shards(optimizer: Any, folder: Path) -> None:
    """For accelerate's folder of FSDP2, from which torch reads only the keys that the new optimizer has."""
    index = folder / "optimizer_0/.metadata"
    is_saved_by_us = index.is_file() and b"stepforge_format" in index.read_bytes()  # a pickle, so it is not loaded
    if is_saved_by_us and not _is_ours(own := getattr(optimizer, "optimizer", optimizer)):
        cause = f"{folder} holds stepforge's state, which the trainer's own {type(own).__name__} cannot read."
        raise ResumeStopped(f"{cause} {SHARDED}")


def _is_ours(optimizer: Any) -> bool:
    return any(kind.__module__.startswith("stepforge.") for kind in type(optimizer).__mro__)


def _replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    vars(function)[_MARK] = True
    setattr(owner, name, function)


def _guarded(stock: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    @functools.wraps(stock)
    def load_state_dict(self: Any, state_dict: Any, *values: Any, **keywords: Any) -> Any:
        is_wrapper = any(isinstance(each, torch.optim.Optimizer) for each in vars(self).values())
        if is_our_state(state_dict) and not (is_wrapper or _is_ours(self)):
            try:
                state_dict = _continued(self, state_dict)
            except Exception as error:  # which a trainer might swallow
                raise ResumeStopped(f"The state that stepforge saved cannot be continued: {error!r}") from error
        return stock(self, state_dict, *values, **keywords)

    return load_state_dict


def _continued(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """The state dict to load, if the class reads our state as it is. Otherwise the run stops."""
    from stepforge.plugins.leaving import conversion

    path, algorithm, name = path_of(type(optimizer)), conversion.algorithm_of(saved), type(optimizer).__name__
    fits = path in classes_for(algorithm)
    if path and fits and conversion.is_plain_for(saved, path):
        plain, lost = conversion.as_it_is(saved, path, optimizer.defaults)
        note_once(" ".join([f"The trainer's own {name} goes on from the state that stepforge saved.", *lost]))
        return plain
    source, choice = _last_read, list[str | None]()
    cause = f"{source or 'The checkpoint'} holds the state of stepforge's {algorithm}, which the trainer's own {name}"
    if source and is_sharded(source):
        raise ResumeStopped(f"{cause} cannot read. {SHARDED}")
    if not (source and source.match(ONETRAINER_STATE.as_posix())):  # its backups name their optimizers
        if not fits:
            raise ResumeStopped(
                f"{cause} cannot continue. Choose the optimizer that saved it, or go on without this saved state."
            )
        choice = [] if conversion.class_for(saved)[0] == path else ["--for", path]
    command = convert_command(*choice)
    raise ResumeStopped(f"{cause} cannot read. Nothing was changed. This writes a copy that it continues:\n{command}")
