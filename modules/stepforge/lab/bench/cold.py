"""An optimizer's first steps, timed in a new process whose compiler caches are its own."""

import json
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

import torch

from stepforge.lab.bench import meters
from stepforge.lab.bench.cases import CASES, Shapes
from stepforge.lab.bench.contenders import Contender, Tensors
from stepforge.lab.bench.race import WARM_UP_STEPS, Result

# Inductor keeps its precompiled header in the temporary folder, wherever its cache is.
_CACHES = ("STEPFORGE_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR", "TEMP")


class FirstSteps(NamedTuple):
    seconds: list[float]
    backend: str | None


def first_steps(shapes: Shapes, case: str, name: str, device: torch.device, steps: int, cache: str) -> FirstSteps:
    """Raises ChildProcessError with the process's last words if it fails."""
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps([shapes, case, name, str(device), steps]),
        env={**os.environ, **dict.fromkeys(_CACHES, cache)},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise ChildProcessError(done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}")
    return FirstSteps(*json.loads(done.stdout.splitlines()[-1]))


def time_compiles(result: Result, shapes: Shapes, device: torch.device) -> None:
    """How much longer the warm-up steps take than later ones: with empty caches, then with what that run left."""
    with tempfile.TemporaryDirectory() as cache:
        for attribute in ("cold_compile_s", "warm_compile_s"):
            try:
                times = first_steps(shapes, result.case, result.contender, device, WARM_UP_STEPS + 1, cache).seconds
            except ChildProcessError as error:
                result.failure = f"timing its compile failed: {error}"
                return
            setattr(result, attribute, sum(times[:-1]) - WARM_UP_STEPS * times[-1])


def _in_this_process(shapes: Shapes, case: str, name: str, device: str, steps: int) -> FirstSteps:
    tensors = Tensors(shapes, CASES[case], torch.device(device))
    contender, times = Contender(name, CASES[case], tensors.params), []
    for _ in range(steps):
        tensors.give_fresh_gradients()
        times.append(meters.seconds(contender.step, tensors.device))
    return FirstSteps(times, contender.backend)


if __name__ == "__main__":
    print(json.dumps(_in_this_process(*json.load(sys.stdin))))
