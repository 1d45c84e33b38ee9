"""`eval()` and `train()`, for the schedule-free entries and for an EMA on any other."""

import pytest
import torch

import stepforge
from cases import CORE, build
from stepforge import ConfigError, StepError
from support import assert_same, clones, flat, make_params, run, set_grads, snapshot, step_each, through_file
from variants import both_back_ends, mostly_eager

AVERAGED = [(entry.name, {}) for entry in CORE if entry.schedule_free]
AVERAGED += [
    ("ADAMW", dict(ema_decay=0.9)),
    ("ADAMW_8BIT", dict(ema_decay=0.9, kahan_sum=True)),
    ("MUON", dict(ema_decay=0.9, ema_warmup=True)),
    ("SCHEDULE_FREE_ADAMW", dict(master_weights="24bit")),
]
every_average = pytest.mark.parametrize(("case", "settings"), AVERAGED)


def started(case, settings, steps=7):
    params = make_params(dtype=torch.bfloat16)
    optimizer = build(case, params, **settings)
    return optimizer, run(optimizer, params, steps)


@every_average
@both_back_ends
def test_a_trip_through_eval_changes_no_bit_of_the_run(case, settings, compiles):
    settings = dict(settings, compile=compiles)
    optimizer, params = started(case, settings)
    before = snapshot(optimizer, params)
    optimizer.eval()
    shown = clones(params)
    assert not torch.equal(flat(shown), flat(before["weights"]))
    optimizer.eval()
    assert_same(params, shown)
    optimizer.train(), optimizer.train()
    assert_same(snapshot(optimizer, params), before)


@every_average
@pytest.mark.parametrize("weights_first", [False, True])
@both_back_ends
def test_a_checkpoint_from_eval_mode_resumes_bit_for_bit(case, settings, weights_first, compiles):
    settings = dict(settings, compile=compiles)
    optimizer, params = started(case, settings)
    with optimizer.averaged_weights():
        saved = snapshot(optimizer, params)
    resumed = clones(saved["weights"]) if weights_first else make_params(dtype=torch.bfloat16)
    second = build(case, resumed, **settings)
    second.load_state_dict(saved["optimizer"])
    with torch.no_grad():
        torch._foreach_copy_(resumed, saved["weights"])
    second.train()
    assert_same(run(second, resumed, 3, start=7), run(optimizer, params, 3, start=7))


@every_average
@pytest.mark.parametrize("take_step", [lambda optimizer: optimizer.step(), step_each])
def test_a_step_in_eval_mode_raises_and_changes_nothing(case, settings, take_step):
    optimizer, params = started(case, settings)
    optimizer.eval()
    set_grads(params, 0)
    with pytest.raises(StepError, match=r"Call optimizer\.train\(\)"):
        take_step(optimizer)
    optimizer.train()
    assert_same(run(optimizer, params, 2, start=7), started(case, settings, 9)[1])


@mostly_eager("entry", CORE, ids=lambda value: getattr(value, "name", None))
def test_the_ema_is_the_running_mean_of_the_weights_and_does_not_steer_them(entry, compiles):
    warms_up = entry.name != "ADAMW"
    params, plain = make_params(), make_params()
    optimizer, mean = build(entry.name, params, ema_decay=0.6, ema_warmup=warms_up, compile=compiles), flat(params)
    for step in range(1, 16):
        kept = min(0.6, (1 + step) / (10 + step)) if warms_up else 0.6
        mean = kept * mean + (1 - kept) * flat(run(optimizer, params, 1, start=step - 1))
    assert_same(params, run(build(entry.name, plain, compile=compiles), plain, 15))
    optimizer.eval()
    torch.testing.assert_close(flat(params), mean, rtol=0, atol=1e-6)


@both_back_ends
def test_a_slow_ema_of_bf16_weights_keeps_moving(compiles):
    param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    optimizer = stepforge.AdamW([param], lr=0.0, ema_decay=0.999, compiled_optimizer=compiles)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    param.data.fill_(1.5)  # a step of the average is a sixteenth of bf16's spacing
    for _ in range(200):
        optimizer.step()
    optimizer.eval()
    assert param.float().mean().item() == pytest.approx(1.5 - 0.5 * 0.999**200, abs=3e-3)


