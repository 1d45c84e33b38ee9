"""The rate of Muon's auxiliary AdamW, and that of a schedule-free entry under a schedule."""

import pytest
import torch
from torch import nn

import stepforge
from cases import CORE
from stepforge import OptimizerConfig, create_optimizer
from support import assert_same, clones, make_params, quietly, run, seeded, through_file


def configured(name, **settings):
    return lambda model: create_optimizer(model, OptimizerConfig(name, compile=False, **settings))


def in_groups(model, **own):
    vectors = [param for param in model.parameters() if param.dim() == 1]
    matrices = [param for param in model.parameters() if param.dim() > 1]
    return stepforge.Muon([{"params": vectors, **own}, {"params": matrices}], compiled_optimizer=False)


MUONS = {
    **{name: configured(name) for name in ("MUON", "MUON_ADV", "ADAMUON_ADV")},
    "no split": configured("MUON", MuonWithAuxAdam=False),
    "unscaled": configured("MUON_ADV", rms_rescaling=False, normuon_variant=False),
    "unscaled NorMuon": configured("MUON_ADV", rms_rescaling=False),
    "unscaled AdaMuon": configured("ADAMUON_ADV", rms_rescaling=False, normuon_variant=False),
    "spectral": configured("MUON_ADV", rms_rescaling=False, spectral_normalization=True),
    "spectral scaling": configured("MUON_ADV", rms_rescaling=False, spectral_scaling=True),
    "class": lambda model: stepforge.Muon(model.parameters(), compiled_optimizer=False),
    "class, labelled": lambda model: in_groups(model, use_muon=False),
    "class, unlabelled": in_groups,
    "a trainer's rate": lambda model: stepforge.Optimizer(model.parameters(), 1e-5, "lora-muon", compile=False),
    "a group's rate": lambda model: stepforge.Optimizer(
        [{"params": model.parameters(), "lr": 1e-4}], 0.02, optimizer="MUON", compile=False
    ),
}


def step_sizes(build, width, steps):
    """The RMS of the last step of a hidden layer's matrix and of its bias, on noise."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, width))
    optimizer = build(model)
    for step in range(steps):
        before = clones(model[1].parameters())
        for place, param in enumerate(model.parameters()):
            param.grad = torch.randn(param.shape, generator=seeded(step, place))
        optimizer.step()
    return [(new - old).square().mean().sqrt().item() for new, old in zip(model[1].parameters(), before, strict=True)]


@pytest.mark.parametrize("name", MUONS)
@pytest.mark.parametrize(("width", "steps"), [(128, 1), (32, 30)])
def test_adamws_steps_are_within_ten_times_of_muons(name, width, steps):
    matrix, bias = step_sizes(MUONS[name], width, steps)
    assert 0.1 < bias / matrix < 10


@pytest.mark.parametrize(
    "build",
    [
        configured("MUON", muon_adam_lr=3e-3),
        lambda model: in_groups(model, use_muon=False, lr=3e-3),
        lambda model: in_groups(model, lr=3e-3),
        lambda model: stepforge.Muon_adv(model.parameters(), 3e-3, rms_rescaling=False, compiled_optimizer=False),
    ],
)
def test_a_rate_that_is_given_or_is_adv_optms_holds(build):
    assert step_sizes(build, 32, 1)[1] == pytest.approx(3e-3, rel=1e-3)


FREE = pytest.mark.parametrize("entry", [entry for entry in CORE if entry.schedule_free], ids=lambda entry: entry.name)


def up_and_down(step):
    return min((step + 1) / 4, 1 - (step - 3) / 20)


def scheduled(optimizer, params, factor, steps, start=0):
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor, last_epoch=start - 1)
    return quietly(run, optimizer, params, steps, start, lambda optimizer: (optimizer.step(), schedule.step()))


def free(entry, params, **settings):
    return create_optimizer(params, OptimizerConfig(entry.name, compile=False, **settings))


@FREE
def test_an_entry_follows_a_warm_up_and_then_holds_also_after_a_resume(entry, caplog):
    ours, held = make_params(), make_params()
    scheduled(free(entry, held, warmup_only=False), held, lambda step: min((step + 1) / 4, 1), 12)
    scheduled(first := free(entry, ours), ours, up_and_down, 8)
    assert caplog.text.count("the rate is held") == 1
    (second := free(entry, ours)).load_state_dict(through_file(first.state_dict()))
    assert_same(scheduled(second, ours, up_and_down, 4, start=8), held)


@FREE
def test_a_plain_class_follows_the_decay(entry):
    ours, followed = make_params(), make_params()
    reference = free(entry, followed, warmup_only=False)
    plain = type(reference)(ours, **{key: value for key, value in reference.defaults.items() if key != "warmup_only"})
    assert_same(scheduled(plain, ours, up_and_down, 9), scheduled(reference, followed, up_and_down, 9))


def rate_taken(optimizer, param):
    """By SGD's iterate."""
    before, param.grad = optimizer.state[param].get("z", param).detach().clone(), torch.ones_like(param)
    optimizer.step()
    return (before - optimizer.state[param]["z"]).item()


def sgd(param, rate):
    return create_optimizer([param], OptimizerConfig("SCHEDULE_FREE_SGD", learning_rate=rate, weight_decay=0))


def test_a_rate_of_zero_freezes_a_group_and_the_peak_outlasts_it():
    optimizer = sgd(param := nn.Parameter(torch.zeros(1)), 0.1)
    taken = []
    for rate in (0.05, 0.1, 0.02, 0, 0.01):
        optimizer.param_groups[0]["lr"] = rate
        taken.append(rate_taken(optimizer, param))
    assert taken == pytest.approx([0.05, 0.1, 0.1, 0, 0.1], abs=1e-6)


@pytest.mark.parametrize("keys", [("lr",), ("lr", "initial_lr")])
def test_the_configs_lower_rate_acts_when_a_loop_puts_it_back_after_loading(keys):
    rate_taken(first := sgd(param := nn.Parameter(torch.zeros(1)), 0.1), param)
    (second := sgd(param, 0.01)).load_state_dict(first.state_dict())
    second.param_groups[0].update(dict.fromkeys(keys, 0.01))
    assert rate_taken(second, param) == pytest.approx(0.01, abs=1e-6)
