"""Whatever a stock scheduler writes into a group steps, saves and loads."""

import copy

import numpy
import pytest
import torch
from diffusers import optimization
from torch.optim import lr_scheduler, swa_utils

from cases import build, every_entry, pair_for
from stepforge import MARS, AdamW, ConfigError, StepforgeWarning
from support import assert_same, clones, gap, make_params, run, through_file

SHAPES = ((6, 4), (5,))
STEPS = 10


def from_diffusers(name):
    rules = "1:3,0.1:6,0.01"
    return lambda each: optimization.get_scheduler(name, each, rules, num_warmup_steps=2, num_training_steps=STEPS - 2)


SCHEDULES = {
    "linear to 0": lambda each: lr_scheduler.LinearLR(each, end_factor=0.0, total_iters=STEPS - 3),
    "cosine": lambda each: lr_scheduler.CosineAnnealingLR(each, 4),
    "restarts": lambda each: lr_scheduler.CosineAnnealingWarmRestarts(each, 4),
    "polynomial": lambda each: lr_scheduler.PolynomialLR(each, 6, 0.5),
    "exponential": lambda each: lr_scheduler.ExponentialLR(each, numpy.float32(0.5)),
    "cyclic": lambda each: lr_scheduler.CyclicLR(each, 0.0, 0.01, 3),
    "one cycle past its end": lambda each: lr_scheduler.OneCycleLR(each, 0.01, STEPS, anneal_strategy="linear"),
    "numpy": lambda each: lr_scheduler.LambdaLR(each, lambda step: numpy.cos(step / 20)),
    "tensor": lambda each: lr_scheduler.LambdaLR(each, lambda step: torch.tensor(0.9) ** step),
    "whole number": lambda each: lr_scheduler.MultiplicativeLR(each, lambda step: int(step < 6)),
    "swa": lambda each: swa_utils.SWALR(each, 0.0, 4),
    **{f"diffusers {each.value}": from_diffusers(each.value) for each in optimization.SchedulerType},
}


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_step_of_a_schedule_follows_torch_and_survives_a_file(name, rate):
    ours, theirs = make_params(SHAPES), make_params(SHAPES)
    optimizer, reference = AdamW(ours, lr=rate(0.01)), torch.optim.AdamW(theirs, lr=rate(0.01))
    schedulers = SCHEDULES[name](optimizer), SCHEDULES[name](reference)
    for step in range(STEPS):
        run(optimizer, ours, 1, start=step)
        run(reference, theirs, 1, start=step)
        for scheduler in schedulers:
            scheduler.step()
        optimizer.load_state_dict(through_file(optimizer.state_dict()))
        reference.load_state_dict(reference.state_dict())
        assert float(optimizer.param_groups[0]["lr"]) == float(reference.param_groups[0]["lr"])
    assert gap(ours, theirs) < 1e-5


@every_entry
@pytest.mark.parametrize("written", [-1e-21, numpy.float32(2**-7), numpy.array(2**-7), torch.tensor([2**-7])], ids=repr)
def test_any_form_of_a_rate_means_its_number(case, written):
    results = []
    for rate in (written, max(0.0, float(numpy.asarray(written).sum()))):
        params = make_params([*SHAPES, *pair_for(case)])
        optimizer = build(case, params)
        run(optimizer, params, 2)
        for group in optimizer.param_groups:
            group["lr"] = rate
        run(optimizer, params, 1, start=2)
        later = clones(params)
        resumed = build(case, later)
        resumed.load_local_record(through_file(optimizer.local_record()))
        results.append(run(resumed, later, 1, start=3))
    assert_same(*results)


def test_a_schedule_past_its_end_warns_and_never_steps_uphill():
    params = make_params(SHAPES)
    optimizer = AdamW(params)
    optimizer.param_groups[0]["lr"] = -1e-4
    with pytest.warns(StepforgeWarning, match="below 0"):
        run(optimizer, params, 1)
    assert_same(params, make_params(SHAPES))
    assert optimizer.param_groups[0]["lr"] == -1e-4  # some schedulers go on from it
    with pytest.raises(ConfigError, match="lr must be"):
        AdamW(params, lr=-1e-9)
    with pytest.raises(ConfigError, match="lr must be"):
        optimizer.add_param_group({"params": make_params(SHAPES), "lr": -1e-4})


@pytest.mark.parametrize("hold", [torch.tensor, numpy.array])
def test_a_rate_or_beta_that_the_trainer_writes_in_place_is_followed(hold):
    held, plain = make_params(SHAPES), make_params(SHAPES)
    rate, beta1 = hold(0.5), hold(0.75)
    optimizer, reference = AdamW(held, lr=rate, betas=(beta1, 0.9)), AdamW(plain, lr=0.5, betas=(0.75, 0.9))
    for step in range(3):
        assert_same(run(optimizer, held, 1, step), run(reference, plain, 1, step))
        rate *= 0.5
        beta1 *= 0.5
        reference.param_groups[0].update(lr=float(rate), betas=(float(beta1), 0.9))


def test_a_scheduler_does_not_reach_into_a_checkpoint():
    params = make_params(SHAPES)
    optimizer = AdamW(params, lr=torch.tensor(0.5))
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    written = optimizer.state_dict()
    loaded = copy.deepcopy(written)
    for _ in range(2):
        run(optimizer, params, 1)
        scheduler.step()
        assert float(optimizer.param_groups[0]["lr"]) == 0.25
        assert [float(each["param_groups"][0]["lr"]) for each in (written, loaded)] == [0.5, 0.5]
        optimizer.load_state_dict(loaded)


def test_a_later_groups_relative_rate_is_measured_against_the_first_rate_of_a_tensor_too():
    results = []
    for rate in (2**-7, torch.tensor(2**-7)):
        first, added = make_params([(4, 4), (5,)])
        optimizer = MARS([first], lr=rate)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.25)
        run(optimizer, [first], 1)
        scheduler.step()
        optimizer.add_param_group({"params": [added], "lr": 2**-7})
        results.append(run(optimizer, [added], 1))
    assert_same(*results)
