"""Many small optimizers, one for each tensor, which step from gradient hooks."""

import logging

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stepforge
from cases import build, every_entry_without_pairs
from stepforge import StepforgeWarning
from support import assert_same, make_params, quietly, through_file


def twins(count=3):
    return [make_params([(32, 16)], torch.bfloat16)[0] for _ in range(count)]


def hooked(params, make):
    optimizers = [make([param]) for param in params]
    for param, optimizer in zip(params, optimizers, strict=True):
        param.register_post_accumulate_grad_hook(lambda _, own=optimizer: (own.step(), own.zero_grad())[0])
    return optimizers


def backward(params, steps=1, reentrant=False):
    """Every tensor gets the same gradient."""
    pull = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        total = torch.zeros((), requires_grad=True)
        for param in params:

            def add(total, param=param):
                return total + (param * pull).sum()

            total = checkpoint(add, total, use_reentrant=True) if reentrant else add(total)
        total.backward()
    return params


def adamw(params, **settings):
    return stepforge.AdamW_adv(params, lr=1e-4, **settings)


def all_differ(params):
    return not any(torch.equal(one, other) for place, one in enumerate(params) for other in params[:place])


@every_entry_without_pairs
def test_twins_round_differently_and_resume_bit_for_bit(case):
    def start(params):
        return hooked(params, lambda own: build(case, own))

    whole, broken = twins(), twins()
    start(whole), quietly(backward, whole, 4)
    first = start(broken)
    quietly(backward, broken, 2)
    resumed = [torch.nn.Parameter(param.detach().clone()) for param in broken]
    for optimizer, saved in zip(start(resumed), first, strict=True):
        optimizer.load_state_dict(through_file(saved.state_dict()))
    assert_same(quietly(backward, resumed, 2), whole)
    assert all_differ(whole)


def test_they_are_one_family_under_reentrant_checkpointing():
    hooked(params := twins(), adamw)
    assert all_differ(backward(params, reentrant=True))


def test_lookahead_rounds_differently_too():
    config = stepforge.OptimizerConfig("ADAMW", stochastic_rounding=False, lookahead=True, lookahead_k=1)
    hooked(params := twins(), lambda own: stepforge.create_optimizer(own, config))
    assert all_differ(quietly(backward, params, 2))


def test_optimizers_that_step_outside_backward_are_not_siblings():
    params = backward(twins())
    for param in params:
        adamw([param]).step()
    assert_same(params[1:], params[:-1])


def test_a_backward_pass_that_failed_leaves_no_family_behind():
    hooked(expected := twins(), adamw), backward(expected)
    hooked(failing := twins(), adamw)
    failing[0].register_post_accumulate_grad_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backward(failing)
    hooked(params := twins(), adamw)
    assert_same(backward(params), expected)


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("PRODIGY", {}, "do not share Prodigy's d"),
        ("PRODIGY_PLUS_SCHEDULE_FREE", {}, "do not share Prodigy's d"),
        ("ADAMW", dict(clip_grad_norm=1.0), "do not share a norm"),
    ],
)
def test_what_they_do_not_share_is_said_once(case, settings, words):
    hooked(params := twins(), lambda own: build(case, own, **settings))
    with pytest.warns(StepforgeWarning) as said:
        backward(params, 2)
    assert [words in str(each.message) for each in said] == [True]


@pytest.mark.needs_c_compiler
def test_they_share_their_kernels_and_what_is_said_of_them(caplog):
    optimizers = hooked(params := twins(), lambda own: adamw(own, compiled_optimizer=True))
    with caplog.at_level(logging.INFO, "stepforge"):
        backward(params)
    assert caplog.text.count("Steps on cpu use") == 1
    assert [optimizer.compiled_graphs for optimizer in optimizers] == [1] * 3 and all_differ(params)
