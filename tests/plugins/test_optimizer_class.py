"""`stepforge.Optimizer`, built as trainers build a class: from bare tensors, a rate and some arguments."""

import copy
import inspect

import pytest
import torch
from torch import nn

import stepforge
from stepforge import ConfigError, OptimizerConfig, StepforgeWarning, create_optimizer, list_presets, load_preset
from stepforge.utils.models import models_of
from stepforge.wrappers import innermost
from support import assert_same, quietly, run, through_file


def network():
    torch.manual_seed(0)
    layers = dict(conv_in=nn.Linear(6, 8), embed=nn.Embedding(5, 8), scale=nn.LayerNorm(8), hidden=nn.Linear(8, 8))
    adapter = nn.ModuleDict(dict(lora_down=nn.Linear(8, 2, bias=False), lora_up=nn.Linear(2, 8, bias=False)))
    return nn.ModuleDict({**layers, "adapter": adapter, "last": nn.Linear(8, 3)})


def scheduled(optimizer, model, steps, start=0):
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step, last_epoch=start - 1)
    params = list(model.parameters())
    return quietly(run, optimizer, params, steps, start, lambda optimizer: (optimizer.step(), schedule.step()))


def halves(model):
    params = list(model.parameters())
    return [{"params": iter(params[:5]), "name": "te"}, {"params": params[5:], "lr": 0.02}]


@pytest.mark.parametrize("preset", list_presets())
def test_a_preset_on_bare_tensors_trains_as_it_does_on_the_model(preset):
    ours, theirs, config = network(), network(), quietly(load_preset, preset, ["compile=false"])
    optimizer = quietly(stepforge.Optimizer, list(ours.parameters()), preset=preset, compile=False)
    reference = quietly(create_optimizer, theirs, config)
    take = run if config.settings()["no_schedule"] else None
    expected = take(reference, list(theirs.parameters()), 3) if take else scheduled(reference, theirs, 3)
    assert_same(scheduled(optimizer, ours, 3), expected)
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        dict(preset="lora-muon", compile=False),
        dict(preset="profile-prodigy", lookahead=True, lookahead_k=2),
        dict(optimizer="RADAM", wd_ban_list="bias", weight_decay=0.5, orthograd=True),
        dict(optimizer="ADAMW", trac=True, no_schedule=True),
    ],
)
def test_the_trainer_sees_its_own_groups_and_resumes_bit_for_bit(arguments):
    def start(model):
        optimizer = quietly(stepforge.Optimizer, given := halves(model), 0.01, **arguments)
        seen = [(group.get("name"), group["lr"], len(group["params"])) for group in optimizer.param_groups]
        assert seen[1] == (None, 0.02, 6) and seen[0][::2] == ("te", 5) and len(given[0]["params"]) == 5
        return optimizer

    whole, broken = network(), network()
    scheduled(start(whole), whole, 5)
    scheduled(first := start(broken), broken, 2)
    (second := start(resumed := copy.deepcopy(broken))).load_state_dict(through_file(first.state_dict()))
    assert_same(scheduled(second, resumed, 3, start=2), list(whole.parameters()))


def part_rates(optimizer):
    return [part["lr"] for part in innermost(optimizer).param_groups]


@pytest.mark.parametrize("restores", [False, True])
def test_a_run_that_resumes_at_another_rate_leaves_a_rate_that_was_given_to_muons_adamw(restores):
    def start(rate):
        optimizer = stepforge.Optimizer(model.parameters(), rate, "lora-muon", muon_adam_lr=1e-4)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)

    model = network()
    (first, _), (second, _) = start(1e-2), start(1e-3)
    second.load_state_dict(first.state_dict())
    if restores:  # as ai-toolkit does
        second.param_groups[0].update(lr=1e-3, initial_lr=1e-3)
    assert part_rates(second) == pytest.approx([1e-3, 1e-4] if restores else [5e-4, 5e-5])


def test_a_groups_own_rate_and_decay_hold_for_muons_adamw_too():
    model = network()
    groups = [{"params": model["hidden"].parameters(), "lr": 0}, {"params": [model["last"].bias], "weight_decay": 0}]
    optimizer = stepforge.Optimizer(groups, optimizer="MUON_ADV", muon_adam_lr=0.5, adam_weight_decay=0.1)
    assert part_rates(optimizer) == [0, 0, 0.5] and optimizer.param_groups[1].copy()["adam_weight_decay"] == 0


