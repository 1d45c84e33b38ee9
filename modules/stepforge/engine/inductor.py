"""How stepforge's graphs, and no others, are handed to Inductor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

_OPTIONS = {
    "compile_threads": 1,  # errors surface here, and no worker pool starts inside the host
    "deterministic": True,  # a reduction tuned by timing could sum in another order after a resume
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
    "use_fast_math": False,
    "cpp.enable_unsafe_math_opt_flag": False,
    "cpp.dynamic_threads": True,
    # Only decides which loops are shared out. Planned for one thread, and cached, a tensor would never get two.
    "cpp.threads": 2,
}


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch import _inductor

    known = set(_inductor.list_options())
    options = {name: value for name, value in _OPTIONS.items() if name in known}
    with _vector_bit_casts(), _loops_that_parallelise(), _vector_counting():
        compiled: Any = _inductor.compile(graph, list(inputs), options)
    return compiled  # type: ignore[no-any-return]


@contextmanager
def _vector_bit_casts() -> Iterator[None]:
    """Have the C++ back end reinterpret float and int32 vectors in their registers.

    Its own code goes through an array on the stack, which triples the cost of stochastic rounding. Dynamo holds
    its compile lock meanwhile, so the host's graphs do not see this. On a torch without the hook it does nothing.
    """
    from torch._inductor.codegen import cpp
    from torch._inductor.virtualized import V

    overrides: Any = getattr(cpp, "CppVecOverrides", object)
    stock = vars(overrides).get("to_dtype_bitcast")
    if not isinstance(stock, staticmethod):
        yield
        return
    names = {torch.float32: "float", torch.int32: "int32_t"}

    def to_dtype_bitcast(value: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> Any:
        if {dtype, src_dtype} != set(names) or not getattr(value, "is_vec", False):
            return stock(value, dtype, src_dtype)
        target, registers = names[dtype], V.kernel._get_num_vectors(dtype)
        if registers == 1:
            return f"at::vec::cast<{target}>(at::vec::Vectorized<{names[src_dtype]}>({value}))"
        casts = " ".join(f"out[{each}] = at::vec::cast<{target}>({value}[{each}]);" for each in range(registers))
        return f"[&]() {{ at::vec::VectorizedN<{target}, {registers}> out; {casts} return out; }}()"

    overrides.to_dtype_bitcast = staticmethod(to_dtype_bitcast)
    try:
        yield
    finally:
        overrides.to_dtype_bitcast = stock


def _loops_that_parallelise() -> AbstractContextManager[Any]:
    """Keep the C++ back end from merging loops over the batch, which leaves a single tensor to one thread."""
    from torch._inductor.codegen import cpp

    scheduling = getattr(cpp, "CppScheduling", object)
    if not hasattr(scheduling, "can_fuse_vertical_outer_loop"):
        return nullcontext()
    return patch.object(scheduling, "can_fuse_vertical_outer_loop", lambda *_: False)


def _vector_counting() -> AbstractContextManager[Any]:
    """Have the C++ back end add a constant vector to an index. Its own scalar loop doubles a step's time."""
    from torch._inductor.codegen import cpp

    kernel: Any = getattr(cpp, "CppVecKernel", object)
    if not (hasattr(kernel, "arange") and hasattr(kernel, "_get_vec_type")):
        return nullcontext()
    stock = kernel.arange

    def arange(self: Any, index: Any, stride: Any) -> Any:
        if index.dtype.is_floating_point:
            return stock(self, index, stride)
        vector = self._get_vec_type(index.dtype)
        counted = self.cse.generate(self.compute, f"{vector}({index}) + {vector}::arange(0, {stride})")
        counted.dtype, counted.is_vec = index.dtype, True
        return counted

    return patch.object(kernel, "arange", arange)
