"""The 8-bit codings: how closely they follow fp64, what they store, and how state gets into them."""

import pytest
import torch

from needs import eager_and_compiled
from released import SAVED
from stepforge import AdamW, AdamW_adv, SkippedStepWarning, StateError
from stepforge.lab.bench import accuracy
from stepforge.lab.bench.accuracy import OURS, PEER, Job
from stepforge.optimizers import AdEMAMix, Lion
from stepforge.storage import eight_bit, noise
from stepforge.storage.eight_bit import Even, Squares, Tapered
from support import (
    assert_same,
    clones,
    make_params,
    run,
    seeded,
    set_grads,
    snapshot,
    state_bytes,
    stepped,
    through_file,
)

CPU = torch.device("cpu")
INT8 = dict(state_precision="int8_sr")
JOBS = [Job("equal", "none"), Job("equal", "strong"), *(Job(f"{n} decades", "weak") for n in (2, 4, 6))]
# The errors on those jobs, with a quarter to spare.
BOUNDS = {
    "AdamW": [0.019, 0.014, 0.046, 0.076, 0.10],
    "Lion": [0.070, 0.015, 0.055, 0.095, 0.13],
    "AdEMAMix": [0.022, 0.020, 0.047, 0.076, 0.10],
}
rules = pytest.mark.parametrize("cls", [AdamW, Lion, AdEMAMix])


@pytest.fixture(scope="module")
def outcomes():
    return {rule: accuracy.compare(rule, JOBS, 0, 600, CPU) for rule in accuracy.RULES}


@pytest.mark.needs_c_compiler
def test_a_run_stays_near_fp64(outcomes):
    for rule, found in outcomes.items():
        assert (found[OURS].errors < torch.tensor(BOUNDS[rule])).all(), (rule, found[OURS].errors)


@pytest.mark.needs_c_compiler
def test_a_run_strays_less_than_bitsandbytes_in_about_as_many_bytes(outcomes):
    pytest.importorskip(PEER)
    for rule, found in outcomes.items():
        assert (found[OURS].errors < found[PEER].errors).all(), (rule, found)
        assert found[OURS].bytes_a_weight < 1.05 * found[PEER].bytes_a_weight


@pytest.mark.parametrize(("cls", "averages"), [(AdamW, 2), (Lion, 1), (AdEMAMix, 3)])
def test_the_narrowest_blocks_add_under_5_percent_to_one_scale_in_256(cls, averages):
    params = make_params([(80, 1031)])  # a prime, so that blocks are 80 wide
    run(optimizer := cls(params, **INT8), params, 1)
    assert 1.05 < state_bytes(optimizer) / params[0].numel() / averages < 1.05 * (1 + 4 / 256)


@pytest.mark.parametrize(("format", "decades"), [(Even("m"), 1), (Tapered("m"), 1), (Tapered("m"), 6)])
def test_signed_rounding_is_unbiased(format, decades):
    values = torch.logspace(0, -decades, 256).mul(torch.tensor([1, -1]).repeat(128)).view(1, 1, -1)
    steps = torch.arange(4096, dtype=torch.int32).view(-1, 1, 1)
    dither = noise.evenly_spread(torch.zeros_like(steps), steps, 1, 256)
    decoded = format.decode(format.encode(values.expand(4096, 1, -1), dither), torch.float64, copy=True)
    torch.testing.assert_close(decoded.mean(0, keepdim=True), values.double(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("format", [Even("m"), Tapered("m")])
def test_no_dither_moves_a_zero_or_wraps_a_peak_around(format):
    values = torch.tensor([0.0, 127.0, -127.0]).expand(4, 1, 3)
    dither = torch.tensor([0, -1, 2**31 - 1, -(2**31)], dtype=torch.int32).view(4, 1, 1)
    codes = format.encode(values, dither)[format.specs[0].key]
    assert (codes[..., 0] == 0).all()
    assert ((codes[..., 1:].abs() >= 126) & (codes[..., 1:].abs() <= 127)).all()


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7FC00000, -0x400000], ids=hex)
def test_rounding_a_scale_up_keeps_every_nan(bits):
    """The first is what a card's arithmetic gives. A CPU's would change it before it got here."""
    assert eight_bit._up_to_bf16(torch.tensor(bits, dtype=torch.int32).view(torch.float32)).isnan()


def test_a_row_of_squares_keeps_both_ends_exactly():
    values = torch.rand(1, 64, 256, generator=seeded(1)).mul(-12).exp()
    decoded = Squares("v").decode(Squares("v").encode(values, None), torch.float32, copy=True)
    assert_same(decoded.amax(2), values.amax(2))
    torch.testing.assert_close(decoded.amin(2), values.amin(2), rtol=1e-5, atol=0)


@eager_and_compiled
@rules
def test_extreme_blocks_stay_finite_and_weights_without_gradients_stay_put(cls, compiled):
    sizes = torch.tensor([0, 1e-44, 1e-38, 1e-22, 1e-19, 1, 1e15]).view(-1, 1).repeat(1, 256)
    sizes = torch.cat([sizes, torch.logspace(15, -44, 256)[None]])
    sizes[:, ::7] = 0
    param = torch.nn.Parameter(torch.zeros_like(sizes))
    optimizer = cls([param], lr=1.0, weight_decay=0, compiled_optimizer=compiled, **INT8)
    for step in range(20):
        param.grad = sizes * torch.randn(sizes.shape, generator=seeded(step))
        optimizer.step()
    assert all(each.isfinite().all() for each in optimizer.local_state(param).values())
    assert 1 < param.abs().max() < 40
    assert (param[sizes == 0] == 0).all()


