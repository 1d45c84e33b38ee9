"""Tells whether a backward pass is running, and when it ends."""

import threading
from collections.abc import Callable

import torch


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class BackwardEnd:
    """Calls back once, as the outermost watched backward pass ends. There is no call if the pass raises."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._tasks: set[int] = set()
        self._lock = threading.Lock()

    @property
    def is_awaited(self) -> bool:
        return bool(self._tasks)

    def watch(self, *_: object) -> None:
        """Wait for the end of the running pass. Call it from inside that pass."""
        task = torch._C._current_graph_task_id()
        with self._lock:
            if task not in self._tasks:
                self._tasks.add(task)
                torch.autograd.Variable._execution_engine.queue_callback(self._on_end)

    def forget(self) -> None:
        self._tasks.clear()

    def _on_end(self) -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:  # reentrant checkpointing runs a backward inside the real one
            enclosing.register_hook(self.watch)
            return
        self.forget()
        self._callback()
