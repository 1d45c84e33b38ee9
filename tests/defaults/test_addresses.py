"""Nothing reads or writes memory that a trainer has freed or replaced. A failure here may end the process."""

import sys

import pytest
import torch

import stepforge
from cases import build
from stepforge import StepforgeError
from support import assert_same, clones, make_params, run, set_grads, step_each, through_file

SHAPES = [(300, 300)] * 2


def step(optimizer):
    optimizer.step()


def back_from_eval(optimizer):
    optimizer.train()


def load(optimizer):
    optimizer.load_state_dict(optimizer.saved)


def local_state(optimizer):
    optimizer.local_state(optimizer.param_groups[0]["params"][1])


AVERAGES = dict(ema_decay=0.9, master_weights=True)
STEPS = [
    *((settings, step) for settings in (AVERAGES, {**AVERAGES, "compile": False}, dict(diagnostics=True))),
    *(({name: True}, step) for name in ("lookahead", "trac", "orthograd")),
    *((settings, step_each) for settings in (AVERAGES, dict(clip_grad_norm=1.0), dict(lookahead=True))),
    (AVERAGES, lambda optimizer: optimizer.try_step()),
]
OTHERS = [(AVERAGES, action) for action in (lambda optimizer: optimizer.eval(), back_from_eval, local_state)]
TABLE = [
    *(
        (*row, key, steps)
        for row in STEPS
        for key, steps in (("weight", 0), ("weight", 1), ("exp_avg", 1), ("grad", 1))
    ),
    *((*row, key, 1) for row in OTHERS for key in ("weight", "weight_average")),
    (AVERAGES, load, "weight", 1),
    (AVERAGES, lambda optimizer: optimizer.move_state("meta"), "exp_avg", 1),
]


@pytest.mark.parametrize(("settings", "action", "key", "steps"), TABLE)
def test_freed_memory_is_refused_on_every_path(settings, action, key, steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    params = make_params(SHAPES, torch.bfloat16)
    run(optimizer := build("ADAMW", params, **settings), params, steps)
    optimizer.saved = through_file(optimizer.state_dict())
    if action is back_from_eval:
        optimizer.eval()
    set_grads(params, 1)
    {"weight": params[1], "grad": params[1].grad, **optimizer.state[params[1]]}[key].untyped_storage().resize_(0)
    with pytest.raises(StepforgeError, match="has been freed"):
        action(optimizer)


@pytest.mark.parametrize("take_step", [step, step_each])
@pytest.mark.parametrize("compiled", [False, "auto"])
@pytest.mark.parametrize("key", ["weight", "exp_avg"])
def test_memory_that_was_cut_short_is_refused(key, compiled, take_step):
    params = make_params(SHAPES)
    run(optimizer := stepforge.AdamW(params, compiled_optimizer=compiled), params, 1, take_step=take_step)
    set_grads(params, 1)
    {"weight": params[1], **optimizer.state[params[1]]}[key].untyped_storage().resize_(64)
    with pytest.raises(StepforgeError, match="has been freed"):
        take_step(optimizer)


@pytest.mark.parametrize("take_step", [step, step_each, stepforge.AdamW.try_step])
@pytest.mark.parametrize("records", [False, True])
def test_a_step_writes_to_the_state_that_a_second_plan_has_put_in_place(take_step, records, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    params = make_params(SHAPES)
    plain = clones(params)
    run(reference := stepforge.AdamW(plain), plain, 3)
    optimizer = stepforge.AdamW(params, diagnostics=records, diagnostics_every=3, diagnostics_dir=str(tmp_path))
    states = optimizer.state
    run(optimizer, params, 1, take_step=take_step)
    for state in states.values():
        state.update({key: value.clone() for key, value in state.items()})
    run(optimizer, params, 1, 1, take_step if take_step is step_each else step)
    with torch.inference_mode():  # a move there and back, to the same addresses
        for state in states.values():
            state.update({key: torch.from_numpy(value.numpy()) for key, value in state.items()})
    run(optimizer, params, 1, 2, take_step)
    assert_same([params, [states[p] for p in params]], [plain, [reference.state[p] for p in plain]])
