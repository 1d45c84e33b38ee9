"""The wrappers, under what a trainer does round them: edits, interruptions, hooks, its own keys and resumes."""

import copy
import pickle

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from cases import build
from stepforge import NonFiniteGradientError, StateError
from stepforge.wrappers import TRAC, Lookahead, OrthoGrad, innermost
from support import assert_same, clones, flat, gap, make_params, quietly, run, set_grads, snapshot, through_file

SMALL = ((6, 4), (6, 4), (5,))
ALL = dict(trac=True, orthograd=True, lookahead=True)
every_wrapper = pytest.mark.parametrize("wrap", [TRAC, OrthoGrad, Lookahead])
every_precision = pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float64, {}),
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, dict(master_weights="fp32")),
        (torch.bfloat16, dict(master_weights="24bit")),
    ],
    ids=str,
)


def stacked(optimizer):
    return Lookahead(OrthoGrad(TRAC(optimizer)))


def step_with_first_still(optimizer, params, steps, start):
    """The first parameter's gradient is zero, so under SGD only a wrapper can move it."""
    for step in range(start, start + steps):
        set_grads(params, step)
        params[0].grad.zero_()
        optimizer.step()


# Edits to the weights


@every_precision
@pytest.mark.parametrize("when", [2, 50])
def test_trac_keeps_an_edit_as_it_is(dtype, settings, when):
    params = make_params(SMALL, dtype)
    optimizer = build("ADAMW", params, trac=True, weight_decay=0, **settings)
    step_with_first_still(optimizer, params, when, 0)
    edited = params[0].data.add_(0.01).clone()
    step_with_first_still(optimizer, params, 55 - when, when)
    assert optimizer.scale > 1e-3
    assert_same(params[0].detach(), edited)


def test_lookahead_round_trac_keeps_its_share_of_an_edit():
    params = make_params(SMALL)
    optimizer, first = Lookahead(TRAC(torch.optim.SGD(params, lr=0.1)), alpha=0.25), params[0].detach().clone()
    step_with_first_still(optimizer, params, 3, 0)
    params[0].data.add_(0.01)
    step_with_first_still(optimizer, params, 70, 3)
    assert optimizer.optimizer.scale > 0.1
    torch.testing.assert_close(params[0].detach(), first + 0.0025)


@every_precision
def test_swapping_an_average_in_and_out_changes_nothing(dtype, settings):
    def swap_then_step(optimizer):
        for param in optimizer.param_groups[0]["params"]:
            trained = param.detach().clone()
            param.data.mul_(0.5)
            param.data = trained
        optimizer.step()

    plain, params = make_params(SMALL, dtype), make_params(SMALL, dtype)
    run(build("ADAMW", plain, **ALL, **settings), plain, 12)
    assert_same(run(build("ADAMW", params, **ALL, **settings), params, 12, take_step=swap_then_step), plain)


def test_rows_that_are_restored_after_each_step_have_no_say_in_tracs_scale():
    """As in textual inversion. The same run with those rows' gradients at zero is the reference."""
    results = []
    for restores in (True, False):
        (param,) = params = make_params(SMALL[:1], torch.float64)
        optimizer, rows = TRAC(torch.optim.SGD(params, lr=0.1)), param.detach()[:4].clone()
        for step in range(60):
            set_grads(params, step)
            param.grad[:4] *= restores
            optimizer.step()
            param.data[:4] = rows
        results.append(params)
    assert gap(*results) < 1e-6


def test_trac_learns_under_a_trainer_that_renormalises_every_step():
    (param,) = params = make_params(SMALL[:1])
    optimizer, target = TRAC(torch.optim.SGD(params, lr=0.05)), torch.eye(4)[[0, 1, 2, 3, 0, 1]]
    for _ in range(150):
        param.data = torch.nn.functional.normalize(param.data)
        param.grad = param.detach() - target
        optimizer.step()
    assert (param - target).abs().max() < 0.05


