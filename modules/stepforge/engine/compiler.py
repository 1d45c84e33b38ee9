"""Kernels through torch.compile, with one graph each and an eager fallback.

A kernel is traced on scratch tensors of a fixed size, with every size symbolic, and checked against its eager
form. Steps then call the compiled graph directly. So a failure cannot touch the user's tensors, the code does not
depend on which tensor came first, and no shape, thread or global setting causes another graph.
"""

import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.engine import inductor
from stepforge.engine.examples import CompiledKernelMismatchError, Runner, audit, example_inputs
from stepforge.engine.kernel import Kernel
from stepforge.engine.numbers import Numbers
from stepforge.errors import CompileFallbackWarning
from stepforge.notices import warn

# Batch, rows and columns: distinct primes, so that nothing is assumed equal or divisible. Few and large tensors
# lead Inductor to parallelise within a tensor, which serves every case.
_TRACED_SHAPE = (3, 521, 509)

_lock = threading.RLock()
_tracers: dict[tuple[Kernel, torch.device], "_Tracer"] = {}


class Compiler:
    """One optimizer's compiled kernels."""

    def __init__(self) -> None:
        self.runners: dict[tuple[Kernel, torch.device], Runner] = {}
        self.failures: dict[str, str] = {}  # by device type

    def runner(self, kernel: Kernel, numbers: Numbers) -> Runner | None:
        """The compiled kernel, or None where compiling has failed."""
        device = numbers.vector.device
        key = (kernel, device)
        if key not in self.runners and device.type not in self.failures:
            try:
                with _lock:
                    if key not in _tracers or _tracers[key].is_worn:
                        _tracers[key] = _Tracer(kernel)
                    self.runners[key] = _tracers[key].build(numbers)
            except Exception as error:
                first = not self.failures
                self.failures[device.type] = explain(error)
                if first:
                    message = f"torch.compile failed on {device}, so the optimizer runs eagerly: right, but slower."
                    warn(f"{message} {self.failures[device.type]}", CompileFallbackWarning)
        return self.runners.get(key)


def explain(error: BaseException) -> str:
    """The cause of a failure to compile, and its cure."""
    text = f"{type(error).__name__}: {error}"
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    cause = next((line for line in lines if "error:" in line or "error C" in line), None) or " ".join(lines[:2])
    folded = text.casefold()
    if "omp.h" in folded:
        cure = (
            "OpenMP's omp.h is missing. On Windows, start from the 'x64 Native Tools Command Prompt' or run "
            "vcvars64.bat; elsewhere, install the compiler's OpenMP package."
        )
    elif "triton" in folded:
        package = "triton-windows" if sys.platform == "win32" else "triton"
        cure = f"Install the release of {package} that matches your torch: pip install {package}"
    elif "python.h" in folded:
        cure = "Install Python's headers (python3-dev on Debian and Ubuntu)."
    elif "compiler" in folded or "cppcompileerror" in folded:
        cure = "Install a C++ compiler (g++, clang++, or Visual Studio's C++ Build Tools), or point CXX at one."
    elif isinstance(error, CompiledKernelMismatchError):
        cure = "Try another release of torch, and please report this."
    else:
        cure = "Run `stepforge doctor`, or switch compile off."
    return f"Cause: {cause[:400]} Cure: {cure}"


class _Tracer:
    """Holds one kernel's torch.compile function, and catches the graph that it calls."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.graphs = 0
        self.audited: Callable[..., Any] | None = None
        self.last_call: tuple[Callable[..., Any], Sequence[Any], Sequence[Tensor]] | None = None

        def step(tensors: Mapping[str, Tensor], numbers: Tensor) -> dict[str, Tensor]:
            return kernel(tensors, {name: numbers[place] for place, name in enumerate(kernel.number_names)})

        # Dynamo's recompile limit is per code object, so each kernel gets its own.
        own = types.FunctionType(step.__code__.replace(), step.__globals__, closure=step.__closure__)
        self.function = torch.compile(own, backend=self._backend, fullgraph=True, dynamic=False)

    @property
    def is_worn(self) -> bool:
        """Optimizers built under other global settings have used up half of Dynamo's limit."""
        return self.graphs >= 4

    def _backend(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.graphs += 1
        compiled = inductor.compile_graph(graph, inputs)

        def call(*arguments: Any) -> Any:
            outputs = compiled(*arguments)
            self.last_call = (compiled, arguments, outputs)
            return outputs

        return call

    def build(self, numbers: Numbers) -> Runner:
        tensors = example_inputs(self.kernel, numbers.vector.device, *_TRACED_SHAPE, fewer_samples=2)
        for tensor in tensors.values():
            torch._dynamo.mark_dynamic(tensor, [dim for dim, size in enumerate(tensor.shape) if size > 1])
        results = self.function(tensors, numbers.vector)
        if self.last_call is None:
            raise RuntimeError("torch.compile is switched off in this process, so it made no graph.")
        (compiled, arguments, outputs), self.last_call = self.last_call, None
        runner = _direct_call(compiled, arguments, outputs, tensors, numbers.vector, results)
        if compiled is not self.audited:
            audit(self.kernel, runner, numbers)
            self.audited = compiled
        return runner


def _direct_call(
    compiled: Callable[..., Any],
    arguments: Sequence[Any],
    outputs: Sequence[Tensor],
    tensors: Mapping[str, Tensor],
    vector: Tensor,
    results: Mapping[str, Tensor],
) -> Runner:
    """Work out from one traced call where each of the graph's arguments comes from."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    sizes = {size: (name, dim) for name, tensor in tensors.items() for dim, size in enumerate(tensor.shape)}
    tensor_places = [(place, names[id(each)]) for place, each in enumerate(arguments) if id(each) in names]
    size_places = [(place, *sizes[each]) for place, each in enumerate(arguments) if isinstance(each, int)]
    vector_places = [place for place, each in enumerate(arguments) if each is vector]
    count = len(arguments)
    if len(tensor_places) + len(size_places) + len(vector_places) != count:
        raise RuntimeError("the traced graph takes an argument of unknown origin.")
    output_ids = [id(output) for output in outputs]
    result_places = [(name, output_ids.index(id(result))) for name, result in results.items()]

    def run(tensors: Mapping[str, Tensor], numbers: Numbers) -> dict[str, Tensor]:
        values: list[Any] = [numbers.vector] * count
        for place, name in tensor_places:
            values[place] = tensors[name]
        for place, name, dim in size_places:
            values[place] = tensors[name].shape[dim]
        outputs = compiled(*values)
        return {name: outputs[place] for name, place in result_places}

    return run
