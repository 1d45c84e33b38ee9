"""Runs the tests in sanitized/. AddressSanitizer must be loaded first, to put red zones round torch's tensors."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepforge.engine.backends.generated.nvrtc import Nvrtc
from stepforge.engine.backends.generated.target import ToolchainError

_FOLDER = Path(__file__).with_name("sanitized")


def _library(name):
    found = subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True, check=True)
    path = Path(found.stdout.strip())
    assert path.is_absolute(), f"g++ has no {name}"
    return str(path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_cuda_kernels_and_launches_under_address_sanitizer():
    _run(_FOLDER, "--ignore", _FOLDER / "test_ptx.py")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs LD_PRELOAD and g++")
def test_the_ptx_of_nvrtc_under_address_sanitizer():
    try:
        Nvrtc()
    except ToolchainError as error:
        pytest.skip(str(error))
    _run(_FOLDER / "test_ptx.py")


def _run(*tests):
    environment = {
        "STEPFORGE_TEST_DEVICE": "stand-in",
        "LD_PRELOAD": " ".join(map(_library, ("libasan.so", "libstdc++.so"))),  # the second, for torch's exceptions
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "OMP_NUM_THREADS": "1",
    }
    # A sanitizer's report ends the process, and would be lost if pytest captured the descriptor.
    options = ("-v", "--capture=sys", "-p", "no:cacheprovider")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *tests],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[:6000]
