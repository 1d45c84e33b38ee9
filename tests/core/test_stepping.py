"""However a step is driven or cut up, each gradient is applied once and with the same result."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from cases import ENTRIES, UNCLIPPED, build, pair_for, tolerance
from stepforge import AdamW, AdamW_adv, ConfigError, Prodigy_adv, StateError, StepError, install_fused_back_pass
from support import (
    assert_same,
    clones,
    cut_into_pieces,
    flat,
    gap,
    gradient,
    make_params,
    run,
    set_grads,
    state_bytes,
    step_each,
    stepped,
    tag_pairs,
)
from variants import both_back_ends, rotated


def keeping_gradients(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            optimizer.step_parameter(param, group)


def then(*actions):
    return lambda optimizer: [action(optimizer) for action in actions]


def step(optimizer):
    optimizer.step()


def half_alone(optimizer):
    for param in optimizer.param_groups[0]["params"][::2]:
        optimizer.step_parameter(param)


DRIVERS = {
    "hooks alone": step_each,
    "hooks, zero_grad": then(step_each, lambda optimizer: optimizer.zero_grad()),
    "hooks, step": then(step_each, step),
    "hooks that keep gradients, step": then(keeping_gradients, step),
    "some hooks, step": then(half_alone, step),
    "try_step": lambda optimizer: optimizer.try_step(),
}


@rotated(rows=3, driver=list(DRIVERS))
def test_every_driver_agrees_with_step(case, driver, compiles):
    driven, plain = make_params(), make_params()
    # It never gets a gradient, so a step cannot be closed by counting.
    idle = make_params([(3, 3)]) if case in UNCLIPPED or driver != "hooks alone" else []
    run(build(case, driven + idle, compile=compiles), driven, 7, take_step=DRIVERS[driver])
    assert gap(driven, run(build(case, plain + idle, compile=compiles), plain, 7)) < tolerance(case) / 10


@rotated(dtype=[torch.float32, torch.bfloat16])
def test_pieces_agree_with_the_whole(case, dtype, monkeypatch, compiles):
    def trained():
        params = make_params(dtype=dtype)
        params[4].data = params[4].data.contiguous(memory_format=torch.channels_last)
        return run(build(case, params, compile=compiles), params, 6)

    whole = trained()
    cut_into_pieces(monkeypatch, 100)
    assert gap(trained(), whole) < (tolerance(case) if dtype is torch.float32 else 0.03)


@pytest.mark.parametrize("case", UNCLIPPED)
def test_eager_operations_follow_the_batches_and_not_the_tensors(case):
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.calls += 1
            return operation(*args, **kwargs or {})

    counts = []
    for tensors in (5, 50):
        params = make_params([(16, 8), *pair_for(case)] * tensors, torch.bfloat16)
        for start in range(0, len(params), 3) if pair_for(case) else ():
            tag_pairs(params[start : start + 3])
        optimizer = build(case, params, compile=False)
        run(optimizer, params, 2)
        with Counting() as counting:
            optimizer.step()
        counts.append(counting.calls)
    assert counts[0] == counts[1] > 0


def backward(params, step, share=1.0, skip=()):
    terms = [(p * gradient(p, i, step)).sum() for i, p in enumerate(params) if i not in skip]
    (sum(terms) * share).backward()


@rotated(ENTRIES, accumulation=[1, 3])
def test_fused_back_pass_frees_gradients_and_agrees(case, accumulation, compiles):
    fused, plain = make_params(), make_params()
    optimizers = build(case, fused, compile=compiles), build(case, plain, compile=compiles)
    with install_fused_back_pass(optimizers[0], accumulation):
        for number in range(5 * accumulation):
            for params in (fused, plain):
                backward(params, number, 1 / accumulation, skip={number % 8, (number * 3) % 8})
            if (number + 1) % accumulation == 0:
                assert all(param.grad is None for param in fused)
                optimizers[1].step()
                optimizers[1].zero_grad()
    assert gap(fused, plain) < tolerance(case)
    before = flat(fused)
    backward(fused, 0)
    assert torch.equal(flat(fused), before)
    assert all(param.grad is not None for param in fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_fused_back_pass_through_gradient_checkpointing(reentrant):
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        layers = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))
        optimizer = Prodigy_adv(layers.parameters(), d0=1e-2, kourkoutas_beta=True)
        if fused:
            install_fused_back_pass(optimizer, 2)
        for number in range(8):
            values = torch.randn(4, 6, requires_grad=True)
            for layer in layers:
                values = checkpoint(layer, values, use_reentrant=reentrant)
            values.square().mean().backward()
            if number % 2 and not fused:
                optimizer.step()
                optimizer.zero_grad()
        results.append((flat(layers.parameters()), optimizer.param_groups[0]["k"]))
    torch.testing.assert_close(*results)


def test_fused_back_pass_flushes_a_remainder_and_takes_new_groups():
    first, second = make_params([(4, 4), (5,)])
    optimizer = AdamW_adv([first])
    hooks = install_fused_back_pass(optimizer, 4)
    optimizer.add_param_group({"params": [second]})
    backward([first, second], 0)
    assert not optimizer.state
    hooks.flush()
    assert [int(optimizer.state[param]["step"]) for param in (first, second)] == [1, 1]


def test_fused_back_pass_refuses_what_it_cannot_do():
    params = make_params()
    with pytest.raises(ConfigError, match="SGD cannot"):
        install_fused_back_pass(torch.optim.SGD(params))
    optimizer = AdamW_adv(params)
    with pytest.raises(ConfigError, match="accumulation_steps"):
        install_fused_back_pass(optimizer, 0)
    with install_fused_back_pass(optimizer), pytest.raises(ConfigError, match="already"):
        install_fused_back_pass(optimizer)


def test_a_weight_shared_by_reentrant_checkpoints_is_not_stepped_twice():
    layer = torch.nn.Linear(4, 4)
    install_fused_back_pass(AdamW_adv(layer.parameters()))
    values = torch.ones(1, 4, requires_grad=True)
    for _ in range(2):
        values = checkpoint(layer, values, use_reentrant=True)
    with pytest.raises(StepError, match="use_reentrant=False"):
        values.sum().backward()


SCHEDULERS = [
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=12),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
]


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("tensor_rate", [False, True])
@pytest.mark.parametrize("driver", [step, step_each])
@pytest.mark.parametrize("schedule", SCHEDULERS)
@both_back_ends
def test_schedulers_act_as_on_torchs_adamw(schedule, driver, tensor_rate, compiles):
    results = []
    for cls, drive in ((partial(AdamW_adv, compiled_optimizer=compiles), driver), (torch.optim.AdamW, step)):
        params = make_params()
        optimizer = cls(params, lr=torch.tensor(0.01) if tensor_rate else 0.01, weight_decay=0.1)
        scheduler = schedule(optimizer)
        results.append(
            run(optimizer, params, 10, take_step=then(drive, lambda _, scheduler=scheduler: scheduler.step()))
        )
    assert gap(*results) < 1e-5


def test_hooks_that_hold_the_first_group_dicts_see_rates_set_after_a_load():
    params = make_params()
    optimizer = AdamW_adv(params)
    held = optimizer.param_groups[0]
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 0.0
    set_grads(params, 0)
    optimizer.step_parameter(params[0], held, 0)
    assert_same(params, make_params())


def test_grad_scaler_unscales_and_skips():
    scaled, plain = make_params(), make_params()
    optimizer, scaler = AdamW_adv(scaled, eps=0.1), torch.amp.GradScaler("cpu", init_scale=1024)
    for number in (0, None, 1):
        loss = sum((p * gradient(p, i, number or 0)).sum() for i, p in enumerate(scaled))
        scaler.scale(loss * (torch.inf if number is None else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 512
    assert_same(scaled, run(AdamW_adv(plain, eps=0.1), plain, 2))


@both_back_ends
def test_parameters_that_gain_and_lose_gradients_follow_torch_and_hold_no_spare_memory(compiles):
    results = []
    for cls in (torch.optim.AdamW, partial(AdamW_adv, compiled_optimizer=compiles)):
        params = make_params([(8, 8)] * 6)
        optimizer = cls(params, weight_decay=0.1)
        for number in range(12):
            set_grads(params, number)
            for index, param in enumerate(params):
                if index == 5 or (number + 1) % (index + 2) == 0 or number < index:
                    param.grad = None
            optimizer.step()
        results.append(params)
    assert gap(results[1], results[0]) < 1e-5
    assert state_bytes(optimizer) == 5 * (2 * 256 + 4)


@both_back_ends
def test_a_tied_weight_steps_once(compiles):
    tied, plain = make_params([(4, 4)]), make_params([(4, 4)])
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = AdamW_adv(tied * 2, compiled_optimizer=compiles)
    assert_same(run(optimizer, tied, 3), run(AdamW_adv(plain, compiled_optimizer=compiles), plain, 3))


@both_back_ends
def test_parameters_that_share_memory_both_count(compiles):
    results = []
    for cls in (partial(AdamW_adv, compiled_optimizer=compiles), torch.optim.AdamW):
        params = make_params([(4, 4), (4, 4)])
        params[1].data = params[0].data
        results.append(run(cls(params, weight_decay=0), params, 3))
    torch.testing.assert_close(flat(results[0]), flat(results[1]), rtol=1e-5, atol=1e-7)


@rotated(ENTRIES)
def test_repointed_weights_and_replaced_state_are_followed(case, compiles):
    def meddle(optimizer):
        optimizer.step()
        for number, (param, state) in enumerate(optimizer.state.items()):
            old, param.data = param.data, param.data.clone()
            old.fill_(torch.nan)
            for key, value in state.items():
                if number % 2:
                    state[key] = value.clone()
                else:
                    value.data = value.data.clone()

    moved, plain = make_params(), make_params()
    assert_same(
        run(build(case, moved, compile=compiles), moved, 4, take_step=meddle),
        run(build(case, plain, compile=compiles), plain, 4),
    )


@rotated(ENTRIES)
def test_a_state_dict_that_holds_a_trainers_own_keys(case, compiles):
    filled, plain = make_params(), make_params()
    optimizer = build(case, filled, compile=compiles)
    for param in filled:
        optimizer.state[param]["note"] = "the trainer's"
    assert_same(run(optimizer, filled, 3), run(build(case, plain, compile=compiles), plain, 3))
    assert optimizer.state[filled[0]]["note"] == "the trainer's"


@both_back_ends
def test_state_that_someone_filled_in_is_used_or_refused(compiles):
    ours, theirs = make_params([(4, 4)] * 2), make_params([(4, 4)] * 2)
    optimizers = AdamW_adv(ours, compiled_optimizer=compiles), torch.optim.AdamW(theirs, weight_decay=0)
    for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
        optimizer.state[params[0]].update(step=torch.tensor(7.0), exp_avg=torch.ones(4, 4), exp_avg_sq=torch.ones(4, 4))
        run(optimizer, params, 2)
    assert gap(ours, theirs) < 1e-4
    optimizers[0].state[ours[1]]["exp_avg"] = torch.ones(3)
    before = flat(ours)
    with pytest.raises(StateError, match=r"parameter 1 of group 0.*exp_avg"):
        optimizers[0].step()
    assert torch.equal(flat(ours), before)


@both_back_ends
def test_a_change_of_dtype_mid_run_converts_the_state(compiles):
    params, plain = make_params(), make_params()
    optimizer = AdamW_adv(params, lr=0.01, compiled_optimizer=compiles)
    run(optimizer, params, 4)
    optimizer.zero_grad()
    for param in params:
        param.data = param.data.bfloat16()
    assert (
        gap(run(optimizer, params, 4, start=4), run(AdamW_adv(plain, lr=0.01, compiled_optimizer=compiles), plain, 8))
        < 0.03
    )
    assert optimizer.state[params[0]]["exp_avg"].dtype == torch.bfloat16


@both_back_ends
def test_fp32_gradients_on_bf16_weights_keep_their_precision(compiles):
    (param,) = make_params([(8, 8)], torch.bfloat16)
    param.grad = torch.zeros_like(param)
    param.grad.data = torch.full((8, 8), 1.001)  # which works on a torch without grad_dtype too
    optimizer = AdamW_adv([param], betas=(0.0, 0.0), nnmf_factor=True, compiled_optimizer=compiles)
    optimizer.step()
    assert optimizer.state[param]["exp_avg_sq_row"][0].item() == pytest.approx(8 * 1.001**2)


@pytest.mark.parametrize("driver", [step, step_each])
@pytest.mark.parametrize("kind", ["sparse", "complex"])
@both_back_ends
def test_sparse_and_complex_gradients_are_refused_before_anything_moves(kind, driver, compiles):
    params = make_params()
    odd = torch.nn.Parameter(torch.ones(3, 3, dtype=torch.complex64 if kind == "complex" else torch.float32))
    odd.grad = torch.eye(3).to_sparse() if kind == "sparse" else torch.ones_like(odd)
    with pytest.raises(StepError, match=f"parameter 8 of group 0.*{kind}"):
        run(AdamW_adv([*params, odd], compiled_optimizer=compiles), params, 1, take_step=driver)
    assert_same(params, make_params())


def test_closure_hooks_and_bad_edits():
    params, calls = make_params(), []
    optimizer = AdamW_adv(params)
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    assert optimizer.step(lambda: backward(params, 0) or 1.5) == 1.5
    optimizer.try_step()
    assert calls == ["post", "post"]
    optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.raises(ConfigError, match="lr must be"):
        optimizer.step()
    with pytest.raises(ConfigError, match="beta1 must be"):
        optimizer.add_param_group({"params": make_params([(2,)]), "betas": (7, 0.9)})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("case", ["MUON_ADV-sketched", "ADAMUON_ADV-spectral"])
@both_back_ends
def test_the_trainers_autocast_and_default_dtype_do_not_reach_the_step(case, compiles):
    def under_other_defaults(optimizer):
        torch.set_default_dtype(torch.float64)
        try:
            with torch.autocast("cpu", torch.float16):
                optimizer.step()
        finally:
            torch.set_default_dtype(torch.float32)

    cast, plain = make_params(), make_params()
    assert_same(
        run(build(case, cast, compile=compiles), cast, 3, take_step=under_other_defaults),
        run(build(case, plain, compile=compiles), plain, 3),
    )


@both_back_ends
def test_a_gradient_that_is_written_in_place_after_a_hook_is_a_new_one(compiles):
    params, plain = make_params([(4, 4)]), make_params([(4, 4)])
    optimizer = AdamW(params, compiled_optimizer=compiles)
    params[0].grad = torch.ones(4, 4)
    optimizer.step_parameter(params[0])
    params[0].grad.fill_(2.0)
    optimizer.step()
    torch.testing.assert_close(params[0].detach(), stepped(torch.optim.AdamW(plain), plain[0], 1.0, 2.0))


@both_back_ends
def test_averages_that_a_trainer_has_deleted_are_corrected_as_new_ones(compiles):
    params = make_params([(4, 4)])
    optimizer = AdamW(params, compiled_optimizer=compiles)
    fresh = clones(run(optimizer, params, 20))
    del optimizer.state[params[0]]["exp_avg"], optimizer.state[params[0]]["exp_avg_sq"]
    assert_same(run(optimizer, params, 1, start=20), run(AdamW(fresh, compiled_optimizer=compiles), fresh, 1, start=20))
