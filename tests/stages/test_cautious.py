"""The cautious mask and cautious weight decay."""

from functools import partial

import adv_optm
import pytest
import torch

from stepforge import AdamW_adv
from support import stepped
from variants import both_back_ends


@pytest.mark.parametrize("agreeing", [1, 80])
@both_back_ends
def test_a_cautious_step_of_few_agreeing_weights_is_scaled_as_in_adv_optm(agreeing, compiles):
    results = []
    for cls in (partial(AdamW_adv, compiled_optimizer=compiles), adv_optm.AdamW_adv):
        param = torch.nn.Parameter(torch.zeros(4000))
        results.append(
            stepped(cls([param], cautious_mask=True), param, 1.0, (torch.arange(4000) < agreeing).float() - 0.01)
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=0)


@both_back_ends
def test_cautious_decay_acts_where_the_update_is_zero(compiles):
    param = torch.nn.Parameter(torch.ones(4))
    assert (
        stepped(
            AdamW_adv([param], lr=0.5, weight_decay=0.5, cautious_wd=True, compiled_optimizer=compiles), param, 0.0
        ).tolist()
        == [0.75] * 4
    )
