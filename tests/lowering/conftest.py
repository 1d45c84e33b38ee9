"""Optional: Inductor's CUDA path without a GPU. Needs CPU-only torch, g++, triton, and a process of its own.

STEPFORGE_TEST_DEVICE=triton pytest tests/lowering
"""

import os

import pytest

if os.environ.get("STEPFORGE_TEST_DEVICE") == "triton":
    from simulated import simtriton

    DEVICE = simtriton.install()
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    return DEVICE
