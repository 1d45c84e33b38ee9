"""What every algorithm must bear: any layout, size and dtype, zeros, and being copied."""

import copy
import pickle

import torch

from cases import CASES, build, pair_for, tolerance
from stepforge import registry
from support import DRIVES, SHAPES, assert_same, flat, gap, make_params, run, set_grads
from variants import rotated


@rotated()
def test_any_layout_gives_the_contiguous_result(case, compiles):
    plain = make_params()
    odd = [
        torch.nn.Parameter(
            p.detach().contiguous(memory_format=torch.channels_last)
            if p.dim() == 4
            else p.detach().t().contiguous().t()
        )
        for p in make_params()
    ]
    strides = [param.stride() for param in odd]
    run(build(case, odd, compile=compiles), odd, 4)
    assert_same(odd, run(build(case, plain, compile=compiles), plain, 4))
    assert [param.stride() for param in odd] == strides


@rotated()
def test_empty_scalar_and_prime_sized_tensors(case, compiles):
    shapes = [(0,), (4, 0), (), (1,), (101,), (2, 53), (5, 7), *pair_for(case)]
    params = make_params(shapes)
    run(build(case, params, compile=compiles), params, 4)
    assert flat(params).isfinite().all()
    assert all(not torch.equal(p, start) for p, start in zip(params[4:], make_params(shapes)[4:], strict=True))


@rotated(dtype=[torch.float16, torch.bfloat16])
def test_16_bit_parameters_follow_the_fp32_run(case, dtype, compiles):
    low, full = make_params(dtype=dtype), make_params()
    error = flat(run(build(case, low, compile=compiles), low, 12)) - flat(
        run(build(case, full, compile=compiles), full, 12)
    )
    # Each step's rounding adds at most half a unit in the last place, at random.
    rounding = 12**0.5 * torch.finfo(dtype).eps / 2 * flat(full).norm()
    share = 0.25 if case.endswith("speed") else 0.15  # the rounding of w0 decides whether d grows one step sooner
    assert error.norm() < rounding + share * (flat(full) - flat(make_params())).norm()


@rotated(take_step=DRIVES)
def test_gradients_are_left_untouched(case, take_step, compiles):
    params = make_params()
    optimizer = build(case, params, compile=compiles)
    for step in range(2):
        set_grads(params, step)
        grads = [param.grad for param in params]
        before = [grad.clone() for grad in grads]
        take_step(optimizer)
        assert_same(grads, before)


@rotated(dtype=[torch.float32, torch.bfloat16])
def test_a_rate_of_0_moves_nothing(case, dtype, compiles):
    params = make_params(dtype=dtype)
    rates = {"learning_rate", "muon_adam_lr"} & registry.get(CASES[case][0]).defaults.keys()
    optimizer = build(case, params, compile=compiles, **dict.fromkeys(rates, 0))
    assert_same(run(optimizer, params, 3), make_params(dtype=dtype))


@rotated()
def test_zero_gradients_and_weights_stay_finite(case, compiles):
    params = [torch.nn.Parameter(torch.zeros(shape)) for shape in SHAPES]
    optimizer = build(case, params, compile=compiles)
    for _ in range(3):
        for param in params:
            param.grad = torch.zeros_like(param)
        optimizer.try_step()
    assert not flat(params).any() or optimizer.defaults["stochastic_sign"]  # which tosses a coin


@rotated(duplicate={"deepcopy": copy.deepcopy, "pickle": lambda optimizer: pickle.loads(pickle.dumps(optimizer))})
def test_a_copy_steps_like_the_original(case, duplicate, compiles):
    params = make_params()
    optimizer = build(case, params, compile=compiles)
    run(optimizer, params, 3)
    twin = duplicate(optimizer)
    ordered = [[param for group in each.param_groups for param in group["params"]] for each in (twin, optimizer)]
    start = [param.detach().clone() for param in ordered[0]]
    assert gap(run(twin, ordered[0], 3, start=3), run(optimizer, ordered[1], 3, start=3), start) < tolerance(case) / 100
