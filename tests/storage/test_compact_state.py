"""8-bit, 16-bit and factored state, master weights, and moving between formats."""

import itertools

import pytest
import torch

from cases import CORE, build
from needs import eager_and_compiled
from stepforge import AdamW_adv
from support import assert_same, clones, flat, make_params, one_update, run, seeded, state_bytes, through_file
from variants import both_back_ends


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 4.001),
        (dict(state_precision="int8_sr"), 2.1),
        (dict(state_precision="factored"), 0.2),
        (dict(state_precision="int8_sr", master_weights="24bit"), 3.1),
    ],
)
@both_back_ends
def test_state_bytes_a_weight(options, most, compiles):
    params = make_params([(1280, 320), (320, 160, 3, 3)], torch.bfloat16)
    optimizer = AdamW_adv(params, compiled_optimizer=compiles, **options)
    run(optimizer, params, 1)
    assert most - 0.1 < state_bytes(optimizer) / len(flat(params)) <= most


def constant_run(grad, steps, dtype=torch.float32, start=0.0, **options):
    param = torch.nn.Parameter(torch.full(grad.shape, start, dtype=dtype))
    optimizer = AdamW_adv([param], **options)
    for _ in range(steps):
        param.grad = grad.to(dtype)
        optimizer.step()
    return param, optimizer


@pytest.mark.slow
def test_slow_8_bit_averages_move_even_beside_a_steady_peak():
    param = torch.nn.Parameter(torch.zeros(32, 256))
    optimizer = AdamW_adv([param], state_precision="int8_sr", use_AdEMAMix=True, beta3_ema=0.999)
    param.grad = torch.ones_like(param)
    for step in range(1500):
        if step == 500:
            param.grad[:, 1:] = 0.1
        optimizer.step()
    state, kept = optimizer.local_state(param), 0.999**1000
    for name, later in (("exp_avg_slow", 0.1), ("exp_avg_sq", 0.01)):
        assert state[name][:, 1:].mean().item() == pytest.approx((1 - 0.999**500) * kept + later * (1 - kept), rel=0.02)


@both_back_ends
def test_a_tiny_second_moment_is_not_flushed_and_its_step_stays_bounded(compiles):
    grad = torch.logspace(0, -12, 256).repeat(4, 1)
    param, optimizer = constant_run(grad, 50, state_precision="int8_sr", eps=0.0, lr=1.0, compiled_optimizer=compiles)
    assert (optimizer.local_state(param)["exp_avg_sq"] > 0).all()
    assert param.abs().max() < 50 * 2
    assert param[:, :64].mean().item() == pytest.approx(-50, rel=0.05)  # three decades of gradient


@eager_and_compiled
@pytest.mark.parametrize(
    ("dtype", "master", "bound"),
    [(torch.bfloat16, "fp32", 1e-6), (torch.bfloat16, "24bit", 2**-15 * 3), (torch.float16, "24bit", 2**-18 * 3)],
)
def test_master_weights_follow_fp32_and_the_weights_are_their_rounding(dtype, master, bound, compiled):
    grad = torch.randn(64, 64, generator=seeded(1)).to(dtype)
    options = dict(lr=1e-4, start=1.0, state_precision="fp32")
    param, optimizer = constant_run(grad, 30, dtype, master_weights=master, compiled_optimizer=compiled, **options)
    exact = optimizer.local_state(param)["master"]
    error = exact - constant_run(grad, 30, compiled_optimizer=False, **options)[0]
    assert error.square().mean().sqrt() < bound
    assert abs(error.mean()) < bound / 10
    assert ((exact - param).abs() <= 2**-8).all()
    assert optimizer.compiled_graphs == compiled


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("master", ["fp32", "24bit"])
@pytest.mark.parametrize("written", [0.0, -3.0])
@both_back_ends
def test_a_weight_that_the_trainer_overwrites_wins_over_its_master(dtype, master, written, compiles):
    params = make_params(dtype=dtype)
    optimizer = AdamW_adv(params, master_weights=master, compiled_optimizer=compiles)
    run(optimizer, params, 3)
    params[0].data.fill_(written)
    run(optimizer, params, 1, start=3)
    assert (params[0] - written).abs().max() < 0.02


