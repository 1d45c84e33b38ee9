"""Adafactor. test_classic.py compares its options with the reference."""

import pytest
import torch
import transformers

from stepforge import Adafactor
from support import clones, gap, make_params, run
from variants import both_back_ends


@pytest.mark.parametrize("warmup_init", [False, True])
def test_adafactors_relative_rate_falls_after_10000_steps(warmup_init):
    results = []
    for cls in (Adafactor, transformers.Adafactor):
        params = make_params([(6, 4)])
        optimizer = cls(params, lr=None, warmup_init=warmup_init)
        start = clones(run(optimizer, params, 1))
        optimizer.state[params[0]]["step"] += 40_000
        results.append(run(optimizer, params, 2, start=1))
    assert gap(*results, start) < 1e-3


@both_back_ends
@pytest.mark.parametrize("steps_done", [0, 3000])
def test_warmup_init_on_bf16_weights_follows_the_reference_on_fp32(steps_done, compiles):
    """The weights start at zero, so that bf16 shows steps of a millionth."""
    results = []
    for cls, dtype, own in (
        (Adafactor, torch.bfloat16, dict(compiled_optimizer=compiles)),
        (transformers.Adafactor, torch.float32, {}),
    ):
        params = [torch.nn.Parameter(torch.zeros(24, 16, dtype=dtype))]
        optimizer = cls(params, lr=None, warmup_init=True, scale_parameter=False, **own)
        run(optimizer, params, 1)
        optimizer.state[params[0]]["step"] += steps_done
        results.append(run(optimizer, params, 4, start=1))
    assert gap(*results, [torch.zeros(24, 16)]) < 0.02
