"""Answers each line of JSON on standard input with the size of that config's state.

It runs apart from the window, which would otherwise wait for torch to load.
"""

import json
import sys
from collections import Counter

import torch

from stepforge import OptimizerConfig, StepforgeError
from stepforge.bench.cases import workloads
from stepforge.factory.memory import estimate_state_bytes


def _offloads_average(config: OptimizerConfig) -> bool:
    return bool(config.ema_decay and config.ema_offload)


def describe(config: OptimizerConfig, workload: str, dtype: str) -> str:
    shapes = Counter(workloads()[workload])
    size = estimate_state_bytes(config, shapes, {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
    if size is None:
        return "Not known for another library's optimizer."
    weights = sum(torch.Size(shape).numel() * count for shape, count in shapes.items())
    amount = f"{size / 2**30:.2f} GB" if size >= 2**30 else f"{size / 2**20:.1f} MB"
    is_offloaded = config.offload_state or config.extra.get("is_paged")
    place = " of host memory" if is_offloaded else ", with the EMA in host memory" * _offloads_average(config)
    return f"{amount}{place}: {size / weights:.2f} bytes a weight."


if __name__ == "__main__":
    for line in sys.stdin:
        values, *rest = json.loads(line)
        try:
            answer = describe(OptimizerConfig.from_dict(values), *rest)
        except StepforgeError as error:
            answer = str(error)
        print(json.dumps({"answer": answer}), flush=True)
