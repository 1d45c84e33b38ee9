"""Noise, rounding and the factored format, against their definitions."""

import pytest
import torch

from stepforge import AdamW_adv
from stepforge.storage import noise, rounding
from stepforge.storage.formats import Factored, near_square
from support import assert_same, make_params, run, seeded


def bits(step, rows=1, columns=4096, index=0):
    key = torch.tensor([[[noise.parameter_key(0, index)]]], dtype=torch.int32)
    return noise.random_bits(key, torch.as_tensor(step, dtype=torch.int32).view(-1, 1, 1), rows, columns)


DITHERS = pytest.mark.parametrize(
    "dither",
    [lambda bits: rounding.weight_dither(bits, torch.bfloat16), rounding.state_dither],
    ids=["weight", "state"],
)


@DITHERS
def test_dither_is_white_over_elements_steps_and_parameters(dither):
    values, other = (dither(bits(range(1024), columns=1024, index=index))[:, 0] / 65536 - 0.5 for index in (0, 1))
    assert abs(values.mean()) < 1.5e-3
    assert values.var().item() == pytest.approx(1 / 12, rel=0.01)
    # A pattern of any period or low rank would stand out from a random matrix's 2 root(n) sigma.
    assert torch.linalg.matrix_norm(values, 2) < 1.15 * 2 * 32 / 12**0.5
    assert abs((values * other).mean()) < 5e-4
    for dim in (0, 1):
        assert values.sum(dim).var().item() == pytest.approx(1024 / 12, rel=0.2)


def test_normal_draws_are_standard():
    key = torch.zeros(1, 1, 1, dtype=torch.int32)
    draws = noise.normal(key, key, 512, 512)
    assert abs(draws.mean()) < 0.01
    assert (draws.std().item(), draws.pow(4).mean().item()) == pytest.approx((1, 3), rel=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0003, -1.9999, 0.00123, 0.0, 1.0, -0.5])
def test_rounding_picks_a_neighbour_without_bias(value, dtype):
    dither = rounding.weight_dither(bits(0, columns=2**18), dtype)
    rounded = rounding.round_stochastically(torch.full(dither.shape, value), dither, dtype).to(dtype).double()
    spacing = torch.finfo(dtype).eps * abs(value)
    assert len(rounded.unique()) == (1 if value in (0, 1, -0.5) else 2)
    assert (rounded - value).abs().max() <= spacing
    assert abs(rounded.mean() - value) <= spacing / 200


@pytest.mark.parametrize("compiled", [False, True])
def test_updates_below_half_a_unit_add_up_only_with_stochastic_rounding(compiled):
    means = []
    for stochastic in (True, False):
        param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
        optimizer = AdamW_adv([param], lr=1e-4, stochastic_rounding=stochastic, compiled_optimizer=compiled)
        for _ in range(200):
            param.grad = torch.ones_like(param)
            optimizer.step()
        means.append(param.float().mean().item())
    assert means == [pytest.approx(0.98, abs=5e-4), 1.0]


def test_equal_tensors_in_a_batch_round_differently_and_the_global_generator_is_unused():
    params = [torch.nn.Parameter(torch.ones(512, dtype=torch.bfloat16)) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    before = torch.get_rng_state()
    AdamW_adv(params).step()
    assert not torch.equal(*params)
    assert_same(torch.get_rng_state(), before)


@pytest.mark.parametrize("rows", [1, 7, 8, 9, 16, 21])
@pytest.mark.parametrize("scale", [1, 1e-25])
def test_factoring_keeps_signs_and_marginals(rows, scale):
    values = torch.randn(3, rows, 5, generator=seeded(rows)) * scale
    format = Factored("m", signed=True)
    decoded = format.decode(format.encode(values.clone(), None), torch.float32, copy=False)
    assert_same(decoded.sign(), values.sign())
    for dim in (1, 2):
        torch.testing.assert_close(decoded.abs().sum(dim), values.abs().sum(dim), rtol=1e-5, atol=0)


def test_near_square():
    assert [near_square(count) for count in (1, 13, 36, 20480)] == [(1, 1), (13, 1), (6, 6), (160, 128)]


def test_bf16_state_takes_four_bytes_a_weight():
    params = make_params([(64, 64)], torch.bfloat16)
    optimizer = AdamW_adv(params)
    run(optimizer, params, 1)
    assert sum(value.nbytes for value in optimizer.state[params[0]].values()) == 4 * 4096 + 4
