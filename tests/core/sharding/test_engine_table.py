"""Under each engine, a case gives one process's result and resumes bit for bit, or is refused with a cure.

By default each engine gets a sample of the cases. STEPFORGE_TEST_EVERYTHING runs the whole table.
"""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import engine_worker
from engine_cases import CASES
from engine_table import ROWS, is_refused, markdown
from engines import ENGINES
from ranks import needs_ranks, run_ranks
from stepforge import registry
from variants import EVERYTHING

pytestmark = needs_ranks


def cells_of(engine):
    """The sample has a case from each row, two more that work, and every preset through accelerate's FSDP2."""
    if EVERYTHING:
        return [(accelerated, name, False) for accelerated in (0, 1) for name in CASES]
    draw = random.Random(engine)
    names = [draw.choice(own) for row in ROWS if (own := [name for name, case in CASES.items() if row.covers(case)])]
    names += draw.sample([name for name, case in CASES.items() if not is_refused(engine, case)], 2)
    cells = [(place % 2, name, False) for place, name in enumerate(dict.fromkeys(names))]
    cells += [(accelerated, name, "auto") for accelerated, name in enumerate(("PRODIGY-plain", "ADAMW"))]
    return cells + [(1, name, False) for name, case in CASES.items() if case.preset and engine == "FSDP2"]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP on a CPU needs torch 2.7")
@pytest.mark.parametrize("family", ["DDP", "FSDP", "ZeRO"])
def test_each_cell_is_as_the_table_says(family, tmp_path):
    if family == "ZeRO" and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    cells = [(engine, *cell) for engine in ENGINES if engine.startswith(family) for cell in cells_of(engine)]
    (tmp_path / "cells.json").write_text(json.dumps(cells))
    assert run_ranks(engine_worker, 2, tmp_path, timeout=600 + 2 * len(cells)) == [0, 0]
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"results-{rank}.json").read_text())
        wrong = [
            f"{name} under {engine}{' through accelerate' * accelerated}: {outcome}"
            for (engine, accelerated, name, _), outcome in zip(cells, outcomes, strict=True)
            if outcome != (engine_worker.REFUSED if is_refused(engine, CASES[name]) else engine_worker.WORKS)
        ]
        assert not wrong, "\n".join(wrong)


def test_the_cases_have_every_entry_that_can_be_built_here():
    missing = {entry.name for entry in registry.entries() if entry.is_available} - {
        each.entry for each in CASES.values()
    }
    assert missing <= {"ADABELIEF"}  # timm needs torchvision


def test_the_guide_has_this_table():
    guide = (Path(__file__).parents[3] / "docs" / "sharding.md").read_text(encoding="utf-8")
    assert markdown() in guide, "Run `python tests/helpers/engine_table.py`, and put its output into the guide."
