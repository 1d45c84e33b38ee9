"""A step that finds nothing changed does little, and one that finds a change does not begin afresh."""

import gc
import weakref
from unittest.mock import patch

import pytest
import torch

from cases import build, every_entry
from stepforge import AdamW_adv
from stepforge.engine.in_place import InPlaceBatch
from stepforge.engine.untouched import COUNTS_ALIASES
from stepforge.errors import StepError
from stepforge.lab.bench.idle_card import idle_card
from support import DRIVES, assert_same, clones, flat, make_params, run, seeded, set_grads, step_each

pytestmark = pytest.mark.needs_c_compiler

SQUARES = [(24, 24)] * 3
QUIET_STEPS = 4  # enough for the state to be proven untouched

both_drives = pytest.mark.parametrize("take_step", DRIVES.values(), ids=DRIVES)


def spying_on(name):
    return patch.object(InPlaceBatch, name, autospec=True, side_effect=getattr(InPlaceBatch, name))


def started(take_step=AdamW_adv.step, compiled=True):
    params = make_params(SQUARES)
    optimizer = AdamW_adv(params, lr=0.01, compiled_optimizer=compiled)
    run(optimizer, params, 1, take_step=take_step)
    return optimizer, params


@pytest.mark.skipif(not COUNTS_ALIASES, reason="this torch cannot count the tensors on a storage")
@every_entry
@both_drives
def test_state_that_nobody_has_reached_is_not_read_again(case, take_step):
    params = make_params()
    optimizer = build(case, params)
    run(optimizer, params, 2 * QUIET_STEPS, take_step=take_step)
    optimizer.state_dict()  # as for a checkpoint, which is then dropped
    run(optimizer, params, QUIET_STEPS, 2 * QUIET_STEPS, take_step)
    with spying_on("_check_state") as checks:
        run(optimizer, params, 1, 3 * QUIET_STEPS, take_step)
    assert not checks.called


def _by_garbage_collector(optimizer, param):
    address = optimizer.state[param]["exp_avg"].data_ptr()
    return lambda: next(each for each in gc.get_objects() if type(each) is torch.Tensor and _lies_at(each, address))


def _lies_at(tensor, address):
    return tensor.layout is torch.strided and tensor.data_ptr() == address


# What a trainer keeps while the optimizer steps, and how it then gets from there to a tensor of state.
WAYS_IN = {
    "nothing": lambda optimizer, p: lambda: optimizer.state[p]["exp_avg"],
    "nothing, and saves": lambda optimizer, p: lambda: optimizer.state_dict()["state"][1]["exp_avg"],
    "the attributes": lambda optimizer, p: lambda kept=vars(optimizer): kept["state"][p]["exp_avg"],  # noqa: B008
    "the mapping": lambda optimizer, p: lambda kept=optimizer.state: kept[p]["exp_avg"],
    "a parameter's state": lambda optimizer, p: lambda kept=optimizer.state[p]: kept["exp_avg"],
    "the tensor": lambda optimizer, p: lambda kept=optimizer.state[p]["exp_avg"]: kept,
    "a weak reference": lambda optimizer, p: weakref.ref(optimizer.state[p]["exp_avg"]),
}


def _moved_with_the_old_memory_kept(tensor):
    old = tensor.data
    tensor.data = old * 2
    return old


@both_drives
@pytest.mark.parametrize("edit", [_moved_with_the_old_memory_kept, torch.Tensor.t_])
@pytest.mark.parametrize("way_in", WAYS_IN)
def test_an_edit_after_quiet_steps_is_noticed_whatever_the_trainer_has_kept(way_in, edit, take_step):
    runs = []
    for compiled in (False, True):
        optimizer, params = started(take_step, compiled)
        reach = WAYS_IN[way_in](optimizer, params[1])
        run(optimizer, params, QUIET_STEPS, 1, take_step)
        kept = edit(reach())
        del reach  # so that the next step finds no trace of it
        runs.append(flat(run(optimizer, params, 2, 1 + QUIET_STEPS, take_step)))
        del kept
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=1e-6)


