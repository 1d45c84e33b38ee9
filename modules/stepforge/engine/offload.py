"""Lends a device the state that lives in host memory, a batch at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

LANES = 2  # one is in transit while the other is worked on
ALIGNMENT = 64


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
    """Copies on a stream of their own, ordered against the stream that computes."""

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
    return StreamLink(device) if device.type == "cuda" and torch.cuda.is_available() else Link()


class _Lane:
    """A pinned host buffer and its twin on the device."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.link = open_link(device)
        self.host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.link.pins)
        self.device = torch.empty(size, dtype=torch.uint8, device=device)
        self.owed: list[tuple[Tensor, Tensor]] = []

    def drain(self) -> None:
        self.link.wait()
        for target, source in self.owed:
            target.copy_(source)
        self.owed = []


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lanes: list[_Lane | None] = [None] * LANES
        self._turn = 0

    @contextmanager
    def lend(self, rows: Mapping[str, Sequence[Tensor]], *, write_back: bool) -> Iterator[dict[str, Tensor]]:
        """A stack on the device for each key's rows. Changes reach the rows by the next `flush`."""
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
        lane.link.upload(lane.device[:size], lane.host[:size])
        try:
            yield carve(lane.device)
        finally:  # also makes the lane's next upload wait for these kernels
            lane.link.download(lane.host[:size], lane.device[:size])
        if write_back:
            lane.owed = pairs

    @property
    def nbytes(self) -> int:
        """On the device."""
        return sum(lane.device.nbytes for lane in self._lanes if lane is not None)

    def flush(self) -> None:
        for lane in self._lanes:
            if lane is not None:
                lane.drain()

    def _next_lane(self, size: int) -> _Lane:
        self._turn = turn = (self._turn + 1) % LANES
        lane = self._lanes[turn]
        if lane is not None:
            lane.drain()
        if lane is None or lane.host.numel() < size:
            lane = self._lanes[turn] = None  # free the old buffers first
            lane = self._lanes[turn] = _Lane(self._device, size)
        return lane
