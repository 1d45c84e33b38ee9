"""Prodigy's estimate and state, also where adv_optm 2.2.3 gives a wrong result or raises."""

import prodigyopt
import pytest
import torch

import stepforge
from needs import eager_and_compiled
from stepforge import Lion_Prodigy_adv, Prodigy, Prodigy_adv
from support import gap, make_params, run, seeded, step_each, stepped


@pytest.mark.parametrize("cls", [Prodigy_adv, Lion_Prodigy_adv])
def test_d_adapts_under_step_parameter_alone_and_an_empty_step_is_harmless(cls):
    params = make_params()
    optimizer = cls(params)
    optimizer.step()
    assert optimizer.param_groups[0]["k"] == 0
    run(optimizer, params, 12, take_step=step_each)
    assert type(optimizer.param_groups[0]["d"]) is float
    assert optimizer.param_groups[0]["d"] > 3e-6


def test_a_loop_that_calls_calculate_d_itself_advances_once():
    ours, plain = make_params(), make_params()

    def by_hand(optimizer):
        step_each(optimizer)
        optimizer.calculate_d()
        optimizer.init_step()

    assert gap(run(Prodigy_adv(ours), ours, 8, take_step=by_hand), run(Prodigy_adv(plain), plain, 8)) < 1e-4


def test_prodigy_honours_a_later_groups_betas():
    params = make_params([(4, 4), (4, 4)])
    optimizer = Prodigy_adv([{"params": params[:1]}, {"params": params[1:], "betas": (0.5, 0.75)}], d0=1.0)
    run(optimizer, params, 1)
    torch.testing.assert_close(optimizer.state[params[1]]["exp_avg"], 0.5 * params[1].grad)
    torch.testing.assert_close(optimizer.state[params[1]]["exp_avg_sq"], 0.25 * params[1].grad ** 2)


def test_prodigy_says_when_a_later_group_cannot_have_its_own_setting():
    params = make_params()
    with pytest.warns(stepforge.StepforgeWarning, match="first group's d_coef"):
        Prodigy_adv([{"params": params[:1]}, {"params": params[1:], "d_coef": 2}])


@eager_and_compiled
def test_frozen_prodigy_frees_its_probes(compiled):
    params = make_params(dtype=torch.bfloat16)
    optimizer = Prodigy_adv(params, prodigy_steps=3, compiled_optimizer=compiled)
    run(optimizer, params, 4)
    assert set(optimizer.state[params[0]]) == {"step", "exp_avg", "exp_avg_sq"}
    assert optimizer.compiled_graphs == 2 * compiled


@pytest.mark.parametrize("cls", [Prodigy_adv, Lion_Prodigy_adv])
def test_factored_prodigy_equals_dense_where_factoring_is_exact(cls):
    pattern = torch.outer(torch.rand(16, generator=seeded(1)), torch.randn(16, generator=seeded(2))) * 1e-3
    results = []
    for factored in (False, True):
        param = torch.nn.Parameter(torch.zeros(16, 16))
        optimizer = cls([param], nnmf_factor=factored)
        for size in (1, 1, 1, -0.4, -0.4, 1):  # Lion's sign here depends on which beta its momentum uses
            param.grad = pattern * size
            optimizer.step()
        results.append(param.detach())
    torch.testing.assert_close(*results, rtol=1e-4, atol=0)


def test_d_goes_on_climbing_to_its_highest_estimate_after_the_estimate_falls():
    found = []
    for cls in (Prodigy, prodigyopt.Prodigy):
        param = torch.nn.Parameter(torch.zeros(8))
        optimizer = cls([param], d0=1e-3, growth_rate=1.02)
        stepped(optimizer, param, *[1.0] * 12, *[-30.0] * 3)
        found.append(optimizer.param_groups[0])
    assert found[1]["d_hat"] < found[1]["d"] < found[1]["d_max"]
    assert found[0]["d"] == pytest.approx(found[1]["d"], rel=1e-4)