@both_drives
def test_state_that_was_found_by_the_garbage_collector_and_moved_is_followed(take_step):
    runs = []
    for compiled in (False, True):
        optimizer, params = started(take_step, compiled)
        reach = _by_garbage_collector(optimizer, params[1])
        run(optimizer, params, QUIET_STEPS, 1, take_step)
        reach().data = reach() * 2
        runs.append(flat(run(optimizer, params, 2, 1 + QUIET_STEPS, take_step)))
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=1e-6)


@both_drives
@pytest.mark.parametrize("keep", [torch.Tensor.untyped_storage, torch.Tensor.detach, lambda tensor: tensor[1:]])
def test_state_that_is_freed_through_an_alias_is_refused(keep, take_step):
    optimizer, params = started(take_step)
    alias = keep(optimizer.state[params[1]]["exp_avg"])
    run(optimizer, params, QUIET_STEPS, 1, take_step)
    (alias.untyped_storage() if torch.is_tensor(alias) else alias).resize_(0)
    del alias
    with pytest.raises(StepError, match=r"exp_avg .* has been freed"):
        run(optimizer, params, 1, 1 + QUIET_STEPS, take_step)


def drop_and_move(params, step):
    for param, (drops, moves) in zip(params, torch.rand(len(params), 2, generator=seeded(step)) < 0.3, strict=True):
        param.grad = None if drops else param.grad
        param.data = param.data.clone() if moves else param.data


@every_entry
def test_dropout_and_swapping_give_what_a_new_plan_for_each_step_gives(case):
    runs = []
    for plans_afresh in (False, True):
        params = make_params(dtype=torch.bfloat16)
        optimizer = build(case, [{"params": params[::2]}, {"params": params[1::2]}])
        for step in range(8):
            set_grads(params, step)
            drop_and_move(params, step)
            if plans_afresh:
                optimizer._stepper.planner._plans.clear()
            optimizer.step()
        runs.append((params, optimizer.state_dict()))
    assert_same(*runs)


def test_dropout_and_swapping_form_no_batch_once_every_tensor_has_stepped():
    params = make_params()
    optimizer = AdamW_adv(params)
    for step, absent in enumerate((params[:4], params[4:])):  # never all at once
        set_grads(params, step)
        for param in absent:
            param.grad = None
        optimizer.step()
    with spying_on("__init__") as formed, spying_on("_make_ready") as examined:
        for step in range(2, 8):
            set_grads(params, step)
            drop_and_move(params, step)
            optimizer.step()
    assert not formed.called
    assert examined.call_count == 0


def _free_and_restore(param, state):
    values = param.detach().clone()
    param.untyped_storage().resize_(0)
    return lambda: setattr(param, "data", values)


# What a trainer does to a parameter while it has no gradient. Each may give what undoes it.
WHILE_ABSENT = {
    "weights freed": _free_and_restore,
    "weights converted": lambda p, state: setattr(p, "data", p.data.double()),
    "weights transposed": lambda p, state: setattr(p, "data", p.data.T),
    "weights emptied": lambda p, state: (lambda old=p.data: setattr(p, "data", old), setattr(p, "data", p.data[:0]))[0],
    "state dropped": lambda p, state: state.pop(p) and None,
    "state converted": lambda p, state: state[p].update(exp_avg=state[p]["exp_avg"].bfloat16()),
    "state moved": lambda p, state: state[p].update(exp_avg=state[p]["exp_avg"] * 2),
}


