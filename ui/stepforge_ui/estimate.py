"""Answers each line of JSON on standard input with what that config takes in memory, as `stepforge memory` does.

It runs in its own process, apart from the window, which would otherwise wait for torch to load.
"""

import json
import math
import sys
from pathlib import Path

import torch

from stepforge import OptimizerConfig, StepforgeError
from stepforge.factory.memory import footprint
from stepforge.lab.bench.cases import workloads
from stepforge.presets import Preset
from stepforge.sizing.headers import read_model
from stepforge.sizing.job import Job, chosen_parts, tensors_of
from stepforge.utils.tables import amount


def describe(config: OptimizerConfig, workload: str | tuple[str, int], dtype: str) -> str:
    """The estimate in words. `workload` is a name, or a model's path and a LoRA's rank (0 for a full fine-tune)."""
    if isinstance(workload, str):
        shapes = workloads()[workload]
        size = footprint(config, shapes, {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
    else:
        parts = read_model(Path(workload[0]))
        job = Job(
            tensors_of(parts, chosen_parts(parts)), Preset(config, {"lora_rank": workload[1], "precision": dtype})
        )
        shapes, size = list(job.trained.values()), job.footprint()
    weights = "trained weights" if isinstance(workload, str) else "weights"
    rest = f"Gradients {amount(size.gradients)}, {weights} {amount(size.weights)}. Activations are not counted."
    if size.state is None:
        return f"State is not known for another library's optimizer. {rest}"
    state = size.state + size.offloaded
    place = f", with {amount(size.offloaded)} of it in RAM" if size.offloaded else ""
    return f"State {amount(state)}{place}: {state / sum(map(math.prod, shapes)):.2f} bytes a weight. {rest}"


if __name__ == "__main__":
    for line in sys.stdin:
        values, *rest = json.loads(line)
        try:
            answer = describe(OptimizerConfig.from_dict(values), *rest)
        except StepforgeError as error:
            answer = str(error)
        print(json.dumps({"answer": answer}), flush=True)
