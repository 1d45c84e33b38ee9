"""The trainers' real classes follow the rules in `own_classes.py`, and those that we refuse do step otherwise.

Beside the other trainers' variables, STEPFORGE_EASY_TRAINING_SCRIPTS names a checkout of that program's back end.
"""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from own_classes import CASES, STEPS, UNLIKE, label
from stepforge import OptimizerConfig, create_optimizer
from support import gap, quietly, run

pytestmark = pytest.mark.slow
EVERY = [*CASES, *(row[0] for row in UNLIKE)]


@pytest.fixture(scope="module")
def really(tmp_path_factory):
    @cache
    def results_of(trainer):
        variable = f"STEPFORGE_{trainer.upper().replace('-', '_')}"
        if not os.environ.get(variable):
            pytest.skip(f"{variable} names no checkout")
        folder, cases = tmp_path_factory.mktemp(trainer), [case for case in EVERY if case.trainer == trainer]
        jobs = [(*case[:2], [each.detach() for each in case.start()], case.lr, case.arguments, STEPS) for case in cases]
        torch.save(jobs, folder / "jobs.pt")
        # -O, because ai-toolkit asserts that it is on a card.
        command = [
            os.environ.get(f"{variable}_PYTHON", sys.executable),
            "-B",
            "-O",
            Path(__file__).with_name("inside_classes.py"),
        ]
        environment = {**os.environ, "TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(
            [*command, folder / "jobs.pt", folder / "out.pt"], cwd=os.environ[variable], env=environment, check=True
        )
        return cases, torch.load(folder / "out.pt", weights_only=True)

    def weights_after(case):
        cases, results = results_of(case.trainer)
        return results[cases.index(case)]

    return weights_after


@pytest.mark.parametrize("case", CASES, ids=label)
def test_the_real_class_follows_the_rule(case, really):
    print(found := gap(really(case), case.expected(), case.start()))
    assert found < case.most


@pytest.mark.parametrize(("case", "entry", "least"), UNLIKE, ids=label)
def test_a_refused_class_steps_otherwise_than_its_name_says(case, entry, least, really):
    theirs, params = really(case), case.start()
    optimizer = quietly(create_optimizer, params, OptimizerConfig(entry, learning_rate=case.lr))
    print(found := gap(quietly(run, optimizer, params, STEPS), theirs, case.start()))
    assert found > least