@pytest.mark.parametrize("edit", WHILE_ABSENT)
def test_a_parameter_without_a_gradient_is_left_alone_and_checked_on_its_return(edit):
    runs = []
    for compiled in (False, True):
        optimizer, params = started(compiled=compiled)
        others, states = [params[0], params[2]], []
        params[1].grad = None
        run(optimizer, others, 1, 1)
        undo = WHILE_ABSENT[edit](params[1], optimizer.state)
        run(optimizer, others, 2, 2)
        states.append({key: (value.dtype, value.shape) for key, value in optimizer.state.get(params[1], {}).items()})
        if undo:
            undo()
        runs.append((flat(run(optimizer, params, 2, 4)), states))
    torch.testing.assert_close(runs[1][0], runs[0][0], rtol=0, atol=1e-6)
    assert runs[1][1] == runs[0][1]


def test_a_weight_that_is_freed_while_absent_is_refused_on_its_return():
    optimizer, params = started()
    grad, params[1].grad = params[1].grad, None
    optimizer.step()
    params[1].untyped_storage().resize_(0)
    optimizer.step()
    params[1].grad = grad
    with pytest.raises(StepError, match="has been freed"):
        optimizer.step()


@pytest.mark.parametrize("is_absent_meanwhile", [False, True])
def test_weights_that_come_to_share_memory_step_one_after_the_other(is_absent_meanwhile):
    optimizer, params = started()
    params[2].data = params[0].data
    if is_absent_meanwhile:
        run(optimizer, params[:2], 1, 1, lambda own: (setattr(params[2], "grad", None), own.step()))
    with spying_on("run") as runs:
        run(optimizer, params, 1, 2)
    assert [list(map(id, call.args[0].due_params)) for call in runs.call_args_list] == [[id(p)] for p in params]


def test_a_hooks_tally_survives_a_step_in_which_its_row_is_not_due():
    params = make_params()
    together = clones(params)
    mixed, reference = build("PRODIGY", params), build("PRODIGY", together)
    run(mixed, params, 2)
    run(mixed, params, 6, 2, lambda optimizer: (optimizer.step_parameter(params[0]), optimizer.step()))
    assert_same(params, run(reference, together, 8))
    assert mixed.param_groups[0]["d"] == reference.param_groups[0]["d"] > mixed.param_groups[0]["d0"]


def test_a_setting_that_is_edited_between_two_hooks_applies_to_the_second():
    optimizer, params = started(step_each)
    set_grads(params, 1)
    before = clones(params)
    optimizer.step_parameter(params[0])
    optimizer.step_parameter(params[1])
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step_parameter(params[2])
    assert list(map(torch.equal, params, before)) == [False, False, True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_norm_for_clipping_does_not_follow_the_gradients_strides(dtype):
    norms = []
    for lay_out in (lambda grad: grad, lambda grad: grad.T.contiguous().T, lambda grad: torch._neg_view(-grad)):
        params = make_params([(130, 70), (3, 5), (0, 2)], dtype)
        optimizer = build("ADAMW", params, clip_grad_norm=0.1)
        set_grads(params, 0)
        params[0].grad = lay_out(params[0].grad)
        optimizer.step()
        norms.append(optimizer.grad_norm.item())
    exact = torch.cat([param.grad.double().flatten() for param in params]).norm().item()
    assert norms[0] == norms[1] == norms[2] == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("on_card", [False, True])
@pytest.mark.parametrize("settings", [{}, dict(clip_grad_norm=0.1)], ids=["plain", "clipped"])
def test_what_a_step_in_inference_mode_has_made_serves_later_steps(settings, on_card):
    params = make_params(SQUARES)
    with idle_card(wanted=on_card):
        optimizer = build("ADAMW", params, **settings)
    run(optimizer, params, 1, take_step=torch.inference_mode()(type(optimizer).step))
    params[0].grad, launches = None, optimizer.compiled_launches
    run(optimizer, params[1:], 1, 1)
    assert optimizer.compiled_launches == 2 * launches > 0


def test_an_empty_parameter_does_not_keep_a_clipped_step_waiting():
    params = make_params([(4, 4), (0, 3), (5,)])
    together = clones(params)
    run(build("ADAMW", params, clip_grad_norm=0.1), params, 3, take_step=step_each)
    assert_same(params, run(build("ADAMW", together, clip_grad_norm=0.1), together, 3))
