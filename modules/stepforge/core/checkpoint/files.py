"""Checkpoints on disk."""

import copy
import operator
import os
import pickle
import zipfile
from collections import Counter, OrderedDict
from typing import Any

import torch

from stepforge.errors import StateError
from stepforge.notices import logger
from stepforge.utils.files import atomic_writer


def save_checkpoint(content: Any, path: str | os.PathLike[str]) -> None:
    """`torch.save`, but whatever goes wrong leaves the earlier file whole.

    NumPy's numbers are stored as plain ones. Anything else that `load_checkpoint` would refuse is logged.
    """
    with atomic_writer(path) as stream:
        try:
            torch.save(_with_plain_numbers(content), stream)
        except RuntimeError as error:
            # When a write fails, torch still closes its archive, and that error hides the cause.
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise
        stream.seek(0)
        try:
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
        except pickle.UnpicklingError as error:
            foreign = [f"a value ({error})"]
    if foreign:  # only logged: the trainer may turn warnings into errors, and an error would lose the save
        logger.warning(
            f"{os.fspath(path)} is saved, but holds {', '.join(sorted(foreign))}, which load_checkpoint refuses. "
            "Store only tensors and plain values, or load it inside torch.serialization.safe_globals."
        )


def _with_plain_numbers(value: Any, enclosing: tuple[int, ...] = ()) -> Any:
    """Replace NumPy's numbers. Containers without any are not copied, so shared and circular references survive."""
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return value.item()
    is_mapping = type(value) in (dict, OrderedDict, Counter)
    if id(value) in enclosing or not (is_mapping or type(value) in (list, tuple, set)):
        return value
    items = list(value.items() if is_mapping else value)
    converted = [_with_plain_numbers(item, (*enclosing, id(value))) for item in items]
    if all(map(operator.is_, converted, items)):
        return value
    if not is_mapping:
        return type(value)(converted)
    plain = copy.copy(value)  # a module's state dict has an attribute to keep
    plain.clear()
    plain.update(dict(converted))
    return plain


def load_checkpoint(path: str | os.PathLike[str]) -> Any:
    """`torch.load` to the CPU with `weights_only=True`. A damaged file raises `StateError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch.load checks no sums, so a flipped bit in a tensor would pass. It can be told to write none.
            damaged = archive.testzip() if any(member.CRC for member in archive.infolist()) else None
        if damaged is not None:
            raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
        return torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise StateError(f"{path} cannot be read: {error.strerror}.") from None
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (foreign := _foreign_classes(path)):
            raise StateError(
                f"{path} is not a checkpoint of plain values. It holds {', '.join(foreign)}, and loading other "
                "libraries' objects could run code. Have the program save it without those."
            ) from None
        cause = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise StateError(f"{path} is truncated, damaged or not a checkpoint of plain values: {cause}") from None


def _foreign_classes(path: str | os.PathLike[str]) -> list[str]:
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except pickle.UnpicklingError:
        return []
