"""The panel in real windows. They run in a process of their own, as Xlib ends one whose screen goes away."""

import subprocess
import sys
from pathlib import Path

import pytest

from screen import virtual_screen


@pytest.mark.slow
def test_the_windows():
    pytest.importorskip("tkinter")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--capture=sys",  # on Windows, swapping the standard handles breaks Tcl's reading of its own files
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("window_checks.py"),
    ]
    with virtual_screen():
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