def test_the_average_of_schedule_free_sgd_is_the_mean_of_its_iterates():
    param = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
    optimizer = stepforge.SGDScheduleFree([param], lr=0.5)
    for step in range(9):
        optimizer.param_groups[0]["momentum"] = 0.9 if step < 4 else 0.5  # which must not move the average
        param.grad = torch.ones_like(param)
        optimizer.step()
    optimizer.eval()
    assert param.tolist() == pytest.approx([-0.5 * 5] * 3)
    assert optimizer.param_groups[0]["train_mode"] is False


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_a_trainer_edits_in_eval_mode_are_kept_and_a_cast_is_no_edit(dtype):
    params = make_params(dtype=dtype)
    optimizer = build("ADAMW", params, ema_decay=0.9)
    expected = clones(run(optimizer, params, 7))
    with optimizer.averaged_weights(), torch.no_grad():
        expected[0].copy_(params[0].mul_(0.993))
        expected[1][2] = params[1][2].zero_()
        params[2].copy_(params[2].half())
        params[3].copy_(params[3].bfloat16())
    assert_same(params, expected)


@pytest.mark.parametrize(
    ("before", "dtype"), [(dict(ema_decay=0.9), torch.bfloat16), (dict(kahan_sum=True), torch.float32)], ids=str
)
def test_the_training_weights_come_back_although_the_state_was_converted(before, dtype):
    optimizer, params = started("SCHEDULE_FREE_ADAMW", before)
    with optimizer.averaged_weights():
        saved = snapshot(optimizer, params)
    resumed = clones([weight.to(dtype) for weight in saved["weights"]])
    second = build("SCHEDULE_FREE_ADAMW", resumed)
    second.load_state_dict(saved["optimizer"], keep_settings=True)
    second.load_state_dict(through_file(second.state_dict()))
    second.train()
    assert torch.equal(flat(resumed), flat(params))


@every_average
@pytest.mark.parametrize("with_weights", [False, True])
def test_a_checkpoint_from_train_mode_loads_in_eval_mode(case, settings, with_weights):
    optimizer, params = started(case, settings)
    saved = snapshot(optimizer, params)
    run(optimizer, params, 3 * with_weights, start=7)
    optimizer.eval()
    if with_weights:
        with torch.no_grad():
            torch._foreach_copy_(params, saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer.train()
    assert_same(snapshot(optimizer, params), saved)


def test_a_fused_back_pass_goes_on_after_a_refused_step():
    def backward(params):
        sum((param.float() - 1).square().sum() for param in params).backward()

    (optimizer, params), (reference, plain) = (started("SCHEDULE_FREE_ADAMW", {}) for _ in range(2))
    optimizer.zero_grad(), reference.zero_grad()
    with stepforge.install_fused_back_pass(optimizer):
        with optimizer.averaged_weights(), pytest.raises(StepError, match="averaged weights"):
            backward(params)
        optimizer.zero_grad()
        backward(params)
    backward(plain), reference.step()
    assert_same(params, plain)


def test_an_optimizer_that_has_not_stepped_needs_no_call_of_train():
    params = make_params()
    optimizer = stepforge.AdamWScheduleFree(params)
    optimizer.eval()
    run(optimizer, params, 1)
    assert through_file(optimizer.state_dict())["param_groups"][0]["train_mode"] is True


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("SGDScheduleFree", dict(momentum=0)), ("AdamWScheduleFree", dict(betas=(0, 0.9)))],
)
def test_a_blend_without_the_average_is_refused(name, arguments):
    with pytest.raises(ConfigError, match="above 0"):
        getattr(stepforge, name)(make_params(), **arguments)


def test_a_group_that_is_added_in_eval_mode_is_in_that_mode_too():
    *params, added = make_params()
    optimizer = stepforge.AdamWScheduleFree(params)
    run(optimizer, params, 2)
    optimizer.eval()
    optimizer.add_param_group({"params": [added]})
    assert [group["train_mode"] for group in optimizer.param_groups] == [False, False]
    optimizer.train()
    assert [group["train_mode"] for group in optimizer.param_groups] == [True, True]
