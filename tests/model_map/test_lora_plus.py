"""Which tensors LoRA+ speeds up, and what it does where there are none."""

import pytest
import torch
from torch import nn

import stepforge
from adapters import KohyaLora, Lycoris, OneTrainerDora, linear
from released import FIXTURES
from support import clones


def bottleneck():
    return nn.Sequential(nn.Linear(12, 2, bias=False), nn.Linear(2, 12, bias=False))


def speeds(groups, optimizer=None):
    params = [param for group in groups for param in group]
    before = clones(params)
    optimizer = optimizer or stepforge.AdamW([{"params": g} for g in groups], lr=1e-2, weight_decay=0, loraplus_ratio=4)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    return [round((old - new).mean().item() / 1e-2) for old, new in zip(before, params, strict=True)]


def test_only_b_is_faster_beside_a_models_own_layers_and_in_any_order():
    model, lora, dora = bottleneck(), KohyaLora(linear()), OneTrainerDora(linear())
    groups = [[lora.lora_up.weight, *model.parameters()], [*dora.parameters(), lora.lora_down.weight]]
    assert speeds(groups) == [4, 1, 1, 1, 1, 4, 1]


def test_an_optimizer_may_hold_no_b_if_its_model_has_one():
    model = nn.Sequential(KohyaLora(linear()), nn.LayerNorm(4))
    assert [speeds([[param]]) for param in model.parameters()] == [[1], [4], [1], [1]]


@pytest.mark.parametrize("model", [bottleneck, lambda: Lycoris(linear()), lambda: nn.Embedding(4, 4)])
def test_without_a_b_matrix_nothing_is_sped_up(model):
    params = list((model := model()).parameters())
    copies = [nn.Parameter(each) for each in clones(params)]
    with pytest.warns(stepforge.StepforgeWarning, match="no effect"):
        speeds([params], stepforge.AdamW(params, loraplus_ratio=4))
    speeds([copies], stepforge.AdamW(copies))
    torch.testing.assert_close(params, copies)


def test_siblings_without_a_b_matrix_go_on_with_a_warning():
    model = bottleneck()
    optimizers = {param: stepforge.AdamW([param], loraplus_ratio=4) for param in model.parameters()}
    for param in optimizers:
        param.register_post_accumulate_grad_hook(lambda param: optimizers[param].step())
    with pytest.warns(stepforge.StepforgeWarning, match="no effect"):
        model(torch.ones(12)).sum().backward()
    assert all(optimizer.state[param] for param, optimizer in optimizers.items())


def test_a_fine_tune_that_release_0_1_sped_up_goes_on_at_its_plain_rate():
    saved = torch.load(FIXTURES / "adapters-0.1.pt", weights_only=True)["lora plus"]["optimizer"]
    model = bottleneck()
    params = list(model.parameters())
    copies = [nn.Parameter(each) for each in clones(params)]
    optimizer, plain = stepforge.AdamW(params), stepforge.AdamW(copies)
    optimizer.load_state_dict(saved), plain.load_state_dict(saved)
    plain.param_groups[0]["loraplus_ratio"] = 1
    assert all(torch.equal(optimizer.state[p]["exp_avg"], saved["state"][n]["exp_avg"]) for n, p in enumerate(params))
    with pytest.warns(stepforge.StepforgeWarning, match="no effect"):
        speeds([params], optimizer)
    speeds([copies], plain)
    torch.testing.assert_close(params, copies)
