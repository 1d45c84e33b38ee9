"""A run that cannot learn is refused at its start, or stopped with the cause."""

import warnings
from contextlib import nullcontext

import pytest
import torch

import stepforge
from cases import build, every_entry
from stepforge import ConfigError, NonFiniteGradientError, OptimizerConfig, StepError, create_optimizer, registry
from stepforge.notices import warn
from support import assert_same, make_params, quietly, run, set_grads, snapshot, step_each

pytestmark = pytest.mark.filterwarnings("ignore::stepforge.SkippedStepWarning")


def steps_until_stopped(optimizer, params, is_bad, take_step=lambda optimizer: optimizer.step(), most=260):
    """The second parameter's gradient is NaN where `is_bad(step)`, and missing where that is None."""
    for step in range(most):
        for param in params:
            param.grad = torch.ones_like(param)
        params[-1].grad = None if is_bad(step) is None else params[-1].grad * (torch.nan if is_bad(step) else 1)
        try:
            take_step(optimizer)
        except NonFiniteGradientError as error:
            assert "100 steps in a row" in str(error) and "(4, 5)" in str(error) and "(4, 4)" not in str(error)
            return step
        optimizer.zero_grad()
    return None


@every_entry
def test_a_hundred_skips_in_a_row_stop_every_entry(case):
    params = make_params([(4, 4), (4, 5)])
    assert steps_until_stopped(quietly(build, case, params, compile=False), params, lambda step: step >= 3) == 103


@pytest.mark.parametrize("take_step", [stepforge.AdamW.step, step_each])
@pytest.mark.parametrize(
    ("is_bad", "stop"),
    [
        (lambda step: True, 100),
        (lambda step: step % 100 != 99, None),
        (lambda step: step != 50, 151),
        (lambda step: step % 2 == 0 or None, 199),  # as under module dropout
    ],
)
def test_only_a_good_step_ends_a_streak(is_bad, stop, take_step):
    params = make_params([(4, 4), (4, 5)])
    assert steps_until_stopped(stepforge.AdamW(params), params, is_bad, take_step) == stop


@pytest.mark.parametrize("settings", [{}, dict(lookahead=True)], ids=str)
@pytest.mark.parametrize(
    ("is_bad", "stop"), [(lambda step: step >= 3, 102), (lambda step: step % 100 != 99, None)], ids=["all", "most"]
)
def test_steps_that_a_gradient_scaler_withholds_count_too(is_bad, stop, settings):
    params = make_params([(4, 4), (4, 5)])
    optimizer, scaler = create_optimizer(params, OptimizerConfig("ADAMW", **settings)), torch.amp.GradScaler("cpu")
    with pytest.raises(NonFiniteGradientError, match=r"100 steps in a row.*\(4, 5\)") if stop else nullcontext():
        for step in range(stop + 1 if stop else 130):
            optimizer.zero_grad()  # some trainers clear them twice
            scaler.scale(params[0].sum() + params[1].sum() * (torch.nan if is_bad(step) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert step == (stop or 129) and all(param.grad is None for param in params)


def test_good_gradients_may_go_unused_for_long():
    optimizer = stepforge.AdamW(params := make_params([(4, 4)]))
    for step in range(400):
        params[0].grad = torch.full((4, 4), torch.nan if step % 5 else 1.0)
        optimizer.zero_grad()
    assert not optimizer.skipped_steps and params[0].grad is None


def test_a_streak_follows_its_parameter_and_the_stop_changes_nothing():
    params = make_params([(4, 4), (4, 5)])
    optimizer = stepforge.AdamW(params)
    assert steps_until_stopped(optimizer, params, lambda step: True, most=60) is None
    optimizer.param_groups[0]["params"] = [*make_params([(3,)]), *reversed(params)]
    assert steps_until_stopped(optimizer, params, lambda step: True, most=40) is None
    before = snapshot(optimizer, params)  # it can still be saved
    assert steps_until_stopped(optimizer, params, lambda step: False) == 0
    assert_same(snapshot(optimizer, params), before)
    assert list(optimizer.skipped_steps.values()) == [100]
    assert steps_until_stopped(optimizer, params, lambda step: False, most=5) is None


def test_a_load_ends_a_streak():
    params = make_params([(4, 4), (4, 5)])
    optimizer = stepforge.AdamW(params)
    steps_until_stopped(optimizer, params, lambda step: True, most=60)
    optimizer.load_state_dict(optimizer.state_dict())
    assert steps_until_stopped(optimizer, params, lambda step: True) == 100


NEAR_ONE = [entry for entry in registry.entries() if entry.learning_rate_free or entry.name == "ADADELTA"]


@pytest.mark.parametrize("entry", NEAR_ONE, ids=lambda entry: entry.name)
@pytest.mark.parametrize(("base", "own"), [(1e-4, {}), (1.0, {"lr": 1e-4})])
def test_a_rate_that_suits_adamw_is_refused_where_it_should_be_1(entry, base, own):
    first, second = make_params([(4, 4)] * 2)
    with pytest.raises(ConfigError, match=r"at a learning rate of 0\.0001\. Set every learning rate .* to 1"):
        stepforge.Optimizer([{"params": [first], "lr": 1.0}, {"params": [second], **own}], base, optimizer=entry.name)


@pytest.mark.parametrize(
    ("base", "rates", "settings"), [(2e-6, (1.0, 0.5), {}), (1.0, (1.0, 0.0), {}), (1.0, (1.0, 1e-3), dict(d_coef=100))]
)
def test_rates_at_which_prodigy_learns_pass_without_a_warning(base, rates, settings):
    groups = [{"params": [param], "lr": rate} for param, rate in zip(make_params([(4, 4)] * 2), rates, strict=True)]
    optimizer = stepforge.Optimizer(groups, base, "lora-prodigy", **settings)
    assert tuple(group["lr"] for group in optimizer.param_groups) == rates


@pytest.mark.parametrize(
    ("name", "dtype", "cause"), [("RADAM", torch.float16, "turn into NaN"), ("NADAM", torch.bfloat16, "hardly learn")]
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_library_that_cannot_train_these_weights_is_refused_unless_its_run_has_begun(name, dtype, cause, is_resumed):
    config, params = OptimizerConfig(name, learning_rate=1e-5), make_params(dtype=dtype)
    optimizer = create_optimizer(params, config)
    if is_resumed:
        run(earlier := create_optimizer(wide := make_params(), config), wide, 1)
        optimizer.load_state_dict(earlier.state_dict())
    set_grads(params, 0)
    with nullcontext() if is_resumed else pytest.raises(StepError, match=f"{cause}.*core entry"):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            optimizer.step()
        assert any(cause in str(each.message) for each in said)


@pytest.mark.parametrize("prints", [False, True])
def test_a_warning_shows_once_in_each_run(prints, monkeypatch, capsys):
    def train(parts):
        params = make_params([(4, 4)] * parts)
        optimizers = [create_optimizer([param], OptimizerConfig("ADAMW_ADV", alpha=2)) for param in params]
        for _ in range(3):
            warn("Again.")
            set_grads(params, 0)
            for optimizer in optimizers:
                optimizer.step()

    run(stepforge.AdamW(params := make_params()), params, 1)
    monkeypatch.setattr("stepforge.notices._prints_directly", prints)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default")
        for parts in (1, 3):
            train(parts)
    text = capsys.readouterr().err + " ".join(str(each.message) for each in said)
    assert (text.count("alpha has no effect"), text.count("Again.")) == (2, 2)
