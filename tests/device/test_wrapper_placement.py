"""The wrappers' result does not depend on where tensors are."""

import pytest
import torch

from cases import build
from support import gap, make_params, run

SMALL = ((6, 4), (5,))


@pytest.mark.parametrize("offload", [False, True])
def test_weights_that_move_and_are_edited_between_steps(offload, device):
    results = []
    for places, compiles in ((("cpu", device), "auto"), (("cpu", "cpu"), False)):
        params = make_params(SMALL)
        optimizer = build(
            "ADAMW", params, trac=True, orthograd=True, lookahead=True, offload_state=offload, compile=compiles
        )
        for step in range(5):
            optimizer.zero_grad()
            for index, param in enumerate(params):
                param.data = param.data.to(places[(index + step) % 2]) * (1 - 0.01 * (step == 2))
            run(optimizer, params, 1, start=step)
        for param in params:
            held = [optimizer.optimizer.optimizer.own[param]["direction"], optimizer.own[param]["slow"]]
            assert {each.device for each in held} == {torch.device("cpu") if offload else param.device}
        results.append(params)
    assert gap(*results) < 1e-3
