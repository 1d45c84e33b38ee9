"""Compiles kernels with torch.compile, where they cannot be generated.

A kernel is traced once, on scratch tensors with symbolic sizes, and steps call the compiled graph directly. The code
therefore does not depend on which tensor came first, and no shape, thread or global setting causes another graph.
"""

import itertools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepforge.engine.backends.audit import Runner, example_inputs
from stepforge.engine.ir.interpreter import interpreter
from stepforge.engine.ir.trace import trace
from stepforge.engine.kernel import Kernel
from stepforge.engine.numbers import Numbers
from stepforge.utils.commands import own_command, pip_command

# Batch, rows and columns: distinct primes, so that nothing is assumed equal or divisible. Few and large tensors
# lead Inductor to parallelise within a tensor, which serves every case.
_TRACED_SHAPE = (3, 521, 509)

_OPTIONS = {
    "compile_threads": 1,  # errors surface here, and no worker pool starts inside the trainer
    "deterministic": True,  # a reduction tuned by timing could sum in another order after a resume
    "dynamic_scale_rblock": False,  # likewise, for a torch that lacks the option above
    "joint_graph_constant_folding": False,  # in torch 2.6 it fixes any length that is used as a number
    "max_autotune": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
    "use_fast_math": False,
    "cpp.enable_unsafe_math_opt_flag": False,
    "cpp.dynamic_threads": True,
    # Only decides which loops are parallel. Code that was planned and cached for one thread would never use more.
    "cpp.threads": 2,
}
_serial = itertools.count()


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compile with Inductor, using those of `_OPTIONS` that this version of torch has."""
    from torch import _inductor

    known = set(_inductor.list_options())
    compiled: Any = _inductor.compile(graph, list(inputs), {name: _OPTIONS[name] for name in known & set(_OPTIONS)})
    return compiled  # type: ignore[no-any-return]


def build(kernel: Kernel, numbers: Numbers) -> Runner:
    """Trace and compile a kernel."""
    program, calls = interpreter(trace(kernel)), []

    def step(tensors: Mapping[str, Tensor], numbers: Tensor) -> dict[str, Tensor]:
        return program(tensors, numbers)

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = compile_graph(graph, inputs)

        def call(*arguments: Any) -> Any:
            calls.append((compiled, arguments, compiled(*arguments)))
            return calls[-1][-1]

        return call

    tensors = example_inputs(kernel, numbers.device, *_TRACED_SHAPE, fewer_samples=2)
    for tensor in tensors.values():
        torch._dynamo.mark_dynamic(tensor, [dim for dim, size in enumerate(tensor.shape) if size > 1])
    # Dynamo's recompile limit is per code object, so each kernel gets its own. It also needs a name of its own, or
    # torch 2.6 turns the constants in which two kernels differ into arguments.
    code = step.__code__.replace(co_name=f"step_{next(_serial)}")
    own = types.FunctionType(code, step.__globals__, closure=step.__closure__)
    results = torch.compile(own, backend=backend, fullgraph=True, dynamic=False)(tensors, numbers.vector)
    if not calls:
        raise RuntimeError("torch.compile is switched off in this process, so it made no graph.")
    return _direct_call(*calls.pop(), tensors, numbers.vector, results)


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
        cure = f"Install the release of {package} that matches your torch: {pip_command(package)}"
    elif "python.h" in folded:
        cure = "Install Python's headers (python3-dev on Debian and Ubuntu)."
    elif "compiler" in folded or "cppcompileerror" in folded:
        cure = "Install a C++ compiler (g++, clang++, or Visual Studio's C++ Build Tools), or point CXX at one."
    else:
        cure = f"Run `{own_command('doctor')}`, or switch compile off."
    return f"Cause: {cause[:400]} Cure: {cure}"


def version_advice() -> str:
    """Advice to upgrade, on torch 2.6, whose Inductor cannot compile the packing of signs for a CPU."""
    if torch.__version__ >= "2.7":
        return ""
    return f" This is torch {torch.__version__}, and torch.compile may need torch 2.7 for this kernel."


def _direct_call(
    compiled: Callable[..., Any],
    arguments: Sequence[Any],
    outputs: Sequence[Tensor],
    tensors: Mapping[str, Tensor],
    vector: Tensor,
    results: Mapping[str, Tensor],
) -> Runner:
    """A runner that calls the compiled graph without Dynamo, with its arguments matched from one traced call."""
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