FORMATS = [
    dict(master_weights="fp32", centered_wd=1.0, centered_wd_mode="full"),
    dict(state_precision="int8_sr", master_weights="24bit", centered_wd=1.0, centered_wd_mode="int8"),
    dict(state_precision="int8_sr", master_weights="fp32", centered_wd=1.0, orthogonal_gradient="iterative"),
]


@pytest.mark.parametrize(("saved", "wanted"), list(itertools.permutations(FORMATS, 2)))
def test_a_change_of_format_on_resume_keeps_every_value(saved, wanted):
    params = make_params(dtype=torch.bfloat16)
    optimizer = AdamW_adv(params, **saved)
    run(optimizer, params, 5)
    later = clones(params)
    resumed = AdamW_adv(later, **wanted)
    resumed.load_state_dict(through_file(optimizer.state_dict()), keep_settings=True)
    for old, new in zip(params, later, strict=True):
        for name, values in optimizer.local_state(old).items():
            assert (resumed.local_state(new)[name] - values).double().norm() <= (
                1e-4 if name == "master" else 0.04
            ) * values.double().norm()


def test_moved_state_comes_back():
    moved, plain = make_params(), make_params()
    run(AdamW_adv(moved), moved, 3, take_step=lambda optimizer: (optimizer.step(), optimizer.move_state("cpu")))
    assert_same(moved, run(AdamW_adv(plain), plain, 3))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@both_back_ends
def test_slow_averages_in_16_bits_track_their_exact_values(dtype, compiles):
    param = torch.nn.Parameter(torch.zeros(2000, dtype=dtype))
    optimizer = AdamW_adv([param], lr=0, use_AdEMAMix=True, stochastic_rounding=False, compiled_optimizer=compiles)
    second = slow = 0.0
    for step in range(2000):
        size = 1.0 if step < 500 else 0.125
        param.grad = torch.full_like(param, size)
        optimizer.step()
        second, slow = second * 0.999 + 0.001 * size**2, slow * 0.9999 + 0.0001 * size
    state = optimizer.state[param]
    assert state["exp_avg_sq"].dtype == state["exp_avg_slow"].dtype == torch.bfloat16
    assert state["exp_avg_sq"].float().mean().item() == pytest.approx(second, rel=0.01)
    assert state["exp_avg_slow"].float().mean().item() == pytest.approx(slow, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(10007,), (2, 5003), (2, 2), (3, 3), (64, 64)])
@pytest.mark.parametrize("case", [entry.name for entry in CORE if "nnmf_factor" in entry.defaults])
def test_factoring_never_takes_more_memory(case, shape, dtype):
    sizes = []
    for factored in (False, True):
        params = make_params([shape, (8, 8)], dtype)
        optimizer = build(case, params, nnmf_factor=factored, vector_reshape=factored, compile=False)
        run(optimizer, params[:1], 1)
        sizes.append(state_bytes(optimizer))
    assert sizes[1] <= sizes[0] / (3 if shape == (64, 64) else 1)


@both_back_ends
def test_fp16_trains_on_gradients_whose_squares_underflow(compiles):
    grad = torch.full((64,), 1e-5, dtype=torch.float16)
    torch.testing.assert_close(
        one_update(AdamW_adv, grad, compiled_optimizer=compiles), torch.full_like(grad, 1e-3), rtol=0.01, atol=0
    )


@both_back_ends
def test_a_zero_that_the_trainer_writes_over_a_24_bit_weight_is_stepped_from(compiles):
    params = make_params([(32, 32)], torch.bfloat16)
    optimizer = AdamW_adv(params, lr=1e-4, master_weights="24bit", compiled_optimizer=compiles)
    run(optimizer, params, 3)
    assert (optimizer.state[params[0]]["master_remainder"] < 0).any()
    params[0].data.zero_()
    assert_same(optimizer.local_state(params[0])["master"], torch.zeros(32, 32))
    assert run(optimizer, params, 1, start=3)[0].abs().min() > 0