@pytest.mark.parametrize("absence", ["sits out", "added late"])
def test_a_parameter_that_comes_back_as_tracs_scale_collapses_does_not_jump(absence):
    first, second = params = make_params(SMALL[:2], torch.float64)
    optimizer = TRAC(torch.optim.SGD(params if absence == "sits out" else [first], lr=0.1))
    run(optimizer, params, 50)
    if absence == "added late":
        optimizer.add_param_group({"params": [second]})
    second.grad, left = None, second.detach().clone()
    optimizer.gains, optimizer.variances = [-1.0] * 6, [1.0] * 6  # as after a bad stretch
    run(optimizer, [first], 1, start=50)
    assert optimizer.scale < 1e-7
    for step in range(51, 150):
        set_grads(params, step)
        second.grad.zero_()
        optimizer.step()
    assert optimizer.scale > 1e-3
    assert (second - left).abs().max() < 1e-4


def test_a_huge_finite_gradient_has_no_say_in_tracs_scale():
    results = []
    for value in (1e19, torch.nan):
        params = make_params(SMALL)
        optimizer = build("ADAMW", params, trac=True)
        run(optimizer, params, 40)
        set_grads(params, 40)
        params[0].grad[0, 0] = value
        quietly(optimizer.step)
        results.append(run(optimizer, params, 3, start=41))
    assert_same(*results)


@pytest.mark.parametrize("wrap", [TRAC, Lookahead])
def test_a_resized_parameter_starts_afresh(wrap):
    (param,) = params = make_params([(1, 4)])
    optimizer = wrap(torch.optim.SGD(params, lr=0.1))
    run(optimizer, params, 3)
    param.data, param.grad = torch.ones(3, 4), None
    optimizer.load_state_dict(optimizer.state_dict())
    step_with_first_still(optimizer, params, 6, 3)
    assert_same(param.detach(), torch.ones(3, 4))


def test_lookaheads_slow_weights_follow_a_change_of_dtype():
    (param,) = params = make_params(SMALL[:1], torch.bfloat16)
    optimizer = Lookahead(torch.optim.SGD(params, lr=0.1), k=2)
    run(optimizer, params, 2)
    param.data, param.grad = param.data.float(), None
    pulled = run(optimizer, params, 2, start=2)[0].detach().clone()
    step_with_first_still(optimizer, params, 2, 4)
    assert_same(param.detach(), pulled)


# Interruptions


@every_precision
def test_ctrl_c_after_the_inner_step_leaves_the_weights_and_the_run_as_they_were(dtype, settings):
    def interrupt(*_):
        raise KeyboardInterrupt

    params = make_params(SMALL, dtype)
    optimizer = build("ADAMW", params, trac=True, lookahead=True, **settings)
    before = flat(run(optimizer, params, 3))
    with innermost(optimizer).register_step_post_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run(optimizer, params, 1, start=3)
    assert_same(flat(params), before)
    assert (flat(run(optimizer, params, 3, start=3)) - before).abs().max() < 1e-5  # the scale is still tiny


@pytest.mark.parametrize("name", ["trac", "lookahead"])
def test_weights_that_are_loaded_after_a_refused_first_step_are_the_start(name):
    plain, params = make_params(SMALL), make_params(SMALL)
    optimizer = build("ADAMW", params, on_nonfinite="raise", **{name: True})
    for param in params:
        param.data.add_(1)
        param.grad = torch.full_like(param, torch.nan)
    with pytest.raises(NonFiniteGradientError):
        optimizer.step()
    for param, loaded in zip(params, plain, strict=True):
        param.data.copy_(loaded)
    assert_same(run(optimizer, params, 12), run(build("ADAMW", plain, **{name: True}), plain, 12))


# Hooks


def hook_log(optimizer):
    """What each kind of hook sees, and in which order."""
    log = []

    def noting(label, result=lambda *_: None):
        def hook(seen, *rest):
            log.append((label, seen is optimizer, [each.get("mark") for each in rest if isinstance(each, dict)]))
            return result(*rest)

        return hook

    for kind in ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"):
        register = getattr(optimizer, f"register_{kind}_hook")
        register(noting(kind, lambda *given, kind=kind: {**given[0], "mark": kind} if given else None))
        register(noting(f"last {kind}"))
        register(noting(f"first {kind}"), prepend=True)
        register(noting("removed")).remove()
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given.update(mark="in place"))
    optimizer.register_step_pre_hook(noting("step_pre", lambda *_: ((optimizer, lambda: 7.0), {})))
    optimizer.register_step_post_hook(noting("step_post"))
    with register_optimizer_step_pre_hook(noting("global")), register_optimizer_step_post_hook(noting("global post")):
        log.append(optimizer.step())
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    return [*log, saved["mark"]]


