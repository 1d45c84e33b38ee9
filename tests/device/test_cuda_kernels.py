"""Generated kernels on a real card. tests/engine/cardless has the same comparison without one."""

import pytest
import torch

from generated_runs import GENERATED, SHAPES, assert_follows_eager, train
from support import assert_same, step_each
from variants import FORMATS, HEADLINES, TABLE, each_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card"),
]


@each_of([*HEADLINES, *FORMATS, *TABLE])
def test_generated_kernels_follow_eager_and_repeat_on_another_stream(variant, device):
    shapes = [*SHAPES, (515, 521)]
    params, _ = train(variant, shapes, device, **GENERATED)
    # Among so many elements, a last digit may flip a sign or a mask.
    assert_follows_eager(variant, params, train(variant, shapes, device)[0], least_limit=0.01)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        hooked, _ = train(variant, shapes, device, take_step=step_each, misaligned=True, **GENERATED)
    torch.cuda.synchronize(device)
    assert_same(hooked, params)
