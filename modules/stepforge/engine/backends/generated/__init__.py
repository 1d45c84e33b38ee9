"""Kernels in C and CUDA C, generated from the intermediate form. One call steps a whole list of tensors."""

from stepforge.engine.backends.generated.built import GeneratedKernel, target_for, toolchain_version

__all__ = ["GeneratedKernel", "target_for", "toolchain_version"]
