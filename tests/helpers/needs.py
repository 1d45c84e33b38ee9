"""The markers for what a machine may lack. Each function gives the reason to skip a test, or None."""

import functools

import pytest
import torch

from stepforge.engine.backends.generated import toolchain_version
from stepforge.engine.backends.generated.target import ToolchainError
from stepforge.lab.doctor import checks


@functools.cache
def no_c_compiler():
    try:
        toolchain_version(torch.device("cpu"))
    except ToolchainError as error:
        return f"needs generated kernels for the CPU. {str(error).partition(' Cure:')[0]}"
    return None


def no_cpp_compiler():
    return None if checks._compiler() else "torch.compile needs a C++ compiler, and none is on the PATH or in CXX"


NEEDS = {"needs_c_compiler": no_c_compiler, "needs_cpp_compiler": no_cpp_compiler}

eager_and_compiled = pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.needs_c_compiler)]
)
