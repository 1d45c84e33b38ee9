"""A trainer may keep its own keys in the groups, and edit the groups and their parameters between steps."""

import copy
import logging
from functools import partial

import pytest
import torch

from cases import CORE, build, every_entry, pair_for
from stepforge import SOAP, AdamW, AdamW_adv, Muon, Muon_adv, SkippedStepWarning, StateError, StepError
from stepforge.options import OPTIONS
from support import (
    assert_same,
    clones,
    gap,
    make_params,
    quietly,
    run,
    set_grads,
    snapshot,
    step_each,
    tag_pairs,
    through_file,
)
from variants import both_back_ends

SHAPES = ((6, 4), (6, 4), (4, 5), (7,), (7,))
NAMES = ("q", "k", "v", "bias", "gain")
every_driver = pytest.mark.parametrize("take_step", [lambda optimizer: optimizer.step(), step_each])

# Other algorithms' settings, and the names that rules use among themselves.
STRAY_KEYS = {*OPTIONS, *(f"adam_{name}" for name in OPTIONS), "compiled_optimizer", "use_muon", "optim_type", "d", "k"}
STRAY_KEYS |= {"step_scale", "frozen", "shard_start", "muon_lr", "adamw_lr", "base_lr", "trac_me", "lookahead_k", 7}


@every_entry
@pytest.mark.parametrize("value", [3, "the trainer's"])
def test_a_trainers_own_keys_change_nothing_and_come_back_from_a_checkpoint(case, value):
    params, plain = make_params(SHAPES), make_params(SHAPES)
    optimizer = build(case, params)
    kept = [key for make in optimizer.trackers for key in make().group_keys]
    own = {*optimizer.defaults, *kept, *optimizer.declaration.spellings.in_groups}
    stray = dict.fromkeys(STRAY_KEYS - own, value)
    for group in optimizer.param_groups:
        group.update(stray)
    run(optimizer, params, 2)
    resumed = build(case, params)
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same(run(resumed, params, 2, start=2), run(build(case, plain), plain, 4))
    assert stray.items() <= resumed.param_groups[0].items()


def test_a_key_that_looks_like_a_setting_gets_a_note(caplog):
    with caplog.at_level(logging.INFO, "stepforge"):
        AdamW([{"params": make_params(SHAPES), "name": "unet", "cautious_wd": True}])
    assert "AdamW has no setting 'cautious_wd'" in caplog.text


def test_the_base_rate_keeps_its_place_in_a_checkpoint():
    saved = Muon_adv(make_params(SHAPES), lr=0.25).state_dict()
    assert saved["param_groups"][0]["base_lr"] == 0.25
    assert "compile_backend" not in saved["param_groups"][0]
    resumed = Muon_adv(make_params(SHAPES), lr=0.5)
    resumed.load_state_dict(saved)
    assert_same(resumed.state_dict(), saved)


def swap_one(optimizer, params):
    optimizer.param_groups[0]["params"][1] = params[4]


def move_one(optimizer, params):
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop(0))


def replace_groups(optimizer, params):
    optimizer.param_groups = [{**group, "lr": 0.03} for group in optimizer.param_groups]


EDITS = {
    "append": lambda optimizer, params: optimizer.param_groups[0]["params"].append(params[4]),
    "remove": lambda optimizer, params: optimizer.param_groups[0]["params"].pop(0),
    "reverse": lambda optimizer, params: optimizer.param_groups[0]["params"].reverse(),
    "swap one": swap_one,
    "move one": move_one,
    "drop a group": lambda optimizer, params: optimizer.param_groups.pop(0),
    "reverse the groups": lambda optimizer, params: optimizer.param_groups.reverse(),
    "replace the groups": replace_groups,
}
every_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


def in_two_groups(params):
    named = list(zip(NAMES, params, strict=True))
    return [{"params": named[:2], "lr": 0.01}, {"params": named[2:4], "lr": 0.002}]


