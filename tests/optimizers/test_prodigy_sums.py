"""Prodigy's numerator and denominator cover the same tensors and the same history, whatever happens to a run."""

import copy
import math

import adv_optm
import prodigyopt
import pytest
import torch

from stepforge import Lion_Prodigy_adv, Prodigy, Prodigy_adv, StateError, StepforgeWarning
from support import assert_same, clones, gap, make_params, quietly, run, set_grads, snapshot, step_each, through_file
from variants import both_back_ends

every_class = pytest.mark.parametrize("cls", [Prodigy, Prodigy_adv, Lion_Prodigy_adv])
every_driver = pytest.mark.parametrize("take_step", [lambda optimizer: optimizer.step(), step_each])
SHAPES = ((12, 8), (12, 8), (6, 5), (9,))


class PaperSums:
    """The paper's two sums in fp64, a tensor at a time. A tensor that sits out fades in both."""

    def __init__(self):
        self.held, self.d_max = {}, 0.0

    def expected_d(self, optimizer):
        """Call it just before a step."""
        first = optimizer.param_groups[0]
        d, beta3 = first["d"], first["beta3"] or math.sqrt(first["betas"][1])
        above = below = 0.0
        for group in optimizer.param_groups:
            for param in group["params"]:
                weight = param.detach().double()
                if param.grad is not None and param.grad.isfinite().all() and group["lr"]:
                    own = self.held.setdefault(param, dict(start=weight.clone(), r=0.0, s=0.0))
                    scale = d / first["d0"] * d
                    own["r"] = beta3 * own["r"] + scale * group["lr"] * (param.grad * (own["start"] - weight)).sum()
                    own["s"] = beta3 * own["s"] + scale * (1 if group["safeguard_warmup"] else group["lr"]) * param.grad
                    own["weight"] = 1.0
                elif own := self.held.get(param):
                    own["weight"] *= beta3
                else:
                    continue
                above += own["weight"] * float(own["r"])
                below += own["weight"] * float(own["s"].abs().sum())
        self.d_max = max(self.d_max, d, above / below)
        return self.d_max


def poison(optimizer, params, sums):
    for param in params[:3]:
        param.grad[0] = torch.inf


def withhold(optimizer, params, sums):
    params[0].grad = params[1].grad = None


def rest(optimizer, params, sums):
    optimizer.param_groups[0]["lr"] = 0.0


def remove(optimizer, params, sums):
    optimizer.param_groups[0]["params"] = params[:1]


def reset(optimizer, params, sums):
    del optimizer.state[params[0]], sums.held[params[0]]


def add(optimizer, params, sums):
    params += make_params([(7, 3)])
    params[-1].grad = torch.ones(7, 3)
    optimizer.add_param_group({"params": params[-1:], "lr": 0.5})


def edit_beta3(optimizer, params, sums):
    optimizer.param_groups[0]["beta3"] = optimizer.param_groups[0]["beta3"] / 2


@every_class
@every_driver
@pytest.mark.parametrize("safeguard", [False, True])
@pytest.mark.parametrize("event", [poison, withhold, rest, remove, reset, add, edit_beta3])
@both_back_ends
def test_d_follows_the_papers_sums_through(event, cls, take_step, safeguard, compiles):
    params, sums = make_params(SHAPES), PaperSums()
    options = dict(d0=1e-4, slice_p=1, beta3=0.9, safeguard_warmup=safeguard, compiled_optimizer=compiles)
    options |= {} if cls is Prodigy else dict(d_limiter=False)
    optimizer = cls([{"params": params[:2]}, {"params": params[2:], "lr": 0.7}], **options)
    found, expected = [], []
    for step in range(14):
        set_grads(params, step)
        optimizer.param_groups[0]["lr"] = 1.0
        if step in (8, 9):
            event(optimizer, params, sums)
        expected.append(sums.expected_d(optimizer))
        quietly(take_step, optimizer)
        quietly(optimizer.zero_grad)
        found.append(optimizer.param_groups[0]["d"])
    assert found[-1] > found[7] > 1e-4  # d was still rising, so it shows the sums
    assert found == pytest.approx(expected, rel=2e-3)


def at_rates(cls, first, second, take_step=lambda optimizer: optimizer.step(), **options):
    params = make_params(SHAPES)
    optimizer = cls([{"params": params[:2]}, {"params": params[2:]}], d0=1e-4, **options)
    for step in range(12):
        for group, schedule in zip(optimizer.param_groups, (first, second), strict=True):
            group["lr"] = schedule(step)
        run(optimizer, params, 1, start=step, take_step=take_step)
    return params, optimizer.state_dict()["param_groups"][0]


def warm_up(step):
    return min(1.0, step / 5)


def pause(step):
    return float(step not in (5, 6))


