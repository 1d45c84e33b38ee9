"""Checkpoints that a release saved open in every later one. The fixtures are never regenerated."""

import pytest
import torch

from cases import build, tolerance
from released import FIXTURES, SAVED
from stepforge import load_checkpoint
from support import gap, run

EVERY_FORMAT = (
    SAVED | load_checkpoint(FIXTURES / "checkpoints-2.pt") | load_checkpoint(FIXTURES / "checkpoints-8bit.pt")
)


@pytest.mark.parametrize("case", EVERY_FORMAT)
def test_a_saved_checkpoint_continues_as_it_did(case):
    saved = EVERY_FORMAT[case]
    params = [torch.nn.Parameter(weight.clone()) for weight in saved["weights"]]
    optimizer = build(saved["case"], params, **saved["settings"])
    if "stepforge_record" in saved["optimizer"]:
        optimizer.load_local_record(saved["optimizer"])
    else:
        optimizer.load_state_dict(saved["optimizer"])
    bound = tolerance(case) * 10 if params[0].dtype is torch.float32 and "MUON" not in case else 0.03
    assert gap(run(optimizer, params, 3, start=4), saved["three steps on"], saved["weights"]) < bound
