"""Two streams at their worst: one sees a write of the other only if it has waited for it."""

from types import SimpleNamespace


class Streams:
    def __init__(self):
        self._queued = self._seen = 0  # how many writes the training stream has, and the transfers have waited for
        self._before = {}
        self.training = SimpleNamespace(record_event=self._event, wait_event=lambda _: None)
        self.transfers = SimpleNamespace(
            record_event=self._event, wait_event=self._wait, wait_stream=lambda _: self._wait(self._event())
        )

    def _event(self):
        return SimpleNamespace(writes=self._queued, query=lambda: False)

    def _wait(self, event):
        self._seen = max(self._seen, event.writes)

    def queue_write(self, param):
        """Call it just before the write."""
        self._queued += 1
        self._before[param] = (self._queued, param.detach().cpu().clone())

    def show_to_transfer(self, param):
        """Take back a write that a copy on the other stream would overtake."""
        count, values = self._before.pop(param, (0, None))
        if count > self._seen:
            param.data.copy_(values)
