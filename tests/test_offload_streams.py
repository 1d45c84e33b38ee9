"""The order of the offloader's transfers, on streams that run each copy as late as their waits allow."""

from contextlib import contextmanager
from functools import partial

import torch

from stepforge.engine import offload


class LazyStream:
    def __init__(self, device=None):
        self.queue, self.done = [], 0

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.queue[self.done - 1]()

    def wait_stream(self, other):
        self.queue.append(partial(other.run_until, len(other.queue)))

    def synchronize(self):
        self.run_until(len(self.queue))


class LazyApi:
    Stream = LazyStream

    def __init__(self):
        self.compute = self.current = LazyStream()

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.compute


def test_state_arrives_before_its_kernel_and_returns_after_it(monkeypatch):
    api, copy = LazyApi(), torch.Tensor.copy_

    def lazy_copy(target, source, non_blocking=False):
        return api.current.queue.append(partial(copy, target, source)) if non_blocking else copy(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", lazy_copy)
    monkeypatch.setattr(offload.StreamLink, "pins", False)
    monkeypatch.setattr(offload, "open_link", partial(offload.StreamLink, api=api))
    offloader = offload.Offloader(torch.device("cpu"))
    states = [
        {"m": torch.full((size,), float(size)), "step": torch.zeros(1, dtype=torch.int32)} for size in (5, 40, 7, 90, 3)
    ]
    for _ in range(2):
        for state in states:
            with offloader.lend(state, write_back=True) as lent:
                api.compute.queue += [partial(lent["m"].mul_, 2), partial(lent["step"].add_, 1)]
        assert api.compute.done < len(api.compute.queue)  # the host ran ahead, so transfers can overlap
        offloader.flush()
    assert [(state["m"].unique().tolist(), state["step"].item()) for state in states] == [
        ([4.0 * size], 2) for size in (5, 40, 7, 90, 3)
    ]