@eager_and_compiled
def test_lion_keeps_the_sign_of_a_momentum_that_fades(compiled):
    param = torch.nn.Parameter(torch.zeros(256))
    optimizer = Lion([param], lr=1.0, betas=(0.5, 0.5), compiled_optimizer=compiled, **INT8)
    grads = [torch.tensor([1.0, -1.0, 0.0, 1.0]).repeat(64)] + [torch.tensor([0.0, 0.0, 0.0, 1.0]).repeat(64)] * 59
    assert stepped(optimizer, param, *grads).view(64, 4).unique(dim=0).tolist() == [[-60, 60, 0, -60]]
    assert optimizer.state_dict()["param_groups"][0]["stepforge_format"] == 3


def test_an_idle_weight_does_not_disturb_its_block_if_the_momentum_outlasts_the_root():
    busy, moved = torch.arange(256) > 0, []
    for options in ({}, INT8):
        param = torch.nn.Parameter(torch.zeros(256))
        optimizer = AdamW_adv([param], betas=(0.99, 0.8), use_atan2=True, **options)
        for step in range(150):
            param.grad = torch.randn(256, generator=seeded(step)) * (busy | (step < 10))
            optimizer.step()
        moved.append(param.detach()[busy])
    assert (moved[1] - moved[0]).norm() < 0.1 * moved[0].norm()


def assert_near(found, wanted, bound):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert (found[name] - values).double().norm() <= bound * values.double().norm(), name


def test_betas_that_call_for_another_coding_keep_the_momentum():
    runs = []
    for options in ({}, INT8):
        params = make_params([(32, 32)])
        optimizer = AdamW(params, **options)
        for start, betas in enumerate([(0.9, 0.999), (0.99, 0.9), (0.9, 0.999)]):
            optimizer.param_groups[0]["betas"] = betas
            run(optimizer, params, 3, start=3 * start)
            assert not options or ("exp_avg_level" in optimizer.state[params[0]]) == (start == 1)
        runs.append(optimizer.local_state(params[0]))
    assert_near(runs[1], runs[0], 0.05)


@pytest.mark.parametrize(("saved", "wanted"), [({}, INT8), (INT8, {})])
@rules
def test_state_converts_on_loading(cls, saved, wanted):
    params = make_params([(32, 32)])
    run(optimizer := cls(params, **saved), params, 5)
    resumed = cls(later := clones(params), **wanted)
    resumed.load_state_dict(through_file(optimizer.state_dict()), keep_settings=True)
    assert ("exp_avg" in resumed.state[later[0]]) == (not wanted)
    assert_near(resumed.local_state(later[0]), optimizer.local_state(params[0]), 0.02 if wanted else 0)


def test_the_released_codes_load_with_their_values():
    saved = SAVED["ADAMW_ADV-int8"]
    params, old = clones(saved["weights"]), saved["optimizer"]["state"][0]
    (optimizer := AdamW_adv(params)).load_state_dict(saved["optimizer"])
    assert not {"exp_avg_code", "exp_avg_sq_peak"} & optimizer.state[params[0]].keys()
    first, second = old["exp_avg_code"] / 127, old["exp_avg_sq_code"] / 255
    wanted = {"exp_avg": first * first.abs() * old["exp_avg_peak"], "exp_avg_sq": second**4 * old["exp_avg_sq_peak"]}
    assert_near({name: optimizer.local_state(params[0])[name] for name in wanted}, wanted, 0.02)


def test_a_momentum_without_its_squares_is_refused():
    params = make_params([(32, 32)])
    run(optimizer := AdamW(params, **INT8), params, 2)
    saved = through_file(optimizer.state_dict())
    del saved["state"][0]["exp_avg_sq_span"]
    with pytest.raises(StateError, match="'exp_avg_sq_span' is missing"):
        optimizer.load_state_dict(saved)


@eager_and_compiled
@rules
def test_a_run_resumes_bit_for_bit(cls, compiled):
    params, options = make_params(dtype=torch.bfloat16), dict(lr=1e-2, compiled_optimizer=compiled, **INT8)
    run(optimizer := cls(params, **options), params, 3)
    (resumed := cls(later := clones(params), **options)).load_state_dict(through_file(optimizer.state_dict()))
    assert_same(run(resumed, later, 3, start=3), run(optimizer, params, 3, start=3))
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@eager_and_compiled
@rules
def test_a_bad_gradient_leaves_the_state_untouched(cls, compiled, bad):
    params = make_params([(32, 32)] * 2)
    run(optimizer := cls(params, compiled_optimizer=compiled, **INT8), params, 3)
    before = snapshot(optimizer, params)
    set_grads(params, 3)
    params[0].grad[5, 5] = bad
    with pytest.warns(SkippedStepWarning):
        optimizer.step()
        after = snapshot(optimizer, params)
    assert_same(after["optimizer"]["state"][0], before["optimizer"]["state"][0])
    assert_same(after["weights"][0], before["weights"][0])
    assert after["optimizer"]["state"][1]["step"] == 4
