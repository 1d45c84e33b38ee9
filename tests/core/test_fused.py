"""The fused back pass, under loads, edits to the groups and failures."""

import logging

import pytest
import torch

from cases import build
from stepforge import OptimizerConfig, StepError, create_optimizer, install_fused_back_pass
from stepforge.core.positions import Positions
from support import assert_same, gap, gradient, make_params, through_file

SMALL = ((6, 4), (6, 4), (5,), (5,))


def prodigy_plus(params, **settings):
    config = OptimizerConfig("PRODIGY_PLUS_SCHEDULE_FREE", d0=1e-3, **settings)
    return create_optimizer(params, config)


BUILDERS = {
    "core": lambda params: build("ADAMW", params),
    "wrapped": lambda params: build("ADAMW", params, orthograd=True, lookahead=True, lookahead_k=2),
    "library": prodigy_plus,
    "wrapped library": lambda params: prodigy_plus(params, orthograd=True),
}
every_kind = pytest.mark.parametrize("kind", BUILDERS)


def backward(params, number):
    sum((p * gradient(p, i, number)).sum() for i, p in enumerate(params) if p.requires_grad).backward()


def fail_in_backward(params):
    """The later parameters get their gradients, and the first does not."""

    def fail(_):
        raise MemoryError

    first = params[0] * 1
    first.register_hook(fail)
    with pytest.raises(MemoryError):
        (first.sum() + sum(param.sum() for param in params[1:])).backward()


def load(optimizer, _):
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    optimizer.param_groups[0]["lr"] *= 0.5


def replace_groups(optimizer, _):
    optimizer.param_groups = [{**group, "lr": group["lr"] / 2} for group in optimizer.param_groups]


def move(optimizer, _):
    first, second = optimizer.param_groups
    second["lr"] *= 0.1
    second["params"].insert(0, first["params"].pop(0))


def remove(optimizer, _):
    optimizer.param_groups[0]["params"].pop(0)


def add(optimizer, params):
    optimizer.param_groups[1]["params"].append(params[3])


def freeze(_, params):
    params[0].requires_grad_(False)


def both_ways(kind, edit, accumulation=1, prepare=lambda params: None, after_backward=lambda optimizer: None):
    """A run with hooks, and the same with `step()`."""
    results = []
    for fused in (True, False):
        params = make_params(SMALL)
        prepare(params)
        optimizer = BUILDERS[kind]([{"params": params[:2]}, {"params": params[2:3]}])
        for group in optimizer.param_groups:
            group.pop("param_names", None)
        if fused:
            install_fused_back_pass(optimizer, accumulation)
        for step in range(8):
            if step == 3:
                edit(optimizer, params)
            for number in range(accumulation):
                backward(params, step * accumulation + number)
            (after_backward if fused else type(optimizer).step)(optimizer)
            for param in params:
                param.grad = None
        results.append(params)
    return results


@every_kind
@pytest.mark.parametrize("edit", [load, replace_groups, move, remove, add, freeze])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_it_agrees_with_step_after_an_edit(kind, edit, accumulation):
    assert gap(*both_ways(kind, edit, accumulation)) < 1e-5


@every_kind
def test_thawed_parameters_step_though_all_the_others_are_frozen(kind):
    def swap(_, params):
        for param in params[:3]:
            param.requires_grad_(not param.requires_grad)

    assert gap(*both_ways(kind, swap, prepare=lambda params: params[2].requires_grad_(False))) < 1e-5


@every_kind
def test_a_step_after_the_hooks_is_harmless(kind):
    assert gap(*both_ways(kind, lambda *_: None, after_backward=lambda optimizer: optimizer.step())) < 1e-5


def test_flush_hooks_a_new_group_until_the_hooks_are_removed():
    first, second = make_params(SMALL[:2])
    optimizer = build("ADAMW", [first])
    with install_fused_back_pass(optimizer) as hooks:
        optimizer.add_param_group({"params": [second]})
        hooks.flush()
        backward([second], 0)
    hooks.flush()
    backward([second], 1)
    assert int(optimizer.state[second]["step"]) == 1


def test_a_parameter_is_given_its_present_group_and_place():
    class Recording(torch.optim.SGD):
        def step_parameter(self, param, group, place):
            seen.append(any(group is each for each in self.param_groups) and group["params"][place] is param)

    params, seen = make_params(SMALL), []
    optimizer = Recording(params)
    with install_fused_back_pass(optimizer):
        optimizer.param_groups[0]["params"].reverse()
        backward(params, 0)
    assert seen == [True] * 4


@every_kind
@pytest.mark.parametrize(("accumulation", "fault"), [(1, "failure"), (3, "failure"), (3, "one pass")])
def test_a_load_leaves_the_step_that_was_under_way(kind, accumulation, fault):
    results = []
    for is_broken in (True, False):
        params = make_params(SMALL)
        optimizer = BUILDERS[kind](params)
        install_fused_back_pass(optimizer, accumulation)
        for number in range(6 * accumulation):
            if number == 3 * accumulation:
                saved, weights = through_file((optimizer.state_dict(), [param.detach() for param in params]))
                if is_broken:
                    fail_in_backward(params) if fault == "failure" else backward(params, 99)
                optimizer.load_state_dict(saved)
                for param, values in zip(params, weights, strict=True):
                    param.data.copy_(values)
            backward(params, number)
        results.append(params)
    assert_same(*results)


def test_a_checkpoint_within_an_accumulation_says_what_it_leaves_out(caplog):
    params = make_params(SMALL)
    optimizer = build("ADAMW", params)
    with install_fused_back_pass(optimizer, 2), caplog.at_level(logging.INFO, "stepforge"):
        for number in range(2):
            backward(params, number)
            optimizer.state_dict()
    assert caplog.text.count("leaves out") == caplog.text.count("1 of this step's 2 backward passes") == 1


@every_kind
def test_after_a_failed_backward_it_asks_for_flush_and_then_goes_on(kind):
    params = make_params(SMALL)
    optimizer = BUILDERS[kind](params)
    hooks = install_fused_back_pass(optimizer)
    fail_in_backward(params)
    with pytest.raises(StepError, match=r"call flush\(\)"):
        backward(params, 0)
    optimizer.zero_grad()
    hooks.flush()
    backward(params, 0)
    assert all(param.grad is None for param in params)
    assert optimizer.param_groups[0].get("k", 3) == 3  # prodigy-plus counts from 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_groups_are_not_listed_again_for_each_parameter(dtype, monkeypatch):
    params, listings, original = make_params([(2,)] * 40, dtype), [], Positions._list
    monkeypatch.setattr(Positions, "_list", lambda *arguments: listings.append(original(*arguments)))
    optimizer = build("ADAMW", params, lookahead=True, lookahead_k=1)
    with install_fused_back_pass(optimizer):
        for number in range(3):
            backward(params, number)
        assert len(listings) == 2  # the hooks' and Lookahead's
        group = optimizer.param_groups[0]
        group.update({key: group[key][20:] for key in ("params", "param_names") if key in group})
        backward(params, 3)
    assert len(listings) <= 5
