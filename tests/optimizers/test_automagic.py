"""Automagic, against its rule written out in fp64."""

import pytest
import torch

import stepforge
from stepforge import ConfigError, StepforgeWarning
from support import assert_same, gap, gradient, make_params, run, stepped
from variants import both_back_ends

RATES = dict(lr=2e-3, min_lr=1e-3, max_lr=5e-3, lr_bump=5e-4)


def by_the_rule(weight, index, steps, decay):
    rate, was_positive = torch.full_like(weight, RATES["lr"]), torch.zeros_like(weight, dtype=torch.bool)
    squares = torch.zeros_like(weight)
    for step in range(steps):
        grad = gradient(weight, index, step)
        squares = 0.999 * squares + 0.001 * (grad**2 + 1e-30)
        estimate = squares
        if weight.dim() > 1:
            estimate = squares.mean(-1, True) * squares.mean(-2, True) / squares.mean((-1, -2), True)
        update = grad / estimate.sqrt()
        update = update / max(1.0, update.square().mean().sqrt())
        rate = (rate + torch.where((update > 0) == was_positive, 1, -1) * RATES["lr_bump"]).clamp(1e-3, 5e-3)
        weight, was_positive = weight - rate * (update + decay * weight), update > 0
    return weight, rate


@both_back_ends
def test_it_follows_its_rule_and_reports_its_mean_rate(compiles):
    params = make_params(dtype=torch.float64)
    expected, rates = zip(*(by_the_rule(p.detach(), n, 20, 0.3) for n, p in enumerate(params)), strict=True)
    optimizer = stepforge.Automagic(params, eps=(1e-30, 1e-3), weight_decay=0.3, compiled_optimizer=compiles, **RATES)
    assert optimizer.get_learning_rates() == [RATES["lr"]]
    assert gap(run(optimizer, params, 20), expected) < 1e-6
    assert optimizer.get_avg_learning_rate() == pytest.approx(sum(rate.mean() for rate in rates) / len(rates))


@both_back_ends
def test_bumps_below_the_spacing_of_bf16_add_up(compiles):
    param = torch.nn.Parameter(torch.zeros(64, 64, dtype=torch.bfloat16))
    optimizer = stepforge.Automagic([param], lr=6e-4, compiled_optimizer=compiles)
    stepped(optimizer, param, *[-1.0] * 100)
    assert optimizer.get_avg_learning_rate() == pytest.approx(7e-4, rel=0.01)


def test_a_schedule_does_not_act_and_says_so():
    plain, scheduled = make_params(), make_params()
    run(stepforge.Automagic(plain, **RATES), plain, 4)
    optimizer = stepforge.Automagic(scheduled, **RATES)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 10)
    with pytest.warns(StepforgeWarning, match="schedule does not act"):
        run(optimizer, scheduled, 4, take_step=lambda optimizer: (optimizer.step(), schedule.step()))
    assert_same(scheduled, plain)


def test_a_first_rate_above_the_highest_is_refused():
    with pytest.raises(ConfigError, match="max_lr"):
        stepforge.Automagic(make_params(), lr=1e-2)
    assert "max_lr is at least" in stepforge.OptimizerConfig("AUTOMAGIC", learning_rate=1e-2).advice()[0]