def each_without_its_group(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            optimizer.step_parameter(param)


@every_edit
@pytest.mark.parametrize("take_step", [lambda optimizer: optimizer.step(), step_each, each_without_its_group])
@both_back_ends
def test_an_edit_acts_as_in_torch(edit, take_step, compiles):
    results = []
    for cls, drive in (
        (partial(AdamW, compiled_optimizer=compiles), take_step),
        (torch.optim.AdamW, lambda optimizer: optimizer.step()),
    ):
        params = make_params(SHAPES)
        optimizer = cls(in_two_groups(params))
        run(optimizer, params, 2, take_step=drive)
        edit(optimizer, params)
        results.append(run(optimizer, params, 3, start=2, take_step=drive))
    assert gap(*results) < 1e-5


@every_edit
@pytest.mark.parametrize("case", ["ADAMW_ADV-kourkoutas", "PRODIGY_ADV-kourkoutas"])
@every_driver
@both_back_ends
def test_an_edited_run_resumes_bit_for_bit(edit, case, take_step, compiles):
    params = make_params(SHAPES, torch.bfloat16)
    optimizer = build(case, in_two_groups(params), compile=compiles)
    run(optimizer, params, 3, take_step=take_step)
    edit(optimizer, params)
    saved, later = through_file(optimizer.state_dict()), clones(params)
    twin = dict(zip(params, zip(NAMES, later, strict=True), strict=True))
    resumed = build(
        case,
        [{"params": [twin[param] for param in group["params"]]} for group in optimizer.param_groups],
        compile=compiles,
    )
    resumed.load_state_dict(saved)
    assert_same(run(resumed, later, 3, 3, take_step), run(optimizer, params, 3, 3, take_step))


@pytest.mark.parametrize("edit", [EDITS["reverse"], EDITS["reverse the groups"], move_one])
@both_back_ends
def test_kourkoutas_history_follows_its_parameter(edit, compiles):
    results = []
    for edits in (True, False):
        params = make_params([(6, 4), (3, 5), (7,), (2, 2)])
        optimizer = AdamW_adv(
            [{"params": params[:2]}, {"params": params[2:]}],
            kourkoutas_beta=True,
            beta2_min=0.5,
            compiled_optimizer=compiles,
        )
        run(optimizer, params, 4)
        if edits:
            edit(optimizer, params)
        results.append(run(optimizer, params, 3, start=4))
    assert_same(*results)


def test_kourkoutas_switched_on_later_waits_out_its_warm_up():
    params, plain = make_params(SHAPES[2:4]), make_params(SHAPES[2:4])
    optimizers = [
        AdamW_adv([{"params": own[:1], "kourkoutas_beta": True}, {"params": own[1:]}], k_warmup_steps=3)
        for own in (params, plain)
    ]
    for optimizer, own in zip(optimizers, (params, plain), strict=True):
        run(optimizer, own, 4)
        optimizer.param_groups[1]["kourkoutas_beta"] = own is params
        run(optimizer, own, 3, start=4)
    assert_same(params, plain)


@both_back_ends
def test_skips_and_names_follow_their_parameters(compiles):
    params = make_params(SHAPES)
    optimizer = AdamW(in_two_groups(params), compiled_optimizer=compiles)
    set_grads(params, 0)
    params[0].grad[0, 0] = params[3].grad[0] = torch.nan
    with pytest.warns(SkippedStepWarning):
        optimizer.step()
    del optimizer.param_groups[0]["params"][0]
    optimizer.param_groups[1]["params"].reverse()
    assert optimizer.skipped_steps == {"parameter 'bias' (7,)": 1}
    assert [group["param_names"] for group in optimizer.state_dict()["param_groups"]] == [["k"], ["bias", "v"]]
    with pytest.raises(StepError, match="does not belong"):
        optimizer.step_parameter(params[0])


@every_entry
@pytest.mark.parametrize("named", [False, True])
def test_a_group_may_be_added_to_an_optimizer_that_was_built_from_a_module(case, named):
    first, second = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.nn.Linear(4, 4)
    optimizer, before = quietly(build, case, first), clones(second.parameters())
    optimizer.add_param_group({"params": second.named_parameters() if named else second.parameters()})
    run(optimizer, list(second.parameters()), 3)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    assert not any(map(torch.equal, before, second.parameters()))
    assert optimizer.param_groups[-1]["param_names"] == (["weight", "bias"] if named else ["", ""])


@pytest.mark.parametrize("case", ["ADAMW_ADV-kourkoutas", "PRODIGY_ADV"])
def test_a_group_that_is_added_under_hooks_alone_belongs_to_the_next_step(case):
    results = []
    for take_step in (each_without_its_group, lambda optimizer: optimizer.step()):
        params, idle = make_params(SHAPES), make_params([(2, 2)])
        optimizer = build(case, params[:4] + idle)
        run(optimizer, params, 3, take_step=take_step)
        optimizer.add_param_group({"params": params[4:]})
        optimizer.param_groups.reverse()
        results.append(run(optimizer, params, 3, start=3, take_step=take_step))
    assert gap(*results) < 1e-5


@every_entry
def test_state_goes_to_the_parameter_of_its_name(case):
    params = make_params(SHAPES)
    optimizer = build(case, [{"params": list(zip(NAMES, params, strict=True)), "use_muon": True}])
    run(optimizer, params, 3)
    later = tag_pairs(clones(params)) if pair_for(case) else clones(params)
    resumed = build(case, [{"params": list(zip(NAMES, later, strict=True))[::-1], "use_muon": True}])
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same([resumed.state[param] for param in later], [optimizer.state[param] for param in params])


def test_a_name_in_another_group_is_refused_with_nothing_changed():
    params = make_params(SHAPES)
    saved = AdamW([{"params": [("q", params[0])]}, {"params": [("k", params[1])]}]).state_dict()
    optimizer = AdamW([{"params": [("k", params[1])]}, {"params": [("q", params[0])]}])
    before = snapshot(optimizer, run(optimizer, params, 1))
    with pytest.raises(StateError, match="another group"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer, params), before)


