"""Moves offloaded state to a device and back through buffers, one batch at a time."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.ambient import lasting_tensors

LANES = 2  # one is in transit while the other is worked on
ALIGNMENT = 64

_Copies = list[tuple[Tensor, Tensor]]  # state tensors, each with its view in a pinned buffer


def lane_capacity(budget_mb: float, parts: int) -> int:
    """The bytes of state that one batch may have."""
    return int(budget_mb * 2**20) // LANES - parts * ALIGNMENT


class Link:
    """Blocking copies, for a device without streams."""

    pins = False

    def upload(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def download(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def wait(self) -> None:
        pass


class StreamLink(Link):
    """Asynchronous copies on a separate stream, synchronised with the compute stream."""

    pins = True

    def __init__(self, device: torch.device, api: Any = torch.cuda) -> None:
        self._device, self._api = device, api
        self._stream = api.Stream(device)
        self._fresh = True

    def upload(self, target: Tensor, source: Tensor) -> None:
        compute = self._api.current_stream(self._device)
        if self._fresh:  # the allocator may have handed out memory that queued kernels still use
            self._stream.wait_stream(compute)
            self._fresh = False
        with self._api.stream(self._stream):
            target.copy_(source, non_blocking=True)
        compute.wait_stream(self._stream)

    def download(self, target: Tensor, source: Tensor) -> None:
        self._stream.wait_stream(self._api.current_stream(self._device))
        with self._api.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        self._stream.synchronize()


def open_link(device: torch.device) -> Link:
    """The best kind of `Link` that the device supports."""
    return StreamLink(device) if device.type == "cuda" and torch.cuda.is_available() else Link()


class _Lane:
    """A pinned host buffer and a device buffer of the same size."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.link = open_link(device)
        with lasting_tensors():
            self.host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.link.pins)
            self.device = torch.empty(size, dtype=torch.uint8, device=device)
        self.owed: _Copies | None = None  # None while no copy is in flight

    def drain(self) -> None:
        """Wait for the lane's copy, and write the state back. It can be repeated after an interruption."""
        if self.owed is not None:
            self.link.wait()
            with torch.inference_mode():  # state that was created in inference mode can be written only there
                for row, pinned in self.owed:
                    row.copy_(pinned)
            self.owed = None


class Offloader:
    """Lends state to one device through two alternating lanes.

    Follow each `lend` with a `take_back`, and hold `lock` between them. Do not read those rows or lend them again
    before a `flush`.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        self._device = device
        self._lanes: list[_Lane | None] = [None] * LANES
        self._turn = 0
        self._loan: tuple[_Lane, int, _Copies] | None = None
        # Drain before the buffers are freed. The allocator does not know that a lane's stream may still use them.
        weakref.finalize(self, _drain, self._lanes).atexit = False

    def lend(self, rows: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
        """Copy each key's rows to the device, and return them as a stack for each key."""
        spans, size = {}, 0
        for key, own in rows.items():
            spans[key] = slice(size, size + len(own) * own[0].nbytes)
            size = -(-spans[key].stop // ALIGNMENT) * ALIGNMENT
        lane = self._next_lane(size)

        def carve(buffer: Tensor) -> dict[str, Tensor]:
            return {
                key: buffer[spans[key]].view(own[0].dtype).view(len(own), *own[0].shape) for key, own in rows.items()
            }

        pairs = [pair for key, stack in carve(lane.host).items() for pair in zip(rows[key], stack, strict=True)]
        for row, pinned in pairs:
            pinned.copy_(row)
        self._loan, lane.owed = (lane, size, pairs), []
        lane.link.upload(lane.device[:size], lane.host[:size])
        return carve(lane.device)

    def take_back(self, *, write_back: bool) -> None:
        """End the loan, if one is open. With `write_back`, the stacks reach their rows by the next `flush`."""
        if self._loan is not None:
            lane, size, pairs = self._loan
            lane.link.download(lane.host[:size], lane.device[:size])  # also makes the lane wait for the kernels
            lane.owed, self._loan = pairs if write_back else [], None

    @property
    def nbytes(self) -> int:
        """The device memory that the lanes take."""
        return sum(lane.device.nbytes for lane in self._lanes if lane is not None)

    def flush(self) -> None:
        """Wait until all state that was taken back has reached its rows."""
        with self.lock:
            _drain(self._lanes)

    def _next_lane(self, size: int) -> _Lane:
        self._turn = turn = (self._turn + 1) % LANES
        lane = self._lanes[turn]
        if lane is not None:
            lane.drain()
        if lane is None or lane.host.numel() < size:
            lane = self._lanes[turn] = None  # free the old buffers first
            lane = self._lanes[turn] = _Lane(self._device, size)
        return lane


_in_use: weakref.WeakValueDictionary[tuple[torch.device, float], Offloader] = weakref.WeakValueDictionary()


def shared_offloader(device: torch.device, budget_mb: float) -> Offloader:
    """The offloader for a device and a budget. Optimizers share it, so the budget covers all of them together."""
    return _in_use.get((device, budget_mb)) or _in_use.setdefault((device, budget_mb), Offloader(device))


def _drain(lanes: Sequence[_Lane | None]) -> None:
    for lane in lanes:
        if lane is not None:
            lane.drain()
