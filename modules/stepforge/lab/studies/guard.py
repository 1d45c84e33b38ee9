"""`python guard.py LOCK COMMAND...` runs a trainer for as long as its own input stays open.

The system closes that pipe however the sweep ends, so even a killed sweep leaves no trainer on the card.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from filelock import FileLock

_GRACE = 10  # seconds in which a launcher can end its ranks, some of which have sessions of their own

if sys.platform == "win32":
    import ctypes

    _LIMITS, _LIMITS_SIZE, _FLAGS_AT, _KILL_ON_CLOSE = 9, 144, 16, 0x2000

    def _adopt_descendants() -> None:
        """Join a job, all of whose processes Windows ends when this one does."""
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job, limits = ctypes.c_void_p(kernel.CreateJobObjectW(None, None)), ctypes.create_string_buffer(_LIMITS_SIZE)
        ctypes.c_uint32.from_buffer(limits, _FLAGS_AT).value = _KILL_ON_CLOSE
        is_limited = kernel.SetInformationJobObject(job, _LIMITS, limits, _LIMITS_SIZE)
        if not (is_limited and kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))):  # -1 is this process
            raise ctypes.WinError(ctypes.get_last_error())

    def _end(trainer: subprocess.Popen[bytes]) -> None:
        trainer.kill()
else:

    def _adopt_descendants() -> None:
        """The trainer's own process group does that."""

    def _end(trainer: subprocess.Popen[bytes]) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(trainer.pid, number)
                trainer.wait(_GRACE)


def main(lock: str, *command: str) -> int:
    over = threading.Event()

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        over.set()

    signal.signal(signal.SIGTERM, lambda *_: over.set())
    _adopt_descendants()
    with FileLock(lock):  # a resumed sweep waits for it, and so for the card
        trainer = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        for wait in (trainer.wait, lambda: os.read(0, 1)):
            threading.Thread(target=end_after, args=[wait], daemon=True).start()
        over.wait()
        _end(trainer)
        status = trainer.wait()
    return status if status >= 0 else 128 - status  # as a shell tells of a signal


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # an orderly exit could wait for the thread that still reads