@every_driver
@pytest.mark.parametrize("options", [{}, dict(safeguard_warmup=True, use_bias_correction=True)])
@pytest.mark.parametrize("rates", [(warm_up, warm_up), (pause, pause), (lambda _: 1.0, lambda _: 0.0)])
def test_at_a_rate_of_0_prodigy_follows_prodigyopt(rates, options, take_step):
    ours, group = at_rates(Prodigy, *rates, take_step, **options)
    theirs, their_group = at_rates(prodigyopt.Prodigy, *rates, **options)
    assert gap(ours, theirs) < 1e-4
    assert (group["d"], group["k"]) == (pytest.approx(their_group["d"], rel=1e-4), their_group["k"])


def test_at_a_rate_of_0_prodigy_adv_still_averages_as_adv_optm_does():
    assert gap(*(at_rates(cls, warm_up, warm_up)[0] for cls in (Prodigy_adv, adv_optm.Prodigy_adv))) < 1e-4


@every_class
def test_a_step_at_a_rate_of_0_makes_the_state_that_a_distributed_checkpoint_is_read_into(cls):
    params = make_params(SHAPES)
    optimizer = cls(params, lr=0.0)
    assert_same(run(optimizer, params, 1), make_params(SHAPES))
    assert {"step", "exp_avg", "s", "p0"} <= optimizer.state_dict()["state"][3].keys()


def test_raising_prodigy_steps_after_d_froze_starts_both_sums_afresh():
    params = make_params(SHAPES)
    optimizer = Prodigy_adv(params, d0=1e-4, prodigy_steps=6)
    run(optimizer, params, 8)
    frozen = optimizer.param_groups[0]["d"]
    optimizer.param_groups[0]["prodigy_steps"] = 0
    run(optimizer, params, 1, start=8)
    assert (optimizer.param_groups[0]["d"], optimizer.param_groups[0]["d_numerator"]) == (frozen, 0.0)


@every_class
def test_a_checkpoint_holds_the_share_of_a_tensor_that_is_sitting_out(cls):
    params = make_params(SHAPES, torch.bfloat16)
    optimizer = cls(params, d0=1e-3, beta3=0.9)
    run(optimizer, params, 4)
    optimizer.zero_grad()
    run(optimizer, params[:2], 2, start=4)
    later = clones(params)
    resumed = cls(later)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    copied, copies = copy.deepcopy((optimizer, params))
    results = []
    for each, own in ((optimizer, params), (resumed, later), (copied, copies)):
        run(each, own[:2], 1, start=6)
        results.append(snapshot(each, run(each, own, 2, start=7)))
    assert_same(results[1:], results[:1] * 2)


def test_a_checkpoint_with_only_the_total_continues_and_survives_a_skip():
    found = []
    for strips in (False, True):
        params = make_params(SHAPES)
        optimizer = Prodigy(params, d0=1e-4)
        run(optimizer, params, 5)
        saved = through_file(optimizer.state_dict())
        if strips:
            saved["param_groups"][0].update(stepforge_format=1, stepforge_keys=["exp_avg,exp_avg_sq,p0,s,step"] * 4)
        optimizer.load_state_dict(saved)
        optimizer.zero_grad()
        run(optimizer, params[:1], 1, start=5)
        found.append({key: optimizer.param_groups[0][key] for key in ("d", "d_numerator")})
    assert found[1] == pytest.approx(found[0], rel=1e-6)
    saved["param_groups"][0]["stepforge_keys"][0] += " 1.0 nan 3"
    with pytest.raises(StateError, match="share of d"):
        optimizer.load_state_dict(saved)


def test_an_edit_to_what_steers_d_holds_for_all_groups_or_is_warned_of():
    params = make_params(SHAPES)
    optimizer = Prodigy([{"params": params[:2]}, {"params": params[2:]}])
    run(optimizer, params, 1)
    optimizer.param_groups[0]["d_coef"] = 2.0
    run(optimizer, params, 1)
    assert optimizer.param_groups[1]["d_coef"] == 2.0
    optimizer.param_groups[1]["d_coef"] = 3.0
    with pytest.warns(StepforgeWarning, match=r"first group's d_coef \(2.0\) replaces 3.0"):
        optimizer.step()


def refill(optimizer, params):
    optimizer.param_groups.clear()
    for own in (params[:1], params[1:]):
        optimizer.add_param_group({"params": own})


def put_in_front(optimizer, params):
    optimizer.param_groups.insert(0, {**optimizer.defaults, "params": [optimizer.param_groups[0]["params"].pop(0)]})


@every_class
@pytest.mark.parametrize("regroup", [refill, put_in_front])
def test_d_survives_a_new_first_group(cls, regroup):
    params, plain = make_params(SHAPES), make_params(SHAPES)
    optimizer = cls(params, d0=1e-4)
    run(optimizer, params, 8)
    regroup(optimizer, params)
    assert gap(run(optimizer, params, 3, start=8), run(cls(plain, d0=1e-4), plain, 11)) < 1e-5
