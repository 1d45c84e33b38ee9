"""Global clipping, LoRA+ and Kahan summation, on every core entry, against what trainers do around an optimizer."""

import pytest
import torch

import stepforge
from cases import CORE, ENTRIES, build, config_for, pair_for, tolerance
from stepforge import create_optimizer
from support import SHAPES, assert_same, clones, flat, gap, make_params, quietly, run, set_grads, step_each, tag_pairs
from variants import mostly_eager


@mostly_eager("case", ENTRIES)
def test_clipping_is_torchs_and_writes_no_gradient(case, compiles):
    own, plain = make_params(), make_params()
    clipping, reference = build(case, own, clip_grad_norm=8.0, compile=compiles), build(case, plain, compile=False)
    norms = []
    for step in range(8):
        set_grads(own, step), set_grads(plain, step)
        grads = [param.grad for param in own]
        before = clones(grads)
        norms.append(torch.nn.utils.clip_grad_norm_(plain, 8.0).item())
        step_each(clipping) if step % 2 else clipping.step()
        reference.step()
        assert_same(grads, before)
        assert clipping.grad_norm.item() == pytest.approx(norms[-1], rel=1e-2)
    assert min(norms) < 8.0 < max(norms)
    assert gap(own, plain) < tolerance(case) * 3


def test_a_step_that_nothing_closes_is_taken_late_with_a_warning():
    params = make_params()
    optimizer = stepforge.AdamW([*params, *make_params([(3, 3)])], clip_grad_norm=1.0)
    assert_same(run(optimizer, params, 1, take_step=step_each), make_params())
    with pytest.warns(stepforge.StepforgeWarning, match="taken only now"):
        run(optimizer, params, 1, take_step=step_each)
    plain = make_params()
    assert gap(params, run(stepforge.AdamW(plain, clip_grad_norm=1.0), plain, 1)) < 1e-5


def test_a_bad_gradient_is_left_out_of_the_norm():
    own, others = make_params(), make_params()
    clipping, reference = stepforge.AdamW(own, clip_grad_norm=1.0), stepforge.AdamW(others, clip_grad_norm=1.0)
    set_grads(own, 0), set_grads(others, 0)
    own[0].grad[0, 0], others[0].grad = torch.nan, None
    quietly(clipping.step), reference.step()
    assert_same(own, others)
    assert_same(clipping.grad_norm, reference.grad_norm)


@pytest.mark.parametrize("names", [("lora_down.weight", "lora_up.weight"), None])
@mostly_eager("case", [entry.name for entry in CORE if not entry.learning_rate_free])
def test_lora_plus_steps_b_as_a_higher_rate_would(case, names, compiles, small_heap):
    def moves(ratio):
        params = make_params([(4, 24), (24, 4)])
        params = tag_pairs(params) if pair_for(case) and not names else params
        start = clones(params)
        named = [(f"attn.{name}", param) for name, param in zip(names, params, strict=True)] if names else params
        optimizer = create_optimizer(named, config_for(case, loraplus_ratio=ratio, weight_decay=0.0, compile=compiles))
        while all(map(torch.equal, params, start)):  # some rules first wait for their averages
            run(optimizer, params, 1)
        return [flat([param]) - flat([first]) for param, first in zip(params, start, strict=True)]

    (a, b), (plain_a, plain_b) = moves(4.0), moves(1.0)
    assert torch.equal(a, plain_a)
    torch.testing.assert_close(b, 4 * plain_b, rtol=1e-3, atol=1e-7)


def test_kahan_summation_keeps_steps_that_rounding_would_lose():
    def after_300_steps(dtype, **settings):
        params = [torch.nn.Parameter(param.detach().to(dtype)) for param in make_params(SHAPES, torch.bfloat16)]
        optimizer = stepforge.AdamW(params, lr=2e-5, state_precision="fp32", **settings)
        quietly(run, optimizer, params, 300)
        return [optimizer.local_state(param).get("master", param) for param in params]

    exact, start = after_300_steps(torch.float32), make_params(SHAPES, torch.bfloat16)
    assert gap(after_300_steps(torch.bfloat16, stochastic_rounding=False), exact, start) > 0.5
    assert gap(after_300_steps(torch.bfloat16, kahan_sum=True), exact, start) < 0.01