def test_saving_between_the_hooks_and_step_does_not_use_a_gradient_twice():
    def with_a_save(optimizer):
        each_without_its_group(optimizer)
        optimizer.state_dict()
        optimizer.step()

    params, plain = make_params(SHAPES), make_params(SHAPES)
    assert_same(run(AdamW(params), params, 2, take_step=with_a_save), run(AdamW(plain), plain, 2))


def test_checkpoint_hooks_see_and_may_replace_the_whole_checkpoint():
    optimizer, seen = AdamW(make_params(SHAPES)), []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("before"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("after"))
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert (seen, saved["inner"]["param_groups"][0]["stepforge_format"]) == (["before", "after"], 1)


@pytest.mark.parametrize("edit", ["reorder", "reset"])
@both_back_ends
def test_soap_finds_a_basis_when_it_is_due_whatever_was_edited(edit, compiles):
    """A copy knows nothing of earlier calls, so it is the reference."""
    params = make_params([(4, 4)] * 2)
    optimizer = SOAP(params, precondition_frequency=6, compiled_optimizer=compiles)
    run(optimizer, params[:1], 3)
    run(optimizer, params, 2, start=3)
    if edit == "reset":
        optimizer.state.clear()
    else:
        optimizer.param_groups[0]["params"].reverse()
    copied, copies = copy.deepcopy((optimizer, params))
    assert_same(run(optimizer, params, 4, 5, step_each), run(copied, copies, 4, 5, step_each))


@pytest.mark.parametrize("case", ["ADOPT_ADV", "PRODIGY"])
def test_a_trainers_own_entry_in_the_state_is_left_alone(case):
    params = make_params(SHAPES)
    optimizer = build(case, params)
    optimizer.state["global_step"] = 3
    run(optimizer, params, 1, take_step=lambda optimizer: optimizer.try_step())
    optimizer.move_state("cpu")
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    run(optimizer, params, 1)
    assert optimizer.state["global_step"] == 3


def test_an_edit_in_another_librarys_spelling_survives_a_copy():
    optimizer = Muon([{"params": make_params(SHAPES), "use_muon": False, "lr": 0.001}])
    optimizer.param_groups[0]["betas"] = (0.5, 0.6)
    assert copy.deepcopy(optimizer).state_dict()["param_groups"][0]["adam_betas"] == (0.5, 0.6)


def test_lookahead_rounds_as_a_resumed_run_does_after_an_earlier_group_shrinks():
    params = make_params(SHAPES, torch.bfloat16)
    optimizer = build("ADAMW", [{"params": params[:2]}, {"params": params[2:]}], lookahead=True, lookahead_k=2)
    run(optimizer, params, 2)
    optimizer.param_groups[0]["params"].pop()
    copied, copies = copy.deepcopy((optimizer, params))
    assert_same(run(optimizer, params, 2, start=2), run(copied, copies, 2, start=2))


@both_back_ends
def test_a_noise_seed_that_is_edited_acts_at_once(compiles):
    params = make_params([(32, 32)], torch.bfloat16)
    optimizer = AdamW_adv(params, compiled_optimizer=compiles)
    run(optimizer, params, 2)
    optimizer.param_groups[0]["noise_seed"] = 1
    copied, copies = copy.deepcopy((optimizer, params))
    assert_same(run(optimizer, params, 1, start=2), run(copied, copies, 1, start=2))


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("case", [entry.name for entry in CORE if entry.learning_rate_free])
def test_a_group_that_is_inserted_by_hand_is_saved_and_copied_before_its_first_step(case, position):
    def with_inserted_group():
        params = make_params()
        optimizer = build(case, params[:4])
        run(optimizer, params, 3)
        optimizer.param_groups.insert(position, {**optimizer.defaults, "params": params[4:7]})
        return optimizer, params

    expected = run(*with_inserted_group(), 3, start=3)
    assert_same(run(*copy.deepcopy(with_inserted_group()), 3, start=3), expected)

    optimizer, params = with_inserted_group()
    resumed = build(case, [{"params": group["params"]} for group in optimizer.param_groups])
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same(run(resumed, params, 3, start=3), expected)

    optimizer, params = with_inserted_group()
    optimizer.add_param_group({"params": params[7:]})
    assert all(group["d"] > 0 for group in optimizer.param_groups)


def test_an_optimizer_that_an_earlier_release_pickled_is_refused_with_the_cure():
    state = Muon(make_params()).__getstate__()
    state["_skips"] = state.pop("_pickled").skips
    with pytest.raises(StateError, match=r"earlier release.*state_dict"):
        Muon.__new__(Muon).__setstate__(state)