@pytest.mark.parametrize("wrap", [TRAC, OrthoGrad, Lookahead, stacked])
@pytest.mark.parametrize("inner", [torch.optim.SGD, lambda params: build("ADAMW", params)], ids=["torch", "core"])
def test_hooks_run_as_on_torchs_own(wrap, inner):
    assert hook_log(wrap(inner(make_params(SMALL)))) == hook_log(torch.optim.SGD(make_params(SMALL)))


def test_the_inner_optimizers_hooks_run_beside_global_ones():
    params, seen = make_params(SMALL), []
    optimizer = stacked(torch.optim.SGD(params))
    innermost(optimizer).register_step_pre_hook(lambda *_: seen.append("pre"))
    innermost(optimizer).register_step_post_hook(lambda *_: seen.append("post"))
    with register_optimizer_step_post_hook(lambda *_: seen.append("global")):
        run(optimizer, params, 1)
    assert seen == ["pre", "post", "global"]


def test_checkpoint_hooks_see_and_decide_the_wrappers_own_state():
    params = make_params(SMALL)
    optimizer = Lookahead(torch.optim.SGD(params))
    run(optimizer, params, 2)
    optimizer.register_state_dict_post_hook(lambda _, saved: {"packed": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["packed"])
    saved = optimizer.state_dict()
    saved["packed"]["state"][0]["lookahead_steps"] = 4
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["packed"]["state"][0]["lookahead_steps"] == 4


# Groups, state and ambient settings


@every_wrapper
@pytest.mark.parametrize("name", ["param_groups", "state", "defaults"])
def test_an_assignment_reaches_the_inner_optimizer_and_back(wrap, name):
    optimizer = wrap(torch.optim.SGD(make_params(SMALL)))
    for holder in (optimizer, optimizer.optimizer):
        new = copy.copy(getattr(optimizer, name))
        setattr(holder, name, new)
        assert getattr(optimizer, name) is new
        assert getattr(optimizer.optimizer, name) is new


def test_a_trainers_own_keys_are_kept_and_change_nothing():
    keys = {"trac_foo": 1, "lookahead_k": 2, "orthograd_mask": torch.ones(2), 7: "seven"}
    plain, params = make_params(SMALL), make_params(SMALL)
    run(stacked(torch.optim.SGD(plain, momentum=0.9)), plain, 12)
    first, resumed = (stacked(torch.optim.SGD(params, momentum=0.9)) for _ in range(2))
    run(first, params, 4)
    first.param_groups[0].update(keys)
    first.state[params[0]].update({**keys, 7: 7})
    first.state.update(epoch=0, losses=torch.zeros(3))
    resumed.load_state_dict(through_file(first.state_dict()))
    assert_same(resumed.param_groups, first.param_groups)
    assert_same(resumed.state_dict(), first.state_dict())
    assert_same(run(resumed, params, 8, start=4), plain)


def test_groups_may_be_reordered_and_cut_between_steps():
    plain, params = make_params(SMALL), make_params(SMALL)
    reference, optimizer = stacked(torch.optim.SGD(plain, lr=0.1)), stacked(torch.optim.SGD(params, lr=0.1))
    run(reference, plain, 3)
    run(optimizer, params, 3)
    plain[2].grad = None
    optimizer.param_groups = [{**optimizer.param_groups[0], "params": [param]} for param in params[1::-1]]
    optimizer.load_state_dict(optimizer.state_dict())
    run(reference, plain[:2], 40, start=3)
    assert gap(run(optimizer, params, 40, start=3), plain) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ambient", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_ambient_state_round_some_steps_and_loads_changes_nothing(ambient, dtype):
    plain, params = make_params(SMALL, dtype), make_params(SMALL, dtype)
    run(stacked(torch.optim.SGD(plain, lr=0.1)), plain, 21)
    optimizer = stacked(torch.optim.SGD(params, lr=0.1))
    for step in range(21):
        set_grads(params, step)
        with ambient() if step % 2 == 0 else torch.enable_grad():
            optimizer.step()
            if step == 12:
                optimizer.load_state_dict(optimizer.state_dict())
    assert_same(params, plain)


def test_grad_scaler_unscales_and_skips():
    plain, params = make_params(SMALL), make_params(SMALL)
    run(build("ADAMW", plain, **ALL), plain, 12)
    optimizer, scaler = build("ADAMW", params, **ALL), torch.amp.GradScaler("cpu")
    for step in (0, 1, None, *range(2, 12)):
        set_grads(params, step or 0)
        for param in params:
            param.grad = scaler.scale(param.grad * (torch.inf if step is None else 1))
        scaler.step(optimizer)
        scaler.update()
    assert_same(params, plain)


# Resuming


@pytest.mark.parametrize("inner", [torch.optim.AdamW, lambda named: build("ADAMW", named)], ids=["torch", "core"])
def test_its_own_state_follows_the_names(inner):
    params = make_params(SMALL)
    first = stacked(inner(list(zip("abc", params, strict=True))))
    later = clones(run(first, params, 33))
    resumed = stacked(inner([("module.b", later[1]), ("module.a", later[0]), ("module.c", later[2])]))
    resumed.load_state_dict(through_file(first.state_dict()))
    assert gap(run(resumed, later, 9, start=33), run(first, params, 9, start=33)) < 1e-5


def test_a_pickle_continues_exactly():
    params = make_params(SMALL)
    optimizer = stacked(torch.optim.AdamW(params))
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    run(optimizer, params, 7)
    twin, twins = pickle.loads(pickle.dumps((scheduler.optimizer, params)))
    assert_same(run(twin, twins, 6, start=7), run(optimizer, params, 6, start=7))


def test_lookahead_keeps_the_interval_and_share_that_it_reports():
    (param,) = params = make_params(SMALL[:1])
    first, start = Lookahead(torch.optim.SGD(params, lr=0.1)), param.detach().clone()
    run(first, params, 1)
    resumed, moved = Lookahead(torch.optim.SGD(params), k=2, alpha=0.25), param.detach() - start
    resumed.load_state_dict(first.state_dict())
    step_with_first_still(resumed, params, 1, 1)
    assert (resumed.k, resumed.alpha) == (2, 0.25)
    torch.testing.assert_close(param.detach(), start + 0.25 * moved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_trac_checkpoint_without_directions_continues(dtype):
    """Earlier releases saved the first weights in their own dtype, and an exact copy of 16-bit ones."""
    params = make_params(SMALL, dtype)
    first = build("ADAMW", params, trac=True)
    run(first, params, 40)
    saved, start = through_file(first.state_dict()), clones(params)
    for state, param in zip(saved["state"].values(), params, strict=True):
        del state["trac_direction"], state["trac_scale"]
        state["trac_start"] = state["trac_start"].to(dtype)
        if dtype is torch.bfloat16:
            state["trac_exact"] = first.exact_weights(param)
    later = make_params(SMALL, dtype)
    resumed = build("ADAMW", later, trac=True)
    resumed.load_state_dict(saved)
    resumed.load_state_dict(resumed.state_dict())
    for param, weights in zip(later, params, strict=True):  # a trainer may load these last
        param.data.copy_(weights)
    assert gap(run(resumed, later, 5, start=40), run(first, params, 5, start=40), start) < 1e-3


DAMAGE = {
    "count of steps": lambda saved: saved["state"][2].pop("lookahead_steps"),
    "'lookahead_slow' is missing": lambda saved: saved["state"][2].update(lookahead_slow=None),
    "'trac_start' is missing": lambda saved: saved["state"][2].pop("trac_start"),
    "scale is None": lambda saved: saved["state"][2].pop("trac_scale"),
    "not finite": lambda saved: saved["param_groups"][0].update(trac_scale=float("nan")),
    r"hold \[2, 1\]": lambda saved: saved.update(param_groups=[{"params": [0, 1]}, {"params": [2]}]),
    "AdamW: it has no 'step'": lambda saved: saved["state"][0].pop("step"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_refused_load_changes_nothing(message):
    params = make_params(SMALL)
    optimizer = stacked(torch.optim.AdamW(params))
    run(optimizer, params, 2)
    saved = through_file(optimizer.state_dict())
    DAMAGE[message](saved)
    run(optimizer, params, 2, start=2)
    before = snapshot(optimizer, params)
    with pytest.raises(StateError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer, params), before)
