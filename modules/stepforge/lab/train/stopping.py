"""Ctrl-C and SIGTERM as requests, so that a run can save before it ends."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform == "win32":  # where a program asks another to stop with Ctrl-Break, as no SIGTERM can be sent
    _SIGNALS.append(signal.SIGBREAK)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step finish. The second acts as usual."""
    stop = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.getsignal(number) for number in _SIGNALS if on_main_thread}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        stop.set()
        restore()

    for number in earlier:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        restore()
