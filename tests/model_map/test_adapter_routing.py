"""An adapter goes to Muon or AdamW with the layer that it adapts, unless its run was saved otherwise."""

import copy

import peft
import pytest
import torch
from torch import nn

from adapters import lycoris_network, muon_run, take_steps
from released import FIXTURES
from stepforge import OptimizerConfig, StateError, create_optimizer
from support import gap

SAVED = torch.load(FIXTURES / "adapters-0.1.pt", weights_only=True)
KINDS = ["ends", "ends in a trainer", "head", "head in a trainer"]


def mlp():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))


def sides(model):
    optimizer = create_optimizer(model, OptimizerConfig("MUON_ADV"))
    matrices = [(name, param) for name, param in model.named_parameters() if param.requires_grad and param.dim() > 1]
    return sorted({(next(filter(str.isdigit, name)), optimizer.role_of(param) == "muon") for name, param in matrices})


@pytest.mark.parametrize("layers", ["0123", "12"])
@pytest.mark.parametrize("method", ["lokr", "oft", "unknown", peft.LoHaConfig, peft.LoKrConfig])
def test_an_adapter_goes_with_its_layer(method, layers):
    model = mlp()
    expected = [row for row in sides(model) if row[0] in layers]
    if isinstance(method, str):
        assert sides(lycoris_network(model, layers, method)) == expected
    else:
        assert sides(peft.inject_adapter_in_model(method(r=2, target_modules=list(layers)), model)) == expected


def test_the_last_layer_of_a_text_encoders_last_block_is_no_output():
    model = nn.ModuleDict(dict(table=nn.Embedding(8, 8), layers=nn.ModuleList([mlp()])))
    assert sides(lycoris_network(model, ["layers.0.0", "layers.0.3"])) == [("0", True)]


def resumed(kind, saved, **settings):
    params, optimizer, scheduler, alive = muon_run(kind, **settings)
    for param, weight in zip(params, saved["weights"], strict=True):
        param.data.copy_(weight)
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    return params, optimizer, scheduler, alive


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_release_0_1_keeps_its_split_through_two_resumes(kind):
    saved = SAVED[kind]
    params, optimizer, scheduler, _alive = resumed(kind, saved)
    weights = take_steps(params, optimizer, scheduler, [3])
    again = copy.deepcopy(dict(weights=weights, optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict()))
    params, optimizer, scheduler, _alive = resumed(kind, again)
    assert "trainer" not in kind or len(optimizer.param_groups) == 1
    ended = take_steps(params, optimizer, scheduler, [4, 5])
    for one in zip(ended, saved["three steps on"], saved["weights"], strict=True):
        assert gap(*([each] for each in one)) < 0.03  # Newton-Schulz runs in bf16


def test_a_wrapper_and_an_edited_setting_go_with_the_earlier_split():
    _, optimizer, _, _alive = resumed(kind := "ends in a trainer", SAVED[kind], lookahead=True, beta1=0.5)
    groups = optimizer.state_dict()["param_groups"]
    assert [(group["optim_type"], group["initial_lr"]) for group in groups] == [("muon", 1e-2), ("adam", 1e-3)]
    assert groups[0]["beta1"] == 0.5


def test_a_refused_checkpoint_leaves_the_split_alone():
    params, optimizer, scheduler, _alive = muon_run("ends")
    saved = copy.deepcopy(SAVED["ends"]["optimizer"])
    saved["state"][0] = "damaged"
    with pytest.raises(StateError):
        optimizer.load_state_dict(saved)
    take_steps(params, optimizer, scheduler, [0])
    assert {optimizer.role_of(param) for param in params} == {"muon"}
