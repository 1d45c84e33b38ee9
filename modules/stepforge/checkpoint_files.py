"""Checkpoints on disk."""

import os
import zipfile
from typing import Any

import torch

from stepforge.errors import StateError
from stepforge.files import atomic_writer


def save_checkpoint(content: Any, path: str | os.PathLike[str]) -> None:
    """`torch.save`, but a crash while saving leaves the earlier file whole."""
    with atomic_writer(path) as stream:
        torch.save(content, stream)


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
        cause = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise StateError(f"{path} is truncated, damaged or not a checkpoint of plain values: {cause}") from None
