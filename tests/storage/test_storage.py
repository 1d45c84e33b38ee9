"""Noise, rounding and the factored format, against their definitions."""

import pytest
import torch

from needs import eager_and_compiled
from stepforge import AdamW_adv
from stepforge.storage import noise, rounding
from stepforge.storage.formats import Factored, near_square
from stepforge.storage.weights import Remainder
from support import assert_same, make_params, quietly, run, seeded
from variants import both_back_ends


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


def test_every_dither_together_gives_back_an_fp16_value_of_any_size():
    edges = torch.tensor([0.0, 2**-30, 2**-25, 2**-24, 2**-15, 2**-14 - 2**-30, 2**-14, 2**-14 + 2**-30, 65503.0])
    values = torch.cat([edges, 2 ** (45 * torch.rand(100, generator=seeded(0)) - 30)])
    values = torch.cat([values, -values])[:, None]
    dither = torch.arange(2**13, dtype=torch.int32)
    rounded = rounding.round_stochastically(values.repeat(1, len(dither)), dither, torch.float16)
    assert_same(rounded.half().float(), rounded)
    torch.testing.assert_close(rounded.double().mean(1, keepdim=True), values.double(), rtol=0, atol=2**-38)
    low, high = rounded.half().aminmax(dim=1)
    assert_same(low.nextafter(high), high)


def test_rounding_overflows_fp16_only_where_rounding_to_the_nearest_does():
    values = torch.tensor([65504.0, 65505.0, -65519.0, 65536.0, -1e38, torch.inf, torch.nan])
    values = torch.cat([values, torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)])  # CUDA's NaN
    for dither in torch.tensor([0, 2**13 - 1], dtype=torch.int32):
        rounded = rounding.round_stochastically(values.clone(), dither, torch.float16)
        torch.testing.assert_close(rounded.half(), values.half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_spacing_is_the_gap_to_the_next_value(dtype):
    every = torch.arange(0x7BFF, dtype=torch.int16).view(dtype).float()
    assert_same(rounding.spacing(-every[:-1], dtype), every.diff())


@eager_and_compiled
@pytest.mark.parametrize("master", [False, "24bit"])
def test_fp16_weights_leave_zero_in_steps_below_their_least_value(master, compiled):
    param = torch.nn.Parameter(torch.zeros(2, 4096, dtype=torch.float16))
    optimizer = AdamW_adv([param], lr=2e-8, master_weights=master, compiled_optimizer=compiled)
    for _ in range(40):
        param.grad = torch.tensor([[-1.0], [1.0]]).expand_as(param).half()
        optimizer.step()
    assert param.double().mean(1).tolist() == pytest.approx([8e-7, -8e-7], rel=0.04)
    assert optimizer.compiled_graphs == compiled


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_24_bits_are_the_nearest_weight_and_eight_more(dtype):
    values = torch.randn(1, 1, 9999, generator=seeded(1)) * 2 ** (43 * torch.rand(9999, generator=seeded(2)) - 30)
    format, unit = Remainder("master", dtype), rounding.spacing(values, dtype) / 256
    stored = format.encode(values.clone(), None)
    weight = stored["weight"].to(dtype)
    assert_same(weight.float(), stored["weight"])
    assert ((weight - values).abs() <= 129 * unit).all()
    beside = format.encode_beside(values.clone(), values.to(dtype)) | {"weight": values.to(dtype)}
    for each, units in ((stored | {"weight": weight}, 0.52), (beside, 1.0)):
        each["master_remainder"] = each["master_remainder"].to(torch.int8)
        assert ((format.decode(each, torch.float32, copy=True) - values).abs() <= units * unit).all()


@eager_and_compiled
def test_updates_below_half_a_unit_add_up_only_with_stochastic_rounding(compiled):
    means = []
    for stochastic in (True, False):
        param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
        optimizer = AdamW_adv([param], lr=1e-4, stochastic_rounding=stochastic, compiled_optimizer=compiled)
        for _ in range(200):
            param.grad = torch.ones_like(param)
            quietly(optimizer.step)
        means.append(param.float().mean().item())
    assert means == [pytest.approx(0.98, abs=5e-4), 1.0]


@both_back_ends
def test_equal_tensors_in_a_batch_round_differently_and_the_global_generator_is_unused(compiles):
    params = [torch.nn.Parameter(torch.ones(512, dtype=torch.bfloat16)) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    before = torch.get_rng_state()
    AdamW_adv(params, compiled_optimizer=compiles).step()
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
