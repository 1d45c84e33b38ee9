"""Bad gradients, and `try_step`."""

import pytest
import torch

from cases import ENTRIES, build, tolerance
from stepforge import AdamW, AdamW_adv, ConfigError, Muon_adv, NonFiniteGradientError, SkippedStepWarning, StepError
from stepforge.stages import newton_schulz
from support import (
    DRIVES,
    assert_same,
    cut_into_pieces,
    gap,
    make_params,
    quietly,
    run,
    set_grads,
    snapshot,
    stepped,
)
from variants import both_back_ends, rotated


@rotated(fault={"nan first": (0, torch.nan), "inf later": (3, -torch.inf), "huge later": (3, 1e30)})
def test_a_bad_gradient_is_like_none(case, fault, compiles):
    (when, poison), results = fault, []
    for poisoned in (True, False):
        params = make_params()
        optimizer = build(case, params, compile=compiles)
        for step in range(7):
            set_grads(params, step)
            for index in (1, 3, 7) if step == when else ():
                if poisoned:
                    params[index].grad.view(-1)[5] = poison
                else:
                    params[index].grad = None
            quietly(optimizer.step)
        results.append(params)
        assert len(optimizer.skipped_steps) == 3 * poisoned
    assert gap(*results) < tolerance(case) / 10


@rotated(rows=2, dtype=[torch.float32, torch.bfloat16], in_pieces={"whole": False, "in pieces": True})
def test_a_step_of_only_bad_gradients_changes_nothing(case, dtype, in_pieces, monkeypatch, compiles):
    if in_pieces:
        cut_into_pieces(monkeypatch, 100)
    params = make_params(dtype=dtype)
    optimizer = build(case, params, compile=compiles)
    run(optimizer, params, 3)
    before = snapshot(optimizer, params)
    for param in params:
        param.grad.view(-1)[-1] = torch.nan
    with pytest.warns(SkippedStepWarning):
        optimizer.step()
    assert_same(snapshot(optimizer, params), before)


@both_back_ends
def test_the_warning_names_the_parameter_and_does_not_flood(compiles):
    layer = torch.nn.Linear(2, 2)
    optimizer = AdamW_adv(layer.named_parameters(), compiled_optimizer=compiles)
    layer.bias.grad = torch.full((2,), torch.nan)
    with pytest.warns(SkippedStepWarning, match="parameter 'bias'") as caught:
        for _ in range(100):
            optimizer.step()
    assert len(caught) == 7
    assert optimizer.skipped_steps == {"parameter 'bias' (2,)": 100}


@rotated(ENTRIES, take_step=DRIVES)
def test_the_option_to_raise(case, take_step, compiles):
    params = make_params()
    optimizer = build(case, params, on_nonfinite="raise", compile=compiles)
    run(optimizer, params, 2)
    before = snapshot(optimizer, params)
    optimizer.param_groups[0]["params"][-1].grad.view(-1)[0] = torch.inf
    with pytest.raises(NonFiniteGradientError, match="of group 0"):
        take_step(optimizer)
    assert_same(snapshot(optimizer, params), before)


@rotated(rows=2, steps_before=[0, 3], fault=["gradient", "memory", "overflow"])
def test_a_failed_try_step_changes_nothing_and_a_retry_is_exact(case, steps_before, fault, monkeypatch, compiles):
    params, plain = make_params(dtype=torch.bfloat16), make_params(dtype=torch.bfloat16)
    optimizer = build(case, params, compile=compiles)
    run(optimizer, params, steps_before)
    set_grads(params, steps_before)
    last_weight = params[-1].detach().clone()
    if fault == "gradient":
        params[-1].grad[0] = torch.nan
    elif fault == "overflow":
        params[-1].data[0] = torch.inf
    before, grads = snapshot(optimizer, params), [param.grad.view(torch.int16).clone() for param in params]

    with monkeypatch.context() as patch:
        if fault == "memory":
            real = optimizer._stepper.executor._run

            def runs_out(batch_step, *begun, **options):
                """After the other tensors' work, however few batches they make."""
                results = real(batch_step, *begun, **options)
                if any(param is params[-1] for param in batch_step.batch.params):
                    raise torch.OutOfMemoryError("out of memory")
                return results

            patch.setattr(optimizer._stepper.executor, "_run", runs_out)
        with pytest.raises(
            StepError, match={"gradient": "holds NaN", "memory": "out of memory", "overflow": "would leave"}[fault]
        ):
            optimizer.try_step()
    assert_same(snapshot(optimizer, params), before)
    assert_same([param.grad.view(torch.int16) for param in params], grads)

    params[-1].data.copy_(last_weight)
    run(optimizer, params, 2, start=steps_before, take_step=lambda optimizer: optimizer.try_step())
    assert_same(params, run(build(case, plain, compile=compiles), plain, steps_before + 2))


@both_back_ends
def test_try_step_covers_a_failure_between_muons_passes(monkeypatch, compiles):
    params = make_params()
    optimizer = Muon_adv(params, compiled_optimizer=compiles)
    run(optimizer, params, 2)
    before = snapshot(optimizer, params)
    monkeypatch.setattr(newton_schulz, "orthogonalise", lambda *_, **__: 1 / 0)
    with pytest.raises(StepError, match="ZeroDivisionError"):
        optimizer.try_step()
    assert_same(snapshot(optimizer, params), before)


@both_back_ends
def test_try_step_takes_separate_rates_for_one_step(compiles):
    mixed, split = make_params(), make_params()
    optimizer = Muon_adv(mixed, lr=1.0, compiled_optimizer=compiles)
    run(optimizer, mixed, 3, take_step=lambda optimizer: optimizer.try_step(muon_lr=0.02, adamw_lr=0.003))
    assert_same(
        mixed,
        run(
            Muon_adv(
                [{"params": split[:6], "lr": 0.02}, {"params": split[6:], "lr": 0.003}], compiled_optimizer=compiles
            ),
            split,
            3,
        ),
    )
    assert optimizer.param_groups[0]["lr"] == 1.0
    with pytest.raises(ConfigError, match="muon_lr must be"):
        optimizer.try_step(muon_lr=-1)
    with pytest.raises(ConfigError, match=r"takes no adam_lr\. It takes muon_lr and adamw_lr"):
        optimizer.try_step(adam_lr=0.1)
    with pytest.raises(ConfigError, match=r"AdamW_adv's try_step takes no muon_lr\. Set the groups' lr"):
        AdamW_adv(mixed).try_step(muon_lr=0.1)


@both_back_ends
def test_a_gradient_that_is_finite_and_too_large_also_raises_on_request(compiles):
    (param,) = make_params([(1,)])
    optimizer = AdamW([param], on_nonfinite="raise", compiled_optimizer=compiles)
    stepped(optimizer, param, 9e17)
    with pytest.raises(NonFiniteGradientError):
        stepped(optimizer, param, 2e18)
