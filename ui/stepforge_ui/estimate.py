"""Answers each line of JSON on standard input, as `stepforge memory` or `stepforge check` would.

It runs in its own process, apart from the window, which would otherwise wait for torch to load.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch

from stepforge import OptimizerConfig, preflight
from stepforge.factory.memory import footprint
from stepforge.jobs.built_in import job_for
from stepforge.lab.bench.cases import lora_names, workloads
from stepforge.presets import Preset
from stepforge.sizing.cards import card_size
from stepforge.sizing.memory import memory_of
from stepforge.trainer_files.documents import read_document
from stepforge.utils.tables import amount

Lines = list[tuple[str, str]]  # each line's kind, which gives its look, and its text


def describe(values: dict[str, Any], workload: str | tuple[str, int], dtype: str) -> Lines:
    """A preset's memory. `workload` is a name, or a model's path and a LoRA's rank (0 for a full fine-tune)."""
    config = OptimizerConfig.from_dict(values)
    if isinstance(workload, str):
        shapes = workloads()[workload]
        names = lora_names(shapes) if config.entry.takes_pairs else {}
        named = {name: shapes[place] for name, place in names.items()}
        size = footprint(config, named or shapes, {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
    else:
        memory = memory_of(job_for(Preset(config, {"lora_rank": workload[1], "precision": dtype}), workload[0]))
        shapes, size = [weight.shape for weight in memory.trained], memory.footprint
    weights = "trained weights" if isinstance(workload, str) else "weights"
    rest = f"Gradients {amount(size.gradients)}, {weights} {amount(size.weights)}. Activations are not counted."
    rest += f" keep_best takes up to {amount(size.best)} of RAM." * bool(size.best)
    if size.state is None:
        return [("plain", f"State is not known for another library's optimizer. {rest}")]
    state = size.state + size.offloaded
    place = f", with {amount(size.offloaded)} of it in RAM" if size.offloaded else ""
    each = state / sum(map(math.prod, shapes))
    return [("plain", f"State {amount(state)}{place}: {each:.2f} bytes a weight. {rest}")]


def check(path: str, edited: dict[str, Any] | None, card: float | None, _version: object = None) -> Lines:
    """The job of a trainer's config, on the `edited` optimizer if there is one."""
    optimizer = OptimizerConfig.from_dict(edited) if edited else None
    card = card or card_size()
    verdict = preflight.check(read_document(Path(path)), card, optimizer=optimizer)
    pairs = [line for each in verdict.findings for line in (("finding", each.message), ("plain", each.cure)) if line[1]]
    none = ("good", "No findings.") if verdict.is_sized else ("plain", "No findings, without the model.")
    memory = [line for line in verdict.memory if ("finding", line) not in pairs]
    memory += ["No card was found here. Give a size above to see whether the job fits."] * (card is None)
    summary = [("heading", "What trains"), *(("plain", line) for line in verdict.summary)]
    return [("heading", "Memory and findings"), *(("plain", line) for line in memory), *(pairs or [none]), *summary]


if __name__ == "__main__":
    for line in sys.stdin:
        kind, *question = json.loads(line)
        try:
            answer = (check if kind == "check" else describe)(*question)
        except Exception as error:  # or no later question would be answered
            answer = [("error", str(error))]
        print(json.dumps({"answer": answer}), flush=True)