def test_a_scheduled_decay_never_reaches_the_exempt_part():
    model = network()
    optimizer = stepforge.Optimizer(model.parameters(), preset="lora-adamw", wd_ban_list=["bias"])
    for decay in (0.0, 0.2):
        optimizer.param_groups[0]["weight_decay"] = decay
    assert [part["weight_decay"] for part in innermost(optimizer).param_groups] == [0.2, 0.0]


def test_a_scaler_reaches_every_part_of_a_split_group():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = stepforge.Optimizer(model.parameters(), optimizer="MUON_ADV")
    scaler.scale(sum(param.sum() for param in model.parameters())).backward()
    scaler.unscale_(optimizer)
    assert all((param.grad == 1).all() for param in model.parameters())


def test_a_held_rate_is_said_once_to_overrule_the_schedule():
    optimizer = stepforge.Optimizer(params := list(network().parameters()), 0.01, optimizer="LION", no_schedule=True)
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(StepforgeWarning, match="holds the rate at 0.01, and the trainer asks for 0.5") as said:
        run(optimizer, params, 2)
    assert len(said) == 1


def test_overrides_take_a_configs_names_and_a_classs(tmp_path, caplog):
    stepforge.save_preset(OptimizerConfig("MUON_ADV", learning_rate=0.01, beta1=0.5, ns_steps=2), tmp_path / "a.yaml")
    given = dict(ns_steps="3", adam_betas=(0.7, 0.8), compiled_optimizer=True, muon_adam_config={"eps": 0.5})
    defaults = innermost(stepforge.Optimizer(network(), 0.03, tmp_path / "a.yaml", **given)).defaults
    expected = dict(lr=0.03, beta1=0.5, ns_steps=3, adam_betas=(0.7, 0.8), compiled_optimizer=True, adam_eps=0.5)
    assert {key: defaults[key] for key in expected} == expected
    assert "the trainer's 0.03, and not the preset's 0.01" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "needs either preset"),
        (dict(preset="lora-adamw", optimizer="LION"), "not both"),
        (dict(preset="lora-prodgy"), "Did you mean 'lora-prodigy'"),
        (dict(preset="gone.json"), "no file 'gone.json'"),
        (dict(preset="lora-adamw", weight_deca=0.1), "Did you mean 'weight_decay'"),
        (dict(preset="lora-adamw", d_coef=2), "d_coef"),
        (dict(preset="lora-adamw", betas=(0.9, 0.99), beta1=0.5), "beta1 is given twice"),
        (dict(preset="lora-adamw", lr=0.1, learning_rate=0.2), "learning_rate is given twice"),
    ],
)
def test_a_wrong_argument_is_named(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        stepforge.Optimizer(network().parameters(), **arguments)


def test_a_fused_back_pass_that_the_trainer_does_not_make_is_warned_of():
    with pytest.warns(StepforgeWarning, match="fused_back_pass saves no memory here"):
        stepforge.Optimizer(network().parameters(), preset="lowest-memory")


def test_it_looks_like_an_optimizer_class_that_takes_any_argument():
    assert issubclass(stepforge.Optimizer, torch.optim.Optimizer)
    assert list(inspect.signature(stepforge.Optimizer.__init__).parameters)[1:] == [
        "params",
        "lr",
        "preset",
        "overrides",
    ]


def test_a_block_has_the_names_of_the_whole_model():
    model = network()
    roles = [
        innermost(quietly(stepforge.Optimizer, [layer.weight], optimizer="MUON")).role_of(layer.weight)
        for layer in (model["conv_in"], model["embed"], model["hidden"], model["last"])
    ]
    assert roles == ["adamw", "adamw", "muon", "adamw"]


def test_a_tensor_in_no_model_leaves_the_others_their_names():
    one, other = network(), nn.Linear(2, 2)
    assert models_of([other.bias, one["hidden"].weight, one["last"].bias]) == [one, other]
    optimizer = stepforge.Optimizer([*one.parameters(), loose := nn.Parameter(torch.ones(2, 2))], optimizer="MUON")
    assert [innermost(optimizer).role_of(param) for param in (one["embed"].weight, loose)] == ["adamw", "muon"]
