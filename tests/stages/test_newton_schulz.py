"""The Newton-Schulz iteration."""

import pytest
import torch

from stepforge import Muon_adv
from support import one_update, seeded


@pytest.mark.parametrize("shape", [(16, 640), (640, 16), (96, 256)])
def test_accelerated_newton_schulz_is_the_more_accurate(shape):
    grad = torch.randn(shape, generator=seeded(1))
    left, _, right = torch.linalg.svd(grad, full_matrices=False)
    errors = [
        1
        - torch.cosine_similarity(
            one_update(Muon_adv, grad, accelerated_ns=fast).flatten(), (left @ right).flatten(), 0
        )
        for fast in (True, False)
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("shape", [(16, 640), (640, 16), (96, 96)])
@pytest.mark.parametrize("steps", [5, 8])
def test_polar_express_brings_singular_values_closer_to_1_and_stays_bounded_in_bf16(shape, steps):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=seeded(1)), full_matrices=False)
    settings = dict(lr=1.0, ns_steps=steps, rms_rescaling=False, normuon_variant=False)

    def singular_values(spectrum, polar):
        update = one_update(Muon_adv, left * spectrum @ right, polar_express=polar, **settings)
        return torch.linalg.svdvals(update) / max(1, shape[0] / shape[1]) ** 0.5

    spread = torch.logspace(0, -1.7, min(shape))
    errors = [(singular_values(spread, polar) - 1).abs().max() for polar in (True, False)]
    assert errors[0] < min(0.2, 0.7 * errors[1])
    assert singular_values(spread == 1, polar=True).max() < 1.25  # of rank 1, where rounding would overshoot first
