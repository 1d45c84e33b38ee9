"""Runs tests/device on the simulated device, which cannot be uninstalled and so needs its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from simulated import simdev


@pytest.mark.slow
@pytest.mark.skipif(not simdev.AVAILABLE, reason="a device that is written in Python needs a torch after 2.9")
def test_placement_on_the_simulated_device():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parents[1] / "device"],
        env={**os.environ, "STEPFORGE_TEST_DEVICE": "simulated"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
