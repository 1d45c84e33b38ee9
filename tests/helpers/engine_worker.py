"""Runs cells of the table of engines on one of two ranks. tests/core/sharding/test_engine_table.py starts it."""

import gc
import json
import logging
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from engine_cases import CASES
from engines import ENGINES, OneProcess, new_model
from ranks import join
from stepforge import ConfigError
from support import gap

WORKS, REFUSED = "works", "refused"
FIRST_HALF, SECOND_HALF = range(3), range(3, 6)
_ALONE = {}  # the weights that one process ends with


def outcome(engine, case, compiles, folder):
    """`WORKS`, `REFUSED`, or what went wrong."""
    build = partial(case.build, compiles=compiles, folder=folder / "diagnostics")
    start = list(new_model(case.dtype).parameters())

    def begun(kind, seed=0):
        run = kind(new_model(case.dtype, seed), build)
        if case.config.entry.schedule_free:
            run.switch("train")
        return run

    def result(run):
        if case.config.entry.keeps_average(case.config.settings()):
            run.switch("eval")
        return run.weights()

    run = None
    try:
        run = begun(engine)
        run.train(FIRST_HALF[:1])
    except ConfigError as error:
        if run and not all(map(torch.equal, run.weights(), start)):
            return "It was refused after the weights had changed."
        return REFUSED if ". " in str(error) else f"The refusal has no cure: {error}"
    run.train(FIRST_HALF[1:])
    run.save(folder)
    dist.barrier()
    run.train(SECOND_HALF)
    unbroken = result(run)

    if (key := (id(case), compiles)) not in _ALONE:
        alone = begun(OneProcess)
        alone.train([*FIRST_HALF, *SECOND_HALF])
        _ALONE[key] = result(alone)
    found = gap(unbroken, _ALONE[key], start)

    resumed = begun(engine, seed=1)
    resumed.load(folder)
    resumed.train(SECOND_HALF)
    after_resume = gap(result(resumed), unbroken, start)
    if not found < case.tolerance:
        return f"The gap to one process is {found:.2g}."
    return f"The gap after a resume is {after_resume:.2g}." if after_resume else WORKS


def main(rank, world, folder):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    join(rank, world, folder)
    results = {}
    for number, (engine, accelerated, case, compiles) in enumerate(json.loads((folder / "cells.json").read_text())):
        (own := folder / str(number)).mkdir(exist_ok=True)
        try:
            results[number] = outcome(ENGINES[engine][accelerated], CASES[case], compiles, own)
        except (Exception, CheckpointException):
            results[number] = traceback.format_exc()
        (folder / f"results-{rank}.json").write_text(json.dumps(list(results.values())))
        gc.collect()
        gc.freeze()  # DeepSpeed collects many times as it starts
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
