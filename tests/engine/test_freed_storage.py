"""Tensors whose storage a trainer has resized to nothing. Torch's own operations crash the process on them."""

import pytest
import torch

from needs import eager_and_compiled
from stepforge import AdamW_adv, StepError
from support import step_each


@pytest.mark.parametrize("take_step", [AdamW_adv.step, step_each, AdamW_adv.try_step])
@eager_and_compiled
@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize("key", ["weight", "grad", "exp_avg"])
def test_a_view_of_freed_storage_is_refused(key, offset, compiled, take_step):
    def view():
        return torch.ones(600)[offset : offset + 576].view(24, 24)

    def give_gradients():
        for param in params:
            param.grad = view()

    params = [torch.nn.Parameter(view()) for _ in range(4)]
    optimizer = AdamW_adv(params, compiled_optimizer=compiled)
    give_gradients()
    take_step(optimizer)
    give_gradients()
    optimizer.state[params[2]]["exp_avg"] = average = view()
    {"weight": params[2], "grad": params[2].grad, "exp_avg": average}[key].untyped_storage().resize_(0)
    with pytest.raises(StepError, match=f"memory of the {key} of parameter 2 .* has been freed"):
        take_step(optimizer)
