"""The classes that stand for other libraries', against those libraries."""

import pytest
import torch

from library_classes import CASES, PLUS, SHAPES, every_case, library, ours
from stepforge import ProdigyPlusScheduleFree
from stepforge.engine import plans
from support import flat, gap, make_params, run, set_grads, stepped


@every_case
@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.needs_c_compiler])]
)
def test_forty_steps_follow_the_library(case, compiled):
    theirs, own = make_params(SHAPES), make_params(SHAPES)
    reference, optimizer = library(case, theirs), ours(case, own, compiled_optimizer=compiled)
    run(reference, theirs, 40), run(optimizer, own, 40)
    assert gap(own, theirs) < CASES[case][2]
    assert not optimizer.compile_failures
    if hasattr(reference, "eval"):
        reference.eval(), optimizer.eval()
        assert gap(own, theirs) < CASES[case][2]
    if CASES[case][0] == PLUS:
        for mine, other in zip(optimizer.param_groups, reference.param_groups, strict=True):
            assert other["d"] > 3 * other["d0"]  # or agreement on d would show nothing
            for key in ("d", "effective_lr", "k"):
                assert mine[key] == pytest.approx(other[key], rel=1e-2), key


def test_effective_lr_is_the_librarys_for_a_tensor_stepped_in_pieces(monkeypatch):
    monkeypatch.setattr(plans, "_CPU_BATCH", 100)
    theirs, own = make_params(SHAPES), make_params(SHAPES)
    reference, optimizer = library("plus-flat-decay", theirs), ours("plus-flat-decay", own, compiled_optimizer=False)
    run(reference, theirs, 5), run(optimizer, own, 5)
    assert optimizer.param_groups[0]["effective_lr"] == pytest.approx(reference.param_groups[0]["effective_lr"], 1e-2)


@pytest.mark.parametrize("change", [dict(factored=False), dict(use_schedulefree=False), dict(use_speed=True)], ids=str)
def test_prodigy_plus_takes_no_leap_when_a_setting_needs_other_state(change):
    params = make_params(SHAPES)
    optimizer = ours("plus-adopt", params, compiled_optimizer=False)  # each change would build kernels
    before = flat(run(optimizer, params, 10))
    for group in optimizer.param_groups:
        group.update(change)
    d = max(group["d"] for group in optimizer.param_groups)
    assert 0 < (flat(run(optimizer, params, 3, start=10)) - before).square().mean().sqrt() < 100 * d


def test_prodigy_pluss_d_does_not_jump_when_a_tensor_misses_steps():
    def d_after(missing):
        params = make_params(SHAPES)
        optimizer = ours("plus-", params, d_limiter=False)
        run(optimizer, params, 12)
        set_grads(params, 12)
        for place in missing:
            params[place].grad = None
        optimizer.step()
        return optimizer.param_groups[0]["d"]

    assert d_after([0, 1]) <= d_after([]) < 1


@pytest.mark.parametrize("shaping", ["use_cautious", "use_adopt"])
def test_prodigy_plus_with_momentum_follows_the_papers_where_the_library_does_not(shaping):
    param = torch.nn.Parameter(torch.zeros(4, dtype=torch.float64))
    settings = dict(use_schedulefree=False, use_stableadamw=False, prodigy_steps=1, d0=0.5, eps=0, betas=(0.9, 0.75))
    optimizer = ProdigyPlusScheduleFree([param], **settings, **{shaping: True})
    first = stepped(optimizer, param, [2.0, 2, 2, 2]).clone()
    moved = first - stepped(optimizer, param, [1.0, 1, 1, -1])
    if shaping == "use_adopt":  # the momentum of g over the first gradient's size
        assert moved.tolist() == pytest.approx([0.5 * 0.1 * 0.5 * sign for sign in (1, 1, 1, -1)])
    else:  # m is 0.28 and v is 1, and three quarters of the weights move
        assert moved.tolist() == pytest.approx([0.5 * 0.28 / 0.75] * 3 + [0])
